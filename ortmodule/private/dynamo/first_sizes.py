"""Rows and lengths are symbolic from a function's first trace. Dynamo would wait until it has seen them change."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import SymInt, Tensor, nn

from ortmodule.private.dtensor import has_peers
from ortmodule.private.dynamo.corrections import corrects, current_trace, notes_of
from ortmodule.private.names import private

_SYMBOLIC = private("torch._dynamo.pgo.auto_dynamic", "first_sizes")
_check = private("torch._check", "first_sizes")
_Attribute = private("torch._dynamo.source.AttrSource", "first_sizes")
_Item = private("torch._dynamo.source.GetItemSource", "first_sizes")
_DEEPEST, _MOST_ITEMS = 4, 64
_LARGEST = 1 << 40  # of a size

# Graph breaks that a symbolic size cannot have caused.
REGARDLESS_OF_SIZES = re.compile(
    r"data.dependent|dynamic shape|generic_jump|\bitem\b|tolist|graph.break|disable|skipped|print|FSDP|autograd"
    r"|context.?manager",
    re.I,
)


def axes_that_change(arguments: Mapping[str, Any]) -> dict[int, set[int]]:
    """By the id of each tensor among them. A length is an axis of integers, or the middle one of three."""
    tensors = [x for x in _tensors(arguments, _DEEPEST) if type(x) is Tensor and x.dim() and not x.is_nested]
    lengths = {
        size for x in tensors for size in (x.shape[1:-1] * (x.dim() == 3) if x.is_floating_point() else x.shape[1:2])
    }
    return {
        id(x): {axis for axis, size in enumerate(x.shape) if _may_change(x, axis, size in lengths)} for x in tensors
    }


def _may_change(x: Tensor, axis: int, is_length: bool) -> bool:
    return x.shape[axis] > 1 and (not axis or is_length)


def _tensors(x: Any, depth: int) -> Iterator[Tensor]:
    if issubclass(type(x), Tensor):
        yield x
    elif depth and not issubclass(type(x), nn.Module):
        items = vars(x) if dataclasses.is_dataclass(type(x)) and hasattr(x, "__dict__") else x
        items = items.values() if issubclass(type(items), Mapping) else items if isinstance(x, tuple | list) else ()
        for _, item in zip(range(_MOST_ITEMS), items):
            yield from _tensors(item, depth - 1)


@corrects("first_sizes", "variables.builder.wrap_to_fake_tensor_and_record")
def _share_rows(original: Any, x: Any, tx: Any, **options: Any) -> Any:
    """Arguments with as many rows get one symbol. Of two products of sizes, torch cannot tell which factors match."""
    fake = original(x, tx, **options)
    if type(x) is Tensor:
        notes_of(tx.output).plain_tensors.add(options.get("source"))
    if type(x) is Tensor and x.dim() > 1 and current_trace().symbolic_axes(x) and isinstance(fake.shape[0], SymInt):
        _check(fake.shape[0] == notes_of(tx.output).rows.setdefault(len(x), fake.shape[0]))
    # Without a bound, `x[:, 0:]` might not be all of a DTensor, which would then be gathered where eager's is not.
    for size in fake.shape if isinstance(fake, Tensor) and has_peers() else ():
        _check(size <= _LARGEST)
    return fake


@corrects("first_sizes", "variables.builder.record_automatic_dynamic")
def _record_sizes(original: Any, tx: Any, name: str, x: Tensor) -> Any:
    entry = original(tx, name, x)
    if not isinstance(entry.size, tuple) or not (axes := current_trace().symbolic_axes(x)):
        return entry
    return dataclasses.replace(entry, size=tuple(_SYMBOLIC if axis in axes else n for axis, n in enumerate(entry.size)))


@corrects("first_sizes", "source.TensorPropertySource.reconstruct")
def _read_size(original: Any, source: Any, codegen: Any) -> None:
    """Dynamo switches itself off and on around each size that it reads, in case that runs Python. Mostly it cannot."""
    output = codegen.tx.output
    if (
        source.prop.name == "SIZE"
        and source.base in notes_of(output).plain_tensors
        and not output.torch_function_mode_stack
    ):
        codegen(_Item(_Attribute(source.base, "shape"), source.idx))
    else:
        original(source, codegen)
