"""How the Triton kernels cut a problem up, by architecture and head size.

The tables come from the compiler's reports: they fit shared memory and spill few registers. A trial times the
alternatives. On sm_90 a product becomes `wgmma` only if every four warps own 64 rows or more.
"""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    block: int  # rows that a program owns
    tile: int  # rows of the other side that it visits at a time
    warps: int
    stages: int  # of the pipeline that loads tiles

    def leaner(self) -> "Tiles | None":
        """The same blocks in less shared memory."""
        if self.stages > 1:
            return self._replace(stages=self.stages - 1)
        return self._replace(tile=self.tile // 2) if self.tile > 16 else None


# Bytes in a padded head -> alternatives, each the tiles of forward and of backward.
_Table = dict[int, list[tuple[Tiles, Tiles]]]
_ANY: _Table = {
    128: [(Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 2))],
    256: [(Tiles(64, 32, 4, 2), Tiles(32, 32, 4, 1))],
    512: [(Tiles(32, 32, 8, 1), Tiles(32, 16, 8, 1))],
    1024: [(Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1))],
}
_HALF_PRECISION: dict[str, _Table] = {
    "sm_80": {
        128: [(Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 2)), (Tiles(64, 64, 4, 3), Tiles(128, 32, 8, 3))],
        256: [(Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 2)), (Tiles(64, 64, 4, 2), Tiles(128, 32, 8, 2))],
        512: [(Tiles(64, 32, 4, 2), Tiles(32, 16, 8, 1))],
    },
    "sm_90": {
        128: [(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)), (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3))],
        256: [(Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3)), (Tiles(128, 128, 8, 3), Tiles(128, 64, 8, 3))],
        512: [(Tiles(128, 32, 8, 3), Tiles(64, 32, 8, 2))],
    },
    "amd": {
        128: [(Tiles(128, 64, 4, 1), Tiles(64, 32, 4, 1)), (Tiles(128, 64, 8, 2), Tiles(128, 32, 4, 1))],
        256: [(Tiles(128, 32, 4, 1), Tiles(64, 32, 4, 1)), (Tiles(64, 32, 4, 2), Tiles(32, 32, 4, 1))],
    },
}


def alternatives(device: torch.device, dtype: torch.dtype, padded_head: int, drops: bool) -> list[tuple[Tiles, Tiles]]:
    head_bytes = max(128, padded_head * dtype.itemsize)
    table = _HALF_PRECISION[architecture(device)] if dtype.itemsize == 2 else _ANY
    found = table.get(head_bytes) or _ANY[head_bytes]
    if drops:  # the mask's random bits take registers, of which backward has none to spare
        return [(forward, backward._replace(tile=min(backward.tile, 32))) for forward, backward in found]
    return found


def architecture(device: torch.device) -> str:
    if torch.version.hip is not None:
        return "amd"
    return "sm_90" if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10) else "sm_80"
