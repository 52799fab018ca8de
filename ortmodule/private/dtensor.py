"""DTensor's insides: its local tensor, how it plans an operator, and the calls that change its placements."""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from ortmodule.private.names import private

_FEATURE = "tensor parallelism"
_TENSOR = "torch.distributed.tensor"

DTensor = private(f"{_TENSOR}.DTensor", _FEATURE)
Partial, Replicate, Shard = (private(f"{_TENSOR}.{name}", _FEATURE) for name in ("Partial", "Replicate", "Shard"))
DeviceMesh = private("torch.distributed.device_mesh.DeviceMesh", _FEATURE)
ProcessGroup = private("torch.distributed.ProcessGroup", _FEATURE)
AsyncTensor = private("torch.distributed._functional_collectives.AsyncCollectiveTensor", _FEATURE)
all_reduce = private("torch.distributed._functional_collectives.all_reduce", _FEATURE)
redistribute_local = private(f"{_TENSOR}._redistribute.redistribute_local_tensor", _FEATURE)

_Spec = private(f"{_TENSOR}._dtensor_spec.DTensorSpec", _FEATURE)
_TensorMeta = private(f"{_TENSOR}._dtensor_spec.TensorMeta", _FEATURE)
_MaskBuffer = private(f"{_TENSOR}._ops._mask_buffer.MaskBuffer", _FEATURE)
_dispatcher = private(f"{_TENSOR}.DTensor._op_dispatcher", _FEATURE)
_global_layout = private(f"{_TENSOR}._utils.compute_global_tensor_info", _FEATURE)
_local_window = private(f"{_TENSOR}._utils.compute_local_shape_and_global_offset", _FEATURE)
_unset_fake = private("torch._subclasses.fake_tensor.unset_fake_temporarily")
_leaves, _unflatten = (private(f"torch.utils._pytree.tree_{name}") for name in ("leaves", "unflatten"))
_CONVERSIONS = "_api._FromTorchTensor", "_api._ToTorchTensor", "_redistribute.Redistribute"
_FUNCTIONS = [private(f"{_TENSOR}.{name}", _FEATURE) for name in _CONVERSIONS]
REDISTRIBUTING = ("redistribute", "full_tensor")
_MOVES = ("from_local", "to_local", *REDISTRIBUTING)
_PASSING = re.compile(  # the autograd nodes of views, casts and changes of placement
    r"(T|Transpose|Permute|(Unsafe)?View|ReshapeAlias|Expand|Slice|Select|(Uns|S)queeze|Alias|Clone|ToCopy"
    r"|Redistribute|_FromTorchTensor)Backward\d*|.*AccumulateGrad"
)
_COMMUNICATING = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "c10d")

_PUBLIC, _FIELDS = {kind.__name__: kind for kind in (Partial, Replicate, Shard)}, ("dim", "reduce_op")

WRAPPERS = (DTensor, AsyncTensor)


def is_collective(op: Any) -> bool:
    return op.namespace in _COMMUNICATING


