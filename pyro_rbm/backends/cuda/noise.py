"""Random numbers inside a kernel: one Philox4x32-10 word for each (seed, sweep, layer, chain, row)."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def words(
    seed: tensor, sweep: tensor, chains: tensor, first: tensor, LAYER: tl.constexpr, COLUMNS: tl.constexpr
) -> tensor:
    """32 random bits for each of `chains` and of the COLUMNS columns from `first`, a multiple of 16.

    The four words of one call go to the four columns in 16 that one thread holds in a tensor-core
    accumulator, so no data moves between threads.
    """
    zero = tl.zeros((chains.shape[0], COLUMNS // 16, 4), tl.uint32)
    group = (first // 16 + tl.arange(0, COLUMNS // 16))[None, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    a, b, c, d = tl.philox(
        seed,
        zero + group.to(tl.uint32),
        zero + chains.to(tl.uint32)[:, None, None],
        zero + sweep.to(tl.uint32),
        zero + ((sweep >> 32) * 2 + LAYER).to(tl.uint32),
    )
    together = tl.permute(tl.join(tl.join(a, b), tl.join(c, d)), (0, 1, 4, 2, 3))
    return tl.reshape(together, (chains.shape[0], COLUMNS))


@triton.jit
def uniform(bits: tensor) -> tensor:
    """The midpoints of 2**23 equal cells of (0, 1). Every step is exact, so neither end can come up."""
    return ((bits >> 9) | 0x3F800000).to(tl.float32, bitcast=True) - (1.0 - 2.0**-24)


@triton.jit
def gumbel(u: tensor) -> tensor:
    return -tl.log(-tl.log(u))
