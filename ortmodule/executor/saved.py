"""What one forward kept for backward, for `explain`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.facts import facts
from ortmodule.graph.values import inputs_of, name_of
from ortmodule.operators.table import traits_of


class Saved(NamedTuple):
    size: int  # in bytes, of the memory that it lies in
    description: str

    def __str__(self) -> str:
        return f"{megabytes(self.size)}: {self.description}"


def megabytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MB"


def measure_saved(saved: Iterable[ir.Value], values: Mapping[str, Any], inputs: Sequence[Any]) -> list[Saved]:
    """Largest first. Memory counts once, and not at all if it is an input's or a parameter's."""
    seen = {x.untyped_storage() for x in inputs if _has_storage(x)}
    found = []
    for value in saved:
        if _has_storage(x := values[name_of(value)]) and (storage := x.untyped_storage()) not in seen:
            seen.add(storage)
            kind = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
            found.append(Saved(storage.nbytes(), f"{kind} from {_origin(value)}"))
    return sorted(found, reverse=True)


def _has_storage(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided


def _origin(value: ir.Value) -> str:
    while (node := value.producer()) is not None and (traits_of(node).view or node.op_type == "Borrow"):
        value = inputs_of(node)[0]
    if node is None:
        return f"a copy of {value.name}"
    source = facts(node).source
    return f"{node.op_type} at {source.rpartition('/')[2]}" if source else node.op_type
