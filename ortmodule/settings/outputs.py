"""The settings `outputs` and `zero_padding`, by which the caller says what it does not read of a module's result."""

import copy
import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_PLAIN = (OrderedDict, defaultdict)  # whose attributes Dynamo cannot ask for on torch 2.11


def output_names(value: Any) -> tuple[str, ...]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    names = list(names) if isinstance(names, Iterable) else []
    if not names or not all(type(name) in (str, int) and name != "" for name in names):
        raise ValueError("a list of the outputs' names or positions, or such names joined by commas")
    return tuple(map(str, names))


def keep_only(result: Any, names: Sequence[str]) -> tuple[Any, list[str]]:
    """Also gives the names that `result` has. Dynamo traces this, so it leaves errors to `check_names`."""
    members = _members_of(result)
    known = [str(key) for key in members]
    if not names or any(name not in known for name in names):
        return result, known
    return _with_members(result, {key: value if str(key) in names else None for key, value in members.items()}), known


def mark_results(result: Any, depth: int = 6) -> None:
    """Shows a graph that ends with the module's forward which of its outputs are the module's, and may get zeros."""
    if type(result) is Tensor and result.is_floating_point() and result.dim() > 1:
        mark_result(result)
    elif depth and not isinstance(result, Tensor):  # a container may hold itself
        for member in _members_of(result).values():
            mark_results(member, depth - 1)


@torch.library.custom_op("ortmodule::mark_result", mutates_args=())
def mark_result(x: Tensor) -> None:
    """An operator, so that it stands in Dynamo's graph."""


mark_result.register_fake(lambda x: None)
MARK_RESULT = torch.ops.ortmodule.mark_result.default


def _members_of(result: Any) -> dict[Any, Any]:
    if (fields := _fields_of(result)) is not None:
        return {name: getattr(result, name) for name in fields}
    if isinstance(result, Mapping):
        return dict(result)
    return {str(index): item for index, item in enumerate(result if isinstance(result, tuple | list) else ())}


def _with_members(result: Any, members: dict[Any, Any]) -> Any:
    """A constructor that is the user's may compute, or take other arguments. Dynamo traces the others best."""
    kind = type(result)
    if _fields_of(result) is not None:
        # A ModelOutput finds its keys in `__post_init__`.
        if isinstance(result, tuple | Mapping) or not hasattr(kind, "__post_init__"):
            return kind(**members)
        twin = copy.copy(result)
        for name, value in members.items():
            object.__setattr__(twin, name, value)  # it may be frozen
        return twin
    if isinstance(result, dict) and kind is not dict:
        twin = result.copy() if isinstance(result, OrderedDict | defaultdict) else copy.copy(result)
        twin.update(members)
        return twin
    return kind(members if isinstance(result, Mapping) else list(members.values()))


def _fields_of(result: Any) -> Sequence[str] | None:
    """Of a named tuple or a dataclass."""
    if isinstance(result, tuple):
        return getattr(result, "_fields", None)
    if type(result) not in _PLAIN and hasattr(type(result), "__dataclass_fields__"):
        return [field.name for field in dataclasses.fields(result) if field.init]
    return None


def check_names(result: Any, names: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        has = f"its outputs are {', '.join(known)}" if known else "it has no outputs to choose among"
        raise ValueError(f"outputs names {unknown[0]!r}, but the module returned a {type(result).__name__}: {has}")
