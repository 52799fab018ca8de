"""`Casts`: autocast's copies of many weights, made by one launch.

Each output takes the next few inputs, as many as `stacked` says, and holds them one below the other.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ortmodule.operators.table import kernel
from ortmodule.private import internals

CASTS = "ortmodule::Casts"


@kernel(CASTS)
def cast_weights(*weights: Tensor, stacked: list[int], dtype: torch.dtype) -> Any:
    results, targets, remaining = [], list[Tensor](), iter(weights)
    for count in stacked:
        first, *others = parts = list(itertools.islice(remaining, count))
        if others:
            rows = [part.shape[0] for part in parts]
            results.append(first.new_empty((sum(rows), *first.shape[1:]), dtype=dtype))
            targets += results[-1].split_with_sizes(rows)
        else:
            results.append(torch.empty_like(first, dtype=dtype))
            targets.append(results[-1])
    internals.copy_each(targets, weights)
    return results if len(results) > 1 else results[0]
