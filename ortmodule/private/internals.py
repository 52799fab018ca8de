"""The private torch APIs that the rest of the package needs, under plain names."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ortmodule.private.audit import Audit
from ortmodule.private.dtensor import AsyncTensor
from ortmodule.private.names import optional, private
from ortmodule_kernels import buffers, likeness

if _quick_empty := optional("torch._C._dynamo.guards._empty_strided_cpu"):  # skips the dispatcher, in half the time
    buffers.allocate_small_with(_quick_empty)
if _Guards := optional("torch._C._dynamo.guards.TensorGuards"):  # in C++; a tensor that is given twice never passes
    with contextlib.suppress(TypeError, AttributeError):
        likeness.compare_with(lambda *x: _Guards(*x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check)

leaves = private("torch.utils._pytree.tree_leaves")
flatten = private("torch.utils._pytree.tree_flatten")
unflatten = private("torch.utils._pytree.tree_unflatten")
map_tensors = functools.partial(private("torch.utils._pytree.tree_map_only"), Tensor)
after_backward = private("torch.autograd.Variable._execution_engine.queue_callback")
unobserved = Audit.paused
set_grad_mode = private("torch._C._set_grad_enabled")
without_modes = private("torch.utils._python_dispatch._disable_current_modes")
without_top_mode = private("torch.utils._python_dispatch._pop_mode_temporarily")
current_mode = private("torch.utils._python_dispatch._get_current_dispatch_mode")
without_saved_tensor_hooks = private("torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing")
without_autocast = private("torch._C._DisableAutocast")
is_profiling = private("torch._C._autograd._profiler_enabled")
is_dispatched = private("torch._C._dispatch_has_kernel")
copy_each, each_plus = private("torch._foreach_copy_"), private("torch._foreach_add")
backward_retains_graph = private("torch._C._autograd._get_current_graph_task_keep_graph")
# Neither `grad` nor `backward(inputs=...)` started it.
backward_is_complete = private("torch.autograd._is_checkpoint_valid")
count_autograd_nodes = private("torch._C._autograd._get_sequence_nr")  # that this thread has made
backward_id = private("torch._C._current_graph_task_id")

add_to_each, copy_to_each, zero_each = (
    private(f"torch._foreach_{name}_", "optimizers") for name in ("add", "copy", "zero")
)

_storage_use_count = private("torch._C._storage_Use_Count", "CUDA graphs")
_clear_cublas_workspaces = optional("torch._C._cuda_clearCublasWorkspaces", lambda: None)  # only in builds for a GPU
_run_backward = private("torch.autograd.graph._engine_run_backward")
_frame_callback = private("torch._C._dynamo.eval_frame.get_eval_frame_callback")
_allows_tangents = private("torch._C._is_fwd_grad_enabled")
_flatten_with_paths = private("torch.utils._pytree.tree_flatten_with_path")
_saved_tensor_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")
_is_legacy_batched = private("torch._C._functorch.is_legacy_batchedtensor")
_is_functorch_wrapped = private("torch._C._functorch.is_functorch_wrapped_tensor")
_is_transforming = private("torch._C._are_functorch_transforms_active")
_is_jit_tracing = private("torch._C._is_tracing")
_is_fx_tracing = private("torch.fx._symbolic_trace.is_fx_symbolic_tracing")
_has_kernel = private("torch._C._dispatch_has_kernel_for_dispatch_key")
for _name in ("_version", "_base", "_backward_hooks", "_post_accumulate_grad_hooks", "_is_zerotensor"):
    private(f"torch.Tensor.{_name}")
private("torch.autograd.forward_ad._current_level")


def checkpoint_pack_hook() -> Any:
    """The hook by which a non-reentrant checkpoint, in either of its runs, takes what is saved now; or None."""
    hooks = _saved_tensor_hooks(False)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def is_observed() -> bool:
    """Whether the user would see work that is done now: by hooks on saved tensors, in a profile or a CUDA graph."""
    is_recorded = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return _saved_tensor_hooks(False) is not None or is_profiling() or is_recorded


def count_references(storage: torch.UntypedStorage) -> int:
    return _storage_use_count(storage._cdata)


@contextlib.contextmanager
def fresh_cublas_workspaces() -> Iterator[None]:
    """A CUDA graph that is recorded meanwhile has its own, which nothing else uses or frees."""
    _clear_cublas_workspaces()
    try:
        yield
    finally:
        _clear_cublas_workspaces()


def is_training() -> bool:
    """Gradients are on, or this is an autograd.Function's forward, which a reentrant checkpoint repeats with them."""
    return torch.is_grad_enabled() or not (_allows_tangents() or torch.is_inference_mode_enabled())


def is_in_backward() -> bool:
    return backward_id() != -1


def may_be_recomputed() -> bool:
    """Whether this is either run of a checkpoint."""
    return is_in_backward() or (checkpoint_pack_hook() is not None if torch.is_grad_enabled() else is_training())


is_being_captured = _frame_callback  # true in the frames between the graphs of a call


def backward_caller() -> FrameType | None:
    """The frame that started the innermost backward pass in progress. For a GPU, it is another thread's."""
    stacks = [traceback.walk_stack(top) for top in (sys._getframe(), *sys._current_frames().values())]
    return next((frame for stack in stacks for frame, _ in stack if frame.f_code is _run_backward.__code__), None)


def backward_nodes(caller: FrameType) -> set[Any]:
    roots = caller.f_locals[caller.f_code.co_varnames[0]]
    return nodes_behind([root.grad_fn if isinstance(root, Tensor) else root.node for root in roots])


