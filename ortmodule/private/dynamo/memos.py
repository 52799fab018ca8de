"""Within one trace, each operator on fake tensors and each step of arithmetic on sizes is worked out once.

Export asks all that Dynamo has asked, and layers ask much the same. Torch's own cache serves every trace, and with
symbolic sizes its entries cost more than they save. Here the guards of the first answer hold for the later ones.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from ortmodule.private import internals
from ortmodule.private.dynamo.corrections import corrects
from ortmodule.private.fakes import FakeTensor
from ortmodule.private.names import private
from ortmodule.private.saved_tensors import storage_of

_FEATURE = "memos"
_on_meta = private("torch._subclasses.fake_tensor.in_kernel_invocation_manager", _FEATURE)
_proxy_mode = private("torch.fx.experimental.proxy_tensor.get_proxy_mode", _FEATURE)
_suppresses_guards = private("torch.fx.experimental.symbolic_shapes.ShapeEnv._suppress_guards_tls", _FEATURE)

_PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_UNSTEADY = {torch.Tag.inplace_view, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _memo_of(sizes: Any) -> dict[Hashable, Any] | None:
    """`sizes` is a trace's ShapeEnv."""
    return None if sizes is None or _suppresses_guards() else vars(sizes).setdefault("ortmodule_memo", {})


def _compute_size(original: Any, a: Any, b: Any) -> Any:
    is_plain = type(a) is type(b) and a.shape_env is b.shape_env and not _proxy_mode()  # which tells equal sizes apart
    if not is_plain or (memo := _memo_of(a.shape_env)) is None:
        return original(a, b)
    key = original, a.expr, a.pytype, b.expr, b.pytype
    return memo.get(key) or memo.setdefault(key, original(a, b))


for _name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "sym_max"):
    corrects(_FEATURE, f"SymNode.{_name}", inside="torch.fx.experimental.sym_node")(_compute_size)


class _Unknown(Exception):
    """An argument or a result that its layout does not describe."""


class _Result(NamedTuple):
    shape: Sequence[Any]
    strides: Sequence[Any]
    dtype: torch.dtype
    device: torch.device
    offset: Any  # in the first argument's memory. None for memory of its own.

    def make(self, mode: Any, first: Any) -> Tensor:
        with _on_meta(mode), mode.shape_env.suppress_guards():
            if self.offset is None:
                x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
            else:
                x = first.as_strided(self.shape, self.strides, self.offset)
        return FakeTensor(mode, x, self.device)


@corrects(_FEATURE, "FakeTensorMode._dispatch_impl", inside="torch._subclasses.fake_tensor")
def _dispatch(original: Any, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not (args and _is_steady(op)) or (memo := _memo_of(mode.shape_env)) is None:
        return original(mode, op, types, args, kwargs)
    try:
        switches = torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = op, _key_of(args, mode), *kwargs, _key_of([*kwargs.values()], mode), switches
    except _Unknown:
        return original(mode, op, types, args, kwargs)
    if known := memo.get(key):
        kind, results = known
        return kind(each.make(mode, args[0]) for each in results)
    found = original(mode, op, types, args, kwargs)
    try:
        is_many = type(found) in (tuple, list)
        memo[key] = type(found) if is_many else next, _describe(found if is_many else [found], args, kwargs, mode)
    except _Unknown:
        pass
    return found


@functools.cache
def _is_steady(op: Any) -> bool:
    """Whether the layouts of its arguments decide those of its results, and it changes none."""
    if getattr(op, "namespace", None) not in ("aten", "prims") or not hasattr(op, "tags"):
        return False
    return _UNSTEADY.isdisjoint(op.tags) and not internals.schema_of(op).is_mutable


def _key_of(x: Any, mode: Any) -> Any:
    kind = type(x)
    if kind is FakeTensor:
        is_plain = x.layout is torch.strided and not (x.is_conj() or x.is_neg() or x.is_nested or x.is_mkldnn)
        if not is_plain or x.fake_mode is not mode or x.constant is not None:
            raise _Unknown
        return x.dtype, x.fake_device, x.requires_grad, *map(_size, (*x.shape, *x.stride(), x.storage_offset()))
    if kind in _PLAIN:
        return kind, x
    if kind is SymInt:
        return _size(x)
    if isinstance(x, tuple | list):
        return tuple([_key_of(item, mode) for item in x])
    raise _Unknown


def _size(x: Any) -> Hashable:
    return x if type(x) is int else x.node.expr


def _describe(results: Sequence[Any], args: Any, kwargs: Any, mode: Any) -> list[_Result]:
    taken = [storage_of(x) for x in internals.leaves((args, kwargs)) if isinstance(x, Tensor)]
    viewed = taken[:] if len(taken) == 1 and isinstance(args[0], Tensor) else []
    described = []
    for x in results:
        if type(x) is not FakeTensor or x is args[0] or x.requires_grad or not _key_of(x, mode):
            raise _Unknown
        is_view = (storage := storage_of(x)) in viewed
        if x.dtype != args[0].dtype if is_view else storage in taken or _size(x.storage_offset()) != 0:
            raise _Unknown
        taken.append(storage)
        described.append(_Result(x.shape, x.stride(), x.dtype, x.fake_device, x.storage_offset() if is_view else None))
    return described
