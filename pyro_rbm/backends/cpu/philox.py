"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw 2011), sixteen counters at a time."""

from typing import Any

from .launch import inline, inner
from .simd import LANES, counters, fma, full_like, load, low_words, store

GROUP = 4 * LANES  # the uniforms from one call
_LOW = 0xFFFFFFFF


@inline
def philox(a: Any, b: Any, c: Any, d: Any, seed: int) -> Any:
    """The four output words of the counter (a, b, c, d), each in the low half of a 64-bit lane."""
    for turn in range(10):
        first, second = (a & _LOW) * 0xD2511F53, (c & _LOW) * 0xCD9E8D57
        a = (second >> 32) ^ b ^ (seed + turn * 0x9E3779B9)
        c = (first >> 32) ^ d ^ ((seed >> 32) + turn * 0xBB67AE85)
        b, d = second, first
    return a, b, c, d


@inner
def fill_uniform(out: Any, first: int, stop: int, seed: int, step: int) -> None:
    """Write groups `first` to `stop` of this step's uniforms, which are multiples of 2^-32 plus 2^-33."""
    for group in range(first, stop):
        place, at, like = counters(group * LANES), (group - first) * GROUP, load(out, 0)
        a, b, c, d = philox(place, place >> 32, full_like(place, step), full_like(place, step >> 32), seed)
        store(out, at, fma(low_words(like, a), 2.0**-32, 2.0**-33))
        store(out, at + LANES, fma(low_words(like, b), 2.0**-32, 2.0**-33))
        store(out, at + 2 * LANES, fma(low_words(like, c), 2.0**-32, 2.0**-33))
        store(out, at + 3 * LANES, fma(low_words(like, d), 2.0**-32, 2.0**-33))
