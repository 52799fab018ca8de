"""The random bits of `rng.py`, for use inside Triton kernels. Importing this file imports triton."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _scramble(x, key):
    x = ((x ^ (x >> 17)) * 0xED5AD4BB) ^ key
    x = (x ^ (x >> 11)) * 0xAC4C1B51
    x = (x ^ (x >> 15)) * 0x31848BAB
    return x ^ (x >> 14)


@triton.jit
def keep_mask(seed, index, threshold):
    """Whether dropout keeps the elements at the int64 `index`; `threshold` is `rng.drop_threshold(p)`."""
    wide = tl.cast(seed, tl.int64)
    low, high = wide.to(tl.uint32), (wide >> 32).to(tl.uint32)
    offset = _scramble(low + 0x9E3779B9, high)
    key = _scramble(high + 0x9E3779B9, offset)
    bits = _scramble(index.to(tl.uint32) + offset, (index.to(tl.int64) >> 32).to(tl.uint32) + key)
    return (bits >> 8).to(tl.int32) >= threshold