def communicates(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether one of Dynamo's graphs is a rank's part of work that several do together."""
    parts = [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    names = (str(node.target) for part in parts for node in part.graph.nodes if node.op == "call_function")
    return any(type(x) is DTensor or is_group(x) for x in inputs) or any(n.startswith(_COMMUNICATING) for n in names)


def name_of(node: torch.fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def is_distributed(node: torch.fx.Node) -> bool:
    """Whether it may communicate, in forward or in backward."""
    examples = _leaves([each.meta.get("example_value") for each in (node, *node.all_input_nodes)])
    return DTensor in map(type, examples) or str(node.target).startswith(_COMMUNICATING)


def passes_sums_on(function: Any) -> bool:
    """Whether an autograd node takes a gradient that is still a partial sum."""
    return function is None or bool(_PASSING.fullmatch(function.name()))


def can_leave_graph(x: Any, meshes: Sequence[Any]) -> bool:
    return x.device_mesh in meshes and all(map(plain_form_of, x.placements))


def only_moves(module: torch.fx.GraphModule) -> bool:
    """Whether a graph only changes placements, or looks up rows for another that does, as a style's hooks do.

    A graph would gain nothing there, and would have to guess where the gradient of its result will lie.
    """
    calls = [(node, node.meta.get("example_value")) for node in module.graph.nodes if node.op.startswith("call")]
    return all(
        name_of(node).endswith(_MOVES) or is_masked(x)
        for node, x in calls
        if node.all_input_nodes and not isinstance(x, torch.SymInt | torch.Size)
    ) and any(type(node.meta.get("example_value")) is DTensor for node in module.graph.nodes)


def has_peers() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def local_of(x: Any) -> Any:
    """The plain tensor inside. A collective may still be filling it."""
    x = x._local_tensor if type(x) is DTensor else x
    return x.elem if type(x) is AsyncTensor else x


def awaited_local_of(x: Any) -> Any:
    x = x._local_tensor if type(x) is DTensor else x
    return x.trigger_wait() if type(x) is AsyncTensor else x


def spec_of(x: Any) -> Any:
    """Its mesh, placements and global sizes."""
    return x._spec


def is_spec(x: Any) -> bool:
    return isinstance(x, _Spec)


def placed(spec: Any, placements: Sequence[Any]) -> Any:
    return spec if tuple(placements) == spec.placements else _Spec(spec.mesh, tuple(placements), spec.tensor_meta)


def spec_for(local: Tensor, mesh: Any, placements: Sequence[Any], shape: torch.Size) -> Any:
    _, stride = _global_layout(local, mesh, placements)
    return _Spec(mesh, tuple(placements), _TensorMeta(shape, tuple(stride), local.dtype))


def offset_of(spec: Any) -> Sequence[int]:
    """Of this rank's first element in the whole."""
    with _unset_fake():
        return _local_window(spec.shape, spec.mesh, spec.placements)[1]


def is_group(x: Any) -> bool:
    return isinstance(x, DeviceMesh | ProcessGroup)


def mesh_of(x: Any) -> Any:
    return x.device_mesh if type(x) is DTensor else x if isinstance(x, DeviceMesh) else None


def whole_for_partial(placements: Sequence[Any]) -> list[Any]:
    """Where the gradient of a value with these placements lies."""
    return [Replicate() if placement.is_partial() else placement for placement in placements]


def plain_form_of(placement: Any) -> tuple[Any, ...] | None:
    """For `placement_from`, unless it is one of DTensor's private kinds."""
    if _PUBLIC.get(type(placement).__name__) is not type(placement):
        return None
    return type(placement).__name__, *(getattr(placement, name) for name in _FIELDS if hasattr(placement, name))


def placement_from(form: Sequence[Any]) -> Any:
    return _PUBLIC[form[0]](*form[1:])


def wrap(local: Any, spec: Any) -> Any:
    """Outside autograd's view. Both may be sequences."""
    if isinstance(local, tuple | list):
        return type(local)(map(wrap, local, spec))
    return local if local is None or spec is None else DTensor(local, spec, requires_grad=local.requires_grad)


def mask_of(placement: Any) -> Tensor | None:
    """After a lookup in a table that is sharded by rows: where the result belongs to another rank."""
    return placement.mask_buffer.data if hasattr(placement, "mask_buffer") else None


def is_masked(x: Any) -> bool:
    return type(x) is DTensor and any(hasattr(placement, "mask_buffer") for placement in x.placements)


@contextlib.contextmanager
def keeping_masks() -> Iterator[None]:
    """DTensor keeps those masks in its cache of plans, where a trace that ends early would leave fake ones."""
    before: dict[int, tuple[Any, dict[str, Any]]] = {}
    thread = threading.get_ident()

    def change(original: Any, buffer: Any, *mask: Tensor) -> None:
        if threading.get_ident() != thread:
            return original(buffer, *mask)
        before.setdefault(id(buffer), (buffer, dict(vars(buffer))))
        if not mask:
            return original(buffer)
        buffer.data, buffer.refcount = mask[0], buffer.refcount + 1  # fake masks cannot be compared

    with contextlib.ExitStack() as stack:
        for name in {"materialize_mask", "release_mask"} & vars(_MaskBuffer).keys():
            method = functools.partialmethod(functools.partial(change, getattr(_MaskBuffer, name)))
            stack.enter_context(mock.patch.object(_MaskBuffer, name, method))
        stack.callback(lambda: [vars(buffer).update(state) for buffer, state in before.values()])
        yield


def has_own_handler(op: Any) -> bool:
    """It then communicates by itself, as the loss does under `loss_parallel`."""
    return op in _dispatcher._custom_op_handlers


class Operand(NamedTuple):
    local: Any
    have: Any  # the spec of a tensor
    want: Any  # the spec that the operator needs; or what stands for any other argument on this rank


class LocalCall(NamedTuple):
    op: Any
    operands: list[Operand]
    nest: Callable[[list[Any]], Sequence[Any]]  # from a value for each operand to the arguments
    result: Any  # the spec, or one for each result


def plan_call(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> LocalCall:
    """What DTensor would do on this rank. It runs `op` on fake tensors of the global sizes to find out."""
    info = _dispatcher.unwrap_to_op_info(op, args, kwargs)
    sharding = _dispatcher.sharding_propagator.propagate_op_sharding_non_cached(info.schema)
    tree, have = info.args_tree_spec, info.flat_args_schema
    want = have
    if sharding.needs_redistribute:
        op, wanted = sharding.redistribute_schema.op, sharding.redistribute_schema.args_schema
        want = _leaves(wanted) if tree else wanted
        if not sharding.use_val_from_redistribute_schema:
            want = [new if is_spec(old) else old for old, new in zip(have, want)]
    operands = list(itertools.starmap(Operand, itertools.zip_longest(info.local_args, have, want)))
    return LocalCall(op, operands, lambda flat: _unflatten(flat, tree) if tree else flat, sharding.output_spec)


@contextlib.contextmanager
def intercepting(*handlers: Callable[..., Any]) -> Iterator[None]:
    """For `from_local`, `to_local` and `redistribute`, in this thread. Each first gets what it replaces."""
    thread = threading.get_ident()

    def call(handler: Any, original: Any, *arguments: Any) -> Any:
        return handler(original, *arguments) if threading.get_ident() == thread else original(*arguments)

    with contextlib.ExitStack() as stack:
        for function, handler in zip(_FUNCTIONS, handlers, strict=True):
            if original := getattr(function, "apply", None):
                stack.enter_context(mock.patch.object(function, "apply", functools.partial(call, handler, original)))
        yield
