"""Launches the Triton kernels: once for the rows that vector loads can read, and once for any others."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .batch import SUMMING, Batch, chunk_table

BLOCK = 2048


def launch(name: str, batch: Batch, scalars: Sequence[Any]) -> Tensor | None:
    from . import triton_kernels

    on_gpu = batch.device.type == "cuda"  # Triton's interpreter takes CPU tensors
    constants = {f"T{column}": triton_kernels.TYPES[dtype] for column, dtype in enumerate(batch.dtypes)}
    aligned = (batch.layout % 16 == 0).all(axis=0)
    tables = {fits: chunk_table(batch.layout[:, aligned == fits], BLOCK) for fits in (True, False)}
    blocks = {fits: int(table[0, -1]) if table.size else 0 for fits, table in tables.items()}
    results = torch.empty(sum(blocks.values()), dtype=torch.float32, device=batch.device)
    with torch.cuda.device(batch.device) if on_gpu else contextlib.nullcontext():
        for (fits, table), own_results in zip(tables.items(), results.split(list(blocks.values()))):
            if blocks[fits]:
                on_host = torch.from_numpy(table)
                on_device = on_host.pin_memory().to(batch.device, non_blocking=True) if on_gpu else on_host
                getattr(triton_kernels, name)[blocks[fits],](
                    on_device,
                    table.shape[1],
                    own_results,
                    *scalars,
                    BLOCK=BLOCK,
                    ALIGNED=fits,
                    **constants,
                    num_warps=8 if name == "adam" else 4,
                    enable_fp_fusion=name != "scale",  # which rounds its product and its sum apart, as torch does
                )
    return results.sum() if name in SUMMING else None
