"""One operation on many small tensors, such as a model's buffers. A GPU takes dozens of them in one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ortmodule.operators.table import kernel
from ortmodule.private import internals

COPY_ALL, ADD_TO_ALL = "ortmodule::CopyAll", "ortmodule::AddToAll"


def write_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Autograd does not see the writes."""
    kinds: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources):
        to, of = kinds.setdefault((target.device, target.dtype), ([], []))
        to.append(target)
        of.append(source)
    with torch.no_grad():
        for to, of in kinds.values():
            internals.copy_each(to, of)


@kernel(COPY_ALL)
def copy_all(*tensors: Tensor) -> list[Tensor]:
    copies = list(map(torch.empty_like, tensors))
    write_all(copies, tensors)
    return copies


@kernel(ADD_TO_ALL)
def add_to_all(*tensors: Tensor, number: int) -> Sequence[Tensor]:
    return internals.each_plus(tensors, number)  # type: ignore[no-any-return]
