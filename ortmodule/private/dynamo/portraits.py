"""Text that is equal in two processes for objects that a trace could not tell apart."""

import enum
import functools
import hashlib
import logging
import marshal
import re
import types
from collections.abc import Collection
from typing import Any

import torch

from ortmodule.private.dtensor import is_group, plain_form_of

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_IMMUTABLE_CLASS = 1 << 8  # among a type's flags
_WRAPPED = ("__func__", "fget", "fset", "func", "__wrapped__")


class Unportable(Exception):
    """A trace depends on something that another process could not check, or could not find."""


class Portraits:
    """Of a class, the special methods count, and the members whose name is in `names`.

    `seen` lists the functions, classes and the like in the order in which they were met, which is a way to find them.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._known: dict[int, str] = {}
        self._places: dict[int, int] = {}
        self.seen: list[Any] = []

    def of(self, x: Any) -> str:
        if type(x) in _PLAIN:
            return repr(x)
        if isinstance(x, tuple | list):
            return f"{type(x).__name__}({','.join(map(self.of, x))})"
        if isinstance(x, set | frozenset):
            return f"set({','.join(sorted(map(self.of, x)))})"
        if id(x) not in self._known:
            self._known[id(x)], self._places[id(x)] = "itself", len(self.seen)
            self.seen.append(x)
            self._known[id(x)] = hashlib.blake2b(repr(self._parts(x)).encode(), digest_size=12).hexdigest()
        return self._known[id(x)]

    def place_of(self, x: Any) -> int:
        if id(x) not in self._places:
            raise Unportable(f"no guard leads to a {type(x).__name__} that the trace uses")
        return self._places[id(x)]

    def members(self, owner: Any) -> list[Any]:
        """What it holds of code and constants. Dynamo guards what it reads of other data."""
        is_class = isinstance(owner, type)
        wanted = [
            name
            for name in vars(owner)
            if (is_class and _is_special(name, owner) if name[-2:] == "__" else name in self._names)
        ]
        return [(name, text) for name in sorted(wanted) if (text := self._if_settled(vars(owner)[name]))]

    def _parts(self, x: Any) -> Any:
        match x:
            case types.CodeType():
                # Later versions of the format depend on reference counts. This one has no slices, which are constants.
                return marshal.dumps(x.replace(co_consts=()), 2), self.of(x.co_consts)
            case types.FunctionType():
                cells = [cell.cell_contents for cell in x.__closure__ or () if cell != types.CellType()]
                inner = [*map(self._if_settled, defaults_of(x)), *map(self.of, filter(_is_code, cells))]
                return x.__module__, self.of(x.__code__), inner
            case type():
                written = [] if x.__flags__ & _IMMUTABLE_CLASS else [self.members(x), self.of(x.__bases__)]
                written += [repr(x.__members__)] if issubclass(x, enum.Enum) else []
                return x.__module__, x.__qualname__, written, type(x) is type or self.of(type(x))
            case types.ModuleType():
                return x.__name__
            case torch.Tensor():
                raise Unportable("a tensor is known by its identity")
            case _ if is_group(x):
                raise Unportable("a mesh or a process group is another on each rank")
            case torch.nn.Module() | logging.Logger():
                return self.of(type(x))
        wrapped = [each for name in _WRAPPED if _is_code(x) and (each := getattr(x, name, None))]
        return self.of(type(x)), list(map(self.of, wrapped)) or re.sub(r"0x[0-9a-fA-F]+", "", repr(x))

    def _if_settled(self, x: Any) -> str:
        return self.of(x) if is_settled(x) else ""


def is_settled(x: Any) -> bool:
    """Code or a constant."""
    return all(map(is_settled, x)) if type(x) is tuple else type(x) in _PLAIN or _is_code(x) or isinstance(x, enum.Enum)


def defaults_of(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def is_value(x: Any) -> bool:
    return type(x) in _PLAIN or isinstance(x, tuple | list | set | frozenset) or bool(plain_form_of(x))


def _is_code(x: Any) -> bool:
    kinds = types.FunctionType, types.MethodType, types.BuiltinFunctionType, type, staticmethod, classmethod, property
    return issubclass(type(x), (*kinds, functools.partial, functools.cached_property))


def _is_special(name: str, owner: type) -> bool:
    """Dynamo replaces two of `nn.Module`'s when it first traces, and Python adds annotations when they are read."""
    is_replaced = owner is torch.nn.Module and name in ("__init__", "__setstate__")
    return not is_replaced and _is_code(vars(owner)[name]) and "annotat" not in name
