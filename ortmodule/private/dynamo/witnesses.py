"""Dynamo's guards as questions that can be put again: to another block, to a later call, or in another process."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ortmodule.private.dtensor import is_group
from ortmodule.private.dynamo.portraits import Unportable
from ortmodule.private.names import private

Source = private("torch._guards.Source")
helpers = private("torch._dynamo.guards._get_closure_vars")
_dispatch_keys = private("torch._C._dispatch_keys")

# These are about the process, and not about a value. `stored.py` sees to them.
OF_THE_PROCESS = {"SHAPE_ENV", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"}
OF_THE_PROCESS |= {
    "DEFAULT_DEVICE",
    "DUAL_LEVEL",
    "AUTOGRAD_SAVED_TENSORS_HOOKS",
    "FSDP_TRAINING_STATE",
    "FX_ANNOTATION",
}


class TensorKind(NamedTuple):
    type: type
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    sizes: tuple[int | None, ...]  # None where any will do
    strides: tuple[int | None, ...]
    keys: int


def _tensor_kind(x: Tensor, sizes: Any, strides: Any) -> TensorKind:
    def masked(found: Any, known: Any) -> tuple[int | None, ...]:
        return tuple(None if axis < len(known) and known[axis] is None else each for axis, each in enumerate(found))

    layout = masked(x.shape, sizes), masked(x.stride(), strides)
    return TensorKind(type(x), x.dtype, x.device, x.requires_grad, *layout, _dispatch_keys(x).raw_repr())


def _group(x: Any) -> Any:
    if not is_group(x):
        raise Unportable(f"nothing is known of the guard on a {type(x).__name__}")
    return x


def _each(kinds: str, question: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(kinds.split(), question)


_QUESTIONS: dict[str, Callable[..., Any]] = {
    **_each("TYPE_MATCH FAKE_TENSOR_MATCH NO_TANGENT_MATCH", lambda x, **_: type(x)),
    "TENSOR_MATCH": _tensor_kind,
    "none_or": lambda x, value: x is None or (type(x), x) == (type(value), value),
    "DTENSOR_SPEC_MATCH": lambda spec: (str(spec), repr(spec.placements), spec.mesh),
    "OPAQUE_OBJ_GUARD_FN_MATCH": _group,
    "HASATTR": lambda x, attr: hasattr(x, attr),
    "NOT_PRESENT_IN_GENERIC_DICT": lambda x, attr: attr in vars(x),
    "DUPLICATE_INPUT": lambda x, source_b: x is source_b,
    **_each("CONSTANT_MATCH EQUALS_MATCH BOOL_MATCH NONE_MATCH CONSTANT_SUBCLASS_MATCH", lambda x, **_: x),
    **_each("ID_MATCH FUNCTION_MATCH CLOSURE_MATCH CLASS_MATCH MODULE_MATCH BUILTIN_MATCH", lambda x, **_: x),
    **_each("FUNCTION_CODE_MATCH NATIVE_METHOD_MATCH", lambda x, **_: x),
    **_each("ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH", lambda x: list(x.keys())),
    **_each("DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS", lambda x, key, **_: key in x),
    **_each("SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT", lambda x: (type(x), len(x))),
    **_each("DICT_KEYS_MATCH MAPPING_KEYS_CHECK DICT_VERSION guard_order", lambda x: list(x.keys())),
    **_each("NOT_NONE_MATCH WEAKREF_ALIVE", lambda x, **_: x is None),
}


class Witness(NamedTuple):
    source: Any
    kind: str  # the guard's
    options: dict[str, Any]

    def ask(self, scope: "Scope") -> Any:
        if self.kind not in _QUESTIONS:
            raise Unportable(f"nothing is known of the guard {self.kind}")
        if self.kind == "HASATTR" and not self.options:  # an older torch guards the attribute, and not its owner
            return hasattr(scope[self.source.base], self.source.member)
        options = {name: scope[x] if isinstance(x, Source) else x for name, x in self.options.items()}
        return _QUESTIONS[self.kind](scope[self.source], **options)


def witness_of(guard: Any, output: Any) -> Witness:
    """`output` is Dynamo's record of the trace."""
    source, kind = guard.originating_source, guard.create_fn_name()
    options = dict(getattr(guard.create_fn, "keywords", {}))
    if kind == "TENSOR_MATCH":
        layout = output.input_source_to_sizes_strides[source]
        options = {f"{name}s": tuple(map(_if_fixed, layout[name])) for name in ("size", "stride")}
    return Witness(source, kind, options)


def _if_fixed(size: Any) -> int | None:
    return size.node.maybe_as_int() if isinstance(size, torch.SymInt) else size


class Scope(dict[Any, Any]):
    """The value of each source, in a frame with these locals and globals."""

    def __init__(self, local: Mapping[str, Any], everywhere: Mapping[str, Any]) -> None:
        self.names = {**helpers(), "L": local, "G": everywhere}

    def __missing__(self, source: Any) -> Any:
        base = getattr(source, "base", None)
        text = source.name if base is None else source._name_template.format("base")
        value = self[source] = eval(_compiled(text), self.names, {"base": None if base is None else self[base]})
        return value


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> types.CodeType:
    return compile(text, "<ortmodule source>", "eval")


def fields_of(source: Any) -> dict[str, Any]:
    kind: Any = type(source)
    return {name: getattr(source, name) for name in _field_names(kind)}


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]
