"""Pickles what a trace consists of: sources, code and the nodes of a graph. All else must have a name or be a value."""

import enum
import io
import marshal
import pickle
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ortmodule.private.dynamo.portraits import Unportable
from ortmodule.private.dynamo.witnesses import Source, Witness, fields_of
from ortmodule.private.names import optional

_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, slice, range, complex, enum.Enum)
_VALUES += (Witness, type(...), fx.immutable_collections.immutable_list, fx.immutable_collections.immutable_dict)  # type: ignore[assignment]


def dumps(value: Any, variables: Sequence[Any] = ()) -> bytes:
    """Each of `variables`, a string or a node, is left open, for `loads` to put another in its place."""
    places = {each: place for place, each in enumerate(variables)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | None:
            return places.get(x) if isinstance(x, str | fx.Node) else None

        def reducer_override(self, x: Any) -> Any:
            if isinstance(x, Source):
                return _construct, (type(x), fields_of(x))
            if isinstance(x, types.CodeType):
                bare = x.replace(co_consts=(None,) * len(x.co_consts))
                return _code, (marshal.dumps(bare), x.co_consts, x.co_names)
            if isinstance(x, _VALUES) or x is _construct or x is _code or x is optional or isinstance(x, type):
                return NotImplemented
            if (path := path_of(x)) is None:
                raise Unportable(f"a {type(x).__name__} has no name")
            return optional, (path,)

    try:
        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Unportable(str(error)) from None
    return file.getvalue()


def loads(data: bytes, variables: Sequence[Any] = ()) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return variables[place]

    return Unpickler(io.BytesIO(data)).load()


def path_of(x: Any) -> str | None:
    """Under which another process finds this function, module or operator."""
    if isinstance(x, types.ModuleType):
        paths = [f"{x.__name__}:"]
    elif hasattr(type(x), "namespace") or hasattr(type(x), "overloads"):
        paths = [f"torch:ops.{x}", f"torch:ops.higher_order.{x}"]
    else:
        paths = [f"{getattr(x, '__module__', '')}:{getattr(x, name, '')}" for name in ("__qualname__", "__name__")]
    return next((path for path in paths if _resolve(path) is x), None)


def _resolve(path: str) -> Any:
    try:
        return optional(path)
    except ValueError:
        return None


def _construct(kind: type, fields: dict[str, Any]) -> Any:
    return kind(**fields)


def _code(bare: bytes, constants: tuple[Any, ...], names: tuple[str, ...]) -> types.CodeType:
    return marshal.loads(bare).replace(co_consts=constants, co_names=names)
