"""The setting `outputs`: a module's result, with None in place of the outputs that the caller does not read."""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def output_names(value: Any) -> tuple[str, ...]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    names = list(names) if isinstance(names, Iterable) else []
    if not names or not all(type(name) in (str, int) and name != "" for name in names):
        raise ValueError("a list of the outputs' names or positions, or such names joined by commas")
    return tuple(map(str, names))


def keep_only(result: Any, names: Sequence[str]) -> tuple[Any, list[str]]:
    """Also gives the names that `result` has. Dynamo traces this, so it leaves errors to `check_names`."""
    kind = type(result)
    fields = _fields_of(result)
    if fields is not None:
        members = {name: getattr(result, name) for name in fields}
    elif isinstance(result, Mapping):
        members = dict(result)
    else:
        members = {str(index): item for index, item in enumerate(result if isinstance(result, tuple | list) else ())}
    known = [str(key) for key in members]
    if any(name not in known for name in names):
        return result, known
    kept = {key: value if str(key) in names else None for key, value in members.items()}
    if fields is not None:
        return kind(**kept), known
    if isinstance(result, OrderedDict | defaultdict):
        (copy := result.copy()).update(kept)
        return copy, known
    return kind(kept if isinstance(result, Mapping) else list(kept.values())), known


def _fields_of(result: Any) -> Sequence[str] | None:
    """Of a named tuple or a dataclass."""
    if isinstance(result, tuple):
        return getattr(result, "_fields", None)
    if type(result) is not OrderedDict and dataclasses.is_dataclass(result):  # Dynamo cannot ask that class
        return [field.name for field in dataclasses.fields(result) if field.init]
    return None


def check_names(result: Any, names: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        has = f"its outputs are {', '.join(known)}" if known else "it has no outputs to choose among"
        raise ValueError(f"outputs names {unknown[0]!r}, but the module returned a {type(result).__name__}: {has}")