def nodes_behind(roots: Iterable[Any], since: int = 0) -> set[Any]:
    """These autograd nodes and all that they lead to, down to the number `since`."""
    pending, found = list(roots), set()
    while pending:
        if (node := pending.pop()) is not None and node not in found and node_number(node) >= since:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


def node_number(node: Any) -> int:
    return node._sequence_nr()


def run_when_ready(node: Any) -> None:
    """Autograd runs the newest of the nodes that are ready."""
    if node is not None:
        node._set_sequence_nr(node._sequence_nr() + (1 << 62))


def accumulate_in_order(weights: Iterable[Tensor]) -> None:
    """If several are ready at once. Leaves all have the highest number, and autograd takes equals in no plain order."""
    for place, weight in enumerate(weights):
        node: Any = torch.autograd.graph.get_gradient_edge(weight).node
        node._set_sequence_nr((1 << 64) - 1 - place)


def result_shape(node: Any) -> Sequence[int]:
    return node._input_metadata[0].shape


def is_custom_node(node: Any) -> bool:
    return hasattr(node, "_forward_cls")


def is_our_node(node: Any) -> bool:
    return is_custom_node(node) and node._forward_cls.__module__.startswith("ortmodule.")


def has_gradient_since(number: int, x: Any) -> bool:
    return isinstance(x, Tensor) and x.grad_fn is not None and node_number(x.grad_fn) >= number


def has_visible_gradient(x: Tensor) -> bool:
    """Whether its gradient goes anywhere but into `.grad`, where autograd lays it out as `x` is."""
    return not x.is_leaf or bool(x._backward_hooks)


def named_leaves(tree: Any) -> list[tuple[list[Any], Any]]:
    """Each leaf of nested containers, with the keys, indices and attribute names that lead to it."""
    paths, _ = _flatten_with_paths(tree)
    return [([str(step).strip("[].'") for step in path], leaf) for path, leaf in paths]


def active_transform() -> str | None:
    """What torch is doing around this call that needs to see the module's own operators."""
    if _is_transforming():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if _is_jit_tracing() or _is_fx_tracing() or torch.compiler.is_exporting():
        return "tracing"
    return None


def is_batched(x: Any) -> bool:
    return isinstance(x, Tensor) and (_is_legacy_batched(x) or _is_functorch_wrapped(x))


def is_lazy(gradient: Tensor) -> bool:
    """Whether its memory does not hold its values, as for the zeros that `sgn` sends back, a negated view, and a
    collective in flight."""
    return gradient._is_zerotensor() or gradient.is_neg() or type(gradient) is AsyncTensor


def is_view_of(x: Tensor, y: Tensor) -> bool:
    return x is y or (x._base is not None and x._base is (y if y._base is None else y._base))


def plain_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python preamble, which serves only torch.func transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def versions_of(inputs: Sequence[Any]) -> list[int]:
    try:
        return [x._version for x in inputs]
    except (AttributeError, RuntimeError):  # a number, or a tensor made in inference mode
        return [x._version if isinstance(x, Tensor) and not x.is_inference() else 0 for x in inputs]


# Operators


def find_operator(name: str, overload: str) -> Any:
    namespace, _, name = name.rpartition("::")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), name), overload or "default")


def schema_of(op: Any) -> Any:
    return op._schema


def name_of(op: Any) -> tuple[str, str]:
    return op._schema.name, op._schema.overload_name


@functools.cache
def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def keyword_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.kwarg_only]


def in_schema_order(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs[a.name] if a.name in kwargs else _default_of(a) for a in rest)]


def _default_of(argument: Any) -> Any:
    if argument.default_value is not None and str(argument.real_type).endswith(("MemoryFormat", "MemoryFormat]")):
        return [torch.contiguous_format, torch.preserve_format][argument.default_value]
    return argument.default_value


def written_arguments(op: Any, arguments: Sequence[Any]) -> list[int]:
    """The positions of the arguments that `op` changes. Schemas are silent about running statistics."""
    named = dict(zip(argument_names(op), arguments))
    updates_statistics = named.get("training", named.get("use_input_stats", "backward" not in op._schema.name))
    return [
        position
        for position, argument in enumerate(op._schema.arguments)
        if arguments[position] is not None
        and (
            (argument.alias_info is not None and argument.alias_info.is_write)
            or (argument.name in ("running_mean", "running_var") and updates_statistics)
        )
    ]


@functools.cache
def out_of_place(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`, if there is one with the same arguments."""
    name, _ = name_of(op)
    packet = getattr(torch.ops.aten, name[6:-1], None) if name.startswith("aten::") and name.endswith("_") else None
    twins = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((twin for twin in twins if _parameters(twin) == _parameters(op)), None)


def _parameters(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]


@functools.cache
def returns_list(op: Any) -> bool:
    returns = op._schema.returns
    return len(returns) != 1 or isinstance(returns[0].type, torch.ListType)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def has_effect(op: Any) -> bool:
    """Random operators, checks that give nothing, and other libraries' operators, of which nothing is known."""
    return is_random(op) or op.namespace != "aten" or not (op._schema.returns or op._schema.is_mutable)


def has_kernel(op: Any, key: str) -> bool:
    return _has_kernel(op.name(), key)


def may_alias(op: Any) -> bool:
    """Composite operators can return an argument whatever their schema says."""
    return op.is_view or has_kernel(op, "CompositeImplicitAutograd")
