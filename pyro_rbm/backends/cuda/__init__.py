"""The sweep as fused Triton kernels. Only `graphs` can be imported without Triton."""
