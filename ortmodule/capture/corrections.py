"""Calls that Dynamo would trace into something other than what eager does. Most end the graph and run for real."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.exc import unimplemented
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.misc import AutogradFunctionContextVariable, DebuggingVariable
from torch._dynamo.variables.tensor import TensorVariable


def _hook_on_intermediate(tensor: Any, tx: Any, *_: Any) -> str | None:
    return None if tensor.source else "a hook is registered on a tensor that forward computes"


def _dirty_input(context: Any, tx: Any, method: str, *_: Any) -> str | None:
    return "an autograd.Function changes its input in place" if method == "mark_dirty" else None


def _checkpoint_without_gradient(_: Any, tx: Any, args: Any, kwargs: Any) -> str | None:
    """Eager then gives no gradient to the parameters inside, and warns."""
    reentrant = "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() in (True, None)
    tensors = [x for x in (argument.realize() for argument in args) if isinstance(x, TensorVariable)]
    trains = any(x.as_proxy().node.meta["example_value"].requires_grad for x in tensors)
    return "no input of a reentrant checkpoint requires a gradient" if reentrant and not trains else None


_BREAKS: list[tuple[type, str, Callable[..., str | None]]] = [
    (TensorVariable, "_method_register_hook", _hook_on_intermediate),
    (AutogradFunctionContextVariable, "call_method", _dirty_input),
    (CheckpointHigherOrderVariable, "_call_function", _checkpoint_without_gradient),
]


def _breaking(method: Callable[..., Any], reason_for: Callable[..., str | None]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        if reason := reason_for(*args, *kwargs.values()):
            unimplemented(gb_type=reason, context="", explanation=reason, hints=[])
        return method(*args, **kwargs)

    return checked


def _defer_log(variable: Any, tx: Any, args: Any, kwargs: Any, defer: Any = DebuggingVariable.call_function) -> Any:
    """Dynamo sends only the deferred messages of the outermost function."""
    return defer(variable, tx.output.root_tx, args, kwargs)


@contextlib.contextmanager
def corrected_dynamo() -> Iterator[None]:
    """To be held with Dynamo's compile lock, so that no other compilation sees the change."""
    with contextlib.ExitStack() as stack:
        for owner, name, reason_for in _BREAKS:
            stack.enter_context(mock.patch.object(owner, name, _breaking(getattr(owner, name), reason_for)))
        stack.enter_context(mock.patch.object(DebuggingVariable, "call_function", _defer_log))
        yield
