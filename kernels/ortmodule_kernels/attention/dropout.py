"""The dropout mask of attention: a pure function of the seed and a weight's position, the same in every kernel.

    bits(row, key) = mix(mix(row ^ row_salt) ^ mix(key * GOLDEN + key_salt)),  row = (b * H + h) * M + i

A kernel hashes each row and each key once, which leaves one `mix` for each weight.
"""

from typing import NamedTuple

import torch
from torch import Tensor

GOLDEN = 0x9E3779B9


class Dropout(NamedTuple):
    row_salt: int  # the salts are signed 32-bit integers
    key_salt: int
    threshold: int  # a weight survives when the top 24 of its bits reach this
    gain: float  # and is then multiplied by this

    @classmethod
    def of(cls, rate: float, seed: int) -> "Dropout":
        if not rate:
            return cls(0, 0, 0, 1.0)
        # SplitMix64, so that neighbouring seeds differ in both salts.
        bits = (seed + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        bits ^= bits >> 31
        return cls(_signed(bits), _signed(bits >> 32), round(rate * 2**24), 1 / (1 - rate) if rate < 1 else 0.0)

    def survivors(self, shape: tuple[int, int, int, int], rows: range, device: torch.device) -> Tensor:
        """The given rows of the boolean mask over scores of `shape`."""
        batch, heads, queries, keys = shape
        first_rows = torch.arange(batch * heads, device=device).view(batch, heads, 1, 1) * queries
        row = (first_rows + torch.arange(rows.start, rows.stop, device=device)[:, None]).int()
        key = torch.arange(keys, device=device, dtype=torch.int32)
        bits = _mix(_mix(row ^ self.row_salt) ^ _mix(key * _signed(GOLDEN) + self.key_salt))
        return _shifted(bits, 8) >= self.threshold


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def _shifted(bits: Tensor, count: int) -> Tensor:
    return (bits >> count).bitwise_and_(2 ** (32 - count) - 1)


def _mix(bits: Tensor) -> Tensor:
    """Chris Wellons's lowbias32 permutation, in place."""
    bits.bitwise_xor_(_shifted(bits, 16)).mul_(_signed(0x7FEB352D))
    bits.bitwise_xor_(_shifted(bits, 15)).mul_(_signed(0x846CA68B))
    return bits.bitwise_xor_(_shifted(bits, 16))
