"""Fake tensors and dispatch modes: what capture needs of torch to watch a call that computes nothing."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ortmodule.private import dtensor
from ortmodule.private.names import EXPORT, optional, private

is_traceable_wrapper_subclass = private("torch.utils._python_dispatch.is_traceable_wrapper_subclass")
enable_python_dispatcher = private("torch._dispatch.python.enable_python_dispatcher")
HigherOrderOperator = private("torch._ops.HigherOrderOperator")
tracing_context = private("torch._guards.TracingContext.get")
count_transforms = private("torch._C._functorch.get_dynamic_layer_stack_depth")
below_autograd = private("torch._C._AutoDispatchBelowADInplaceOrView")
leave_vmap = private("torch._C._functorch._vmap_decrement_nesting")
FakeTensorMode = private("torch._subclasses.fake_tensor.FakeTensorMode")
unset_fake_temporarily = private("torch._subclasses.fake_tensor.unset_fake_temporarily")
FakeTensor = private("torch._subclasses.fake_tensor.FakeTensor")
TorchDispatchMode: Any = private("torch.utils._python_dispatch.TorchDispatchMode")
decomposition_table = private("torch._decomp.decomposition_table", EXPORT)
ConstantSource = private("torch._dynamo.source.ConstantSource", EXPORT)
DataDependentOutputException = private("torch._subclasses.fake_tensor.DataDependentOutputException", EXPORT)
DynamicOutputShapeException = private("torch._subclasses.fake_tensor.DynamicOutputShapeException", EXPORT)
set_mkldnn = private("torch._C._set_mkldnn_enabled", EXPORT)  # the public switch can be frozen


def fake_like(example: torch.Tensor) -> torch.Tensor:
    if type(example) is dtensor.DTensor:
        return dtensor.wrap(fake_like(dtensor.local_of(example)), dtensor.spec_of(example))
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


def lstm_layer(original: Any, x: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of torch's layer for fake tensors, whose last states have an axis too many in torch 2.11."""
    y, last = original(x, states, *args, **kwargs)
    return y, tuple(new.view(old.shape) for new, old in zip(last, states))


@contextlib.contextmanager
def as_for_export() -> Iterator[None]:
    """Libraries skip their checks of values when they see these flags, and torch its device-specific fused layers."""
    attention = torch.backends.mha
    with contextlib.ExitStack() as stack:
        if session_flags := optional("torch.compiler._session_flags"):
            keys = (optional(f"torch.compiler._IS_{name}") for name in ("COMPILING", "EXPORTING"))
            stack.enter_context(session_flags(*keys))
        else:
            stack.enter_context(mock.patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True))
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        stack.callback(set_mkldnn, torch.backends.mkldnn.enabled)
        set_mkldnn(False)
        if layer := optional(path := "torch._decomp.decompositions.one_layer_lstm"):
            stack.enter_context(mock.patch(path, functools.partial(lstm_layer, layer)))
        yield
