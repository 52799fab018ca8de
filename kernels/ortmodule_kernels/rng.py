"""Dropout masks as a pure function of a seed and an element's linear index, so that they are never stored.

A seed is a number or, so that the host need not know it, an int64 tensor with no axes.

This file is the definition. `include/simd.h` and `rng_triton.py` draw the same bits.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

Bits = TypeVar("Bits", int, torch.Tensor)

_WORD = 0xFFFFFFFF
_GOLDEN_RATIO = 0x9E3779B9
_CHUNK = 1 << 22  # bounds the int64 temporaries


def drop_threshold(p: float) -> int:
    """An element is dropped when its top 24 random bits are below this."""
    return int(p * 2**24 + 0.5)


def random_bits(seed: Any, index: torch.Tensor) -> torch.Tensor:
    """32 random bits, held in an int64, for each int64 index."""
    low, high = seed & _WORD, seed >> 32
    offset = _scramble((low + _GOLDEN_RATIO) & _WORD, high)
    key = _scramble((high + _GOLDEN_RATIO) & _WORD, offset)
    return _scramble((index + offset) & _WORD, ((index >> 32) + key) & _WORD)


def keep_mask(seed: int | torch.Tensor, shape: Sequence[int], p: float, device: torch.device | str) -> torch.Tensor:
    """True, with probability 1 - p, for the elements that dropout keeps."""
    count = math.prod(shape)
    keep = torch.empty(count, dtype=torch.bool, device=device)
    for start in range(0, count, _CHUNK):
        index = torch.arange(start, min(start + _CHUNK, count), device=device)
        keep[start : start + _CHUNK] = random_bits(seed, index) >> 8 >= drop_threshold(p)
    return keep.view(tuple(shape))


def _scramble(x: Bits, key: Bits) -> Bits:
    """Wellons's triple32 permutation of 32-bit words, keyed after its first round.

    Constants above 2**31 are written as their negative twins, so that no product overflows an int64.
    """
    x = ((x ^ (x >> 17)) * (0xED5AD4BB - 2**32) & _WORD) ^ key
    x = (x ^ (x >> 11)) * (0xAC4C1B51 - 2**32) & _WORD
    x = (x ^ (x >> 15)) * 0x31848BAB & _WORD
    return x ^ (x >> 14)
