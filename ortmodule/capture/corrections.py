"""Where Dynamo would trace something other than what eager does. Mostly the cure is to end the graph there."""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from torch import nn
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, GuardManager, install_guard
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.variables import SymNodeVariable, TensorVariable, UnspecializedNNModuleVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.misc import AutogradFunctionContextVariable, DebuggingVariable, RandomVariable
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

CALL_SITE = "ortmodule_call_site"  # in an FX node's meta: the instruction that made it
MAX_OPERATIONS = 100_000  # in one graph; a transformer has about a hundred in each layer


def _end_graph(reason: str) -> None:
    unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def _register_hook(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not tensor.source:
        _end_graph("a hook is registered on a tensor that forward computes")
    return original(tensor, *args, **kwargs)


def _context_method(original: Any, context: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A traced backward gets zeros for absent gradients, and sees Python's state as it was during forward."""
    if name == "mark_dirty":
        _end_graph("an autograd.Function changes its input in place")
    if name == "__setattr__" and args[0].as_python_constant() == "materialize_grads":
        _end_graph("an autograd.Function calls set_materialize_grads")
    if name == "__setattr__" and not _is_settled(args[1].realize()):
        _end_graph("an autograd.Function keeps an object that may change before backward")
    return original(context, tx, name, args, kwargs)


def _is_settled(variable: Any) -> bool:
    if isinstance(variable, BaseListVariable):
        return all(_is_settled(item.realize()) for item in variable.items)
    is_object = isinstance(variable, UserDefinedObjectVariable) or variable.python_type() is dict
    return isinstance(variable, TensorVariable | SymNodeVariable) or not (is_object and variable.source)


def _checkpoint(original: Any, checkpoint: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    reentrant = "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() in (True, None)
    tensors = [x for x in (argument.realize() for argument in args) if isinstance(x, TensorVariable)]
    if reentrant and not any(x.as_proxy().node.meta["example_value"].requires_grad for x in tensors):
        _end_graph("no input of a reentrant checkpoint requires a gradient")  # so eager gives its parameters none
    return original(checkpoint, tx, args, kwargs)


def _defer_log(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo sends only the deferred messages of the outermost function."""
    return original(variable, tx.output.root_tx, args, kwargs)


def _call_module(original: Any, module: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Libraries replace `forward` on a class. One of its instances is enough to watch that."""
    kind, watched = type(module.value), vars(tx.output).setdefault("ortmodule_watched_classes", set())
    if module.source and kind not in watched and isinstance(getattr(kind, "forward", None), types.FunctionType):
        install_guard(AttrSource(TypeSource(module.source), "forward").make_guard(GuardBuilder.CLOSURE_MATCH))
        watched.add(kind)
    return original(module, tx, *args, **kwargs)


def _unpack_module(original: Any, module: Any, tx: Any) -> Any:
    """A ParameterList iterates by a generator, which older Dynamos unpack only when forced."""
    if getattr(module.value_type, "__iter__", None) is not nn.ParameterList.__iter__:
        return original(module, tx)
    iterate = VariableTracker.build(tx, nn.ParameterList.__iter__)
    return tx.inline_user_function_return(iterate, [module], {}).force_unpack_var_sequence(tx)


def _guard_no_hooks(original: Any, builder: Any, guard: Any) -> None:
    """A hook that takes keywords is also among the plain ones. On a small model, guards are a fifth of a step."""
    if not guard.name.endswith("_with_kwargs"):
        original(builder, guard)


def _wrap_value(original: Any, builder: Any, value: Any) -> Any:
    """Dynamo replays changes to a full deque wrongly."""
    if isinstance(value, collections.deque) and value.maxlen is not None:
        _end_graph("forward uses a deque of bounded length")
    return original(builder, value)


def _never(*_: Any) -> bool:
    """Python's generators are to run for real: Dynamo would keep the draws that it made while tracing."""
    return False


def _create_proxy(refused: Mapping[Any, str], original: Any, tracer: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
    tx = tracer.output_graph.current_tx
    site = tx.f_code, tx.instruction_pointer
    if kind.startswith("call") and site in refused:
        _end_graph(refused[site])
    if kind.startswith("call") and len(tracer.graph.nodes) > MAX_OPERATIONS:
        _end_graph(f"the graph has over {MAX_OPERATIONS:,} operations")
    proxy = original(tracer, kind, *args, **kwargs)
    proxy.node.meta[CALL_SITE] = site
    return proxy


def _around(original: Callable[..., Any], correction: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: correction(original, *args, **kwargs)


@contextlib.contextmanager
def corrected_dynamo(refused: Mapping[Any, str]) -> Iterator[None]:
    """To be held with Dynamo's compile lock, so that no other compilation sees the change.

    The graph also ends at each call site in `refused`, for the reason given there.
    """
    corrections: list[tuple[type, str, Callable[..., Any]]] = [
        (TensorVariable, "_method_register_hook", _register_hook),
        (AutogradFunctionContextVariable, "call_method", _context_method),
        (CheckpointHigherOrderVariable, "_call_function", _checkpoint),
        (DebuggingVariable, "call_function", _defer_log),
        (UnspecializedNNModuleVariable, "call_function", _call_module),
        (GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", _guard_no_hooks),
        (VariableBuilder, "_wrap", _wrap_value),
        (UserDefinedObjectVariable, "is_supported_random", _never),
        (RandomVariable, "is_supported_random_obj", _never),
        (SubgraphTracer, "create_proxy", functools.partial(_create_proxy, refused)),
    ]
    if hasattr(GuardManager, "add_dimension_marking_guard"):  # marks are hints, and sizes have guards of their own
        corrections.append((GuardManager, "add_dimension_marking_guard", _never))
    if hasattr(VariableTracker, "force_unpack_var_sequence"):
        corrections.append((UnspecializedNNModuleVariable, "unpack_var_sequence", _unpack_module))
    with contextlib.ExitStack() as stack:
        for owner, name, correction in corrections:
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), correction)))
        yield
