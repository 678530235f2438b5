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
def coin(logit: tensor, u: tensor) -> tensor:
    """u < sigmoid(logit), without a division. 1 - u is exact, so the two tails are equally right."""
    return u * tl.exp2(logit * -1.4426950408889634) < 1.0 - u


@triton.jit
def gumbel(u: tensor) -> tensor:
    return -tl.log(-tl.log(u))


@triton.jit
def normal(u: tensor) -> tensor:
    """The normal quantile, by Giles's polynomials for erfinv. Unlike Box-Muller, it takes one word."""
    w = -tl.log(4.0 * u * (1.0 - u))
    x = w - 2.5
    centre = (((2.81022636e-08 * x + 3.43273939e-07) * x - 3.5233877e-06) * x - 4.39150654e-06) * x
    centre = ((((centre + 2.1858087e-04) * x - 1.25372503e-03) * x - 4.17768164e-03) * x + 0.246640727) * x
    x = tl.sqrt(tl.abs(w)) - 3.0
    tail = (((-2.00214257e-04 * x + 1.00950558e-04) * x + 1.34934322e-03) * x - 3.67342844e-03) * x
    tail = ((((tail + 5.73950773e-03) * x - 7.6224613e-03) * x + 9.43887047e-03) * x + 1.00167406) * x
    return 1.4142135623730951 * (2.0 * u - 1.0) * tl.where(w < 5.0, centre + 1.50140941, tail + 2.83297682)
