"""Watches ATen calls on fake tensors and records them as ONNX nodes.

The mode sits below autocast, so casts arrive as calls. Autograd is switched off above it, so composite operators
arrive whole; those with a translation stay so, and the others are opened.
"""

import contextlib
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortmodule.capture.aliases import Alias, View
from ortmodule.capture.recorder import Recorder
from ortmodule.capture.symbols import is_dense, memory_order, overlaps_itself
from ortmodule.graph.values import Type, shape_of
from ortmodule.operators.table import TRANSLATIONS, aten
from ortmodule.private import autocast, internals
from ortmodule.private.fakes import FakeTensor, TorchDispatchMode, unset_fake_temporarily
from ortmodule.private.work import hint, matrix_work

# Their C++ definitions pick a fused kernel by device, which their parts would lose.
_WHOLE = {"scaled_dot_product_attention", "cross_entropy_loss", "ctc_loss", "embedding_bag", "grid_sampler"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_WHOLE |= {*_RECURRENT, "group_norm"}


class Tracer(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.required_grad_mode: bool | None = None
        self.has_writes = False
        self.work = 0  # multiplications in matrix products and their like
        self.hidden_writes = 0  # through `.data`, which autograd does not notice
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}  # the tensor is held so that its id stays its own

    def track(self, tensor: Tensor, value: ir.Value, parent: Alias | None = None, view: View | None = None) -> Alias:
        alias = Alias(value, memory_order(tensor), parent, view)
        alias.overlaps |= overlaps_itself(tensor)
        self._aliases[id(tensor)] = tensor, alias
        if value in self.recorder.differentiable:  # some composites choose their parts by this flag
            tensor.requires_grad = True
        return alias

    def alias_of(self, tensor: Tensor) -> Alias:
        if id(tensor) not in self._aliases:
            real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
            if real is None or real.requires_grad:
                raise NotImplementedError("a tensor reaches an operator without being an input of the graph")
            with unset_fake_temporarily(), internals.without_modes():
                data = real.tolist()
            of, g = self.recorder.symbols.type_of(real), self.recorder.g
            array = g.constant(data, of.dtype) if 0 not in of.shape else g.full(of, 0)
            self.track(tensor, g.Identity(array, like=of))
        return self._aliases[id(tensor)][1]

    def read(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self.read(item) for item in argument]
        return self.alias_of(argument).read(self.recorder) if isinstance(argument, Tensor) else argument

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_dispatched(op):
            return op(*args, **kwargs)
        composite = internals.has_kernel(op, "CompositeImplicitAutograd")
        if composite and not (op in self.recorder.translations or _stays_whole(op)):
            return self.open(op, args, kwargs)
        if op.overloadpacket.__name__ in _RECURRENT:
            with _autocast_as_in_eager(op), self:
                is_cast = autocast.is_autocast(args[0], on_cpu_too=True)
            if is_cast:
                return self._recurrent_under_autocast(op, internals.in_schema_order(op, args, kwargs))
        if composite and not all(x.is_cpu for x in args[:1] if isinstance(x, Tensor)) and _widens_inside(op):
            with _autocast_as_in_eager(op), self:
                args = tuple(map(autocast.widened, args))
        arguments = internals.in_schema_order(op, args, kwargs)
        values = self.read(arguments)
        result = _run_opened(op, args, kwargs) if composite else op(*args, **kwargs)
        if torch.Tag.pointwise in op.tags and not internals.schema_of(op).is_mutable:
            result = _keeping_one_channel_last(op, args, kwargs, result)
        if torch.Tag.inplace_view in op.tags:
            self._change_view(op, args[0], values)
        else:
            self._record(op, arguments, values, result)
            self.work += matrix_work(op, arguments, result)
        return result

    def open(self, op: Any, args: Any, kwargs: Any) -> Any:
        with _autocast_as_in_eager(op), self:
            return op.decompose(*args, **kwargs)

    def _recurrent_under_autocast(self, op: Any, arguments: list[Any]) -> Any:
        """Autocast stays on for this node, since it alone can cast the weights into the one buffer that cuDNN reads."""
        x, states, *_ = arguments
        if (dtype := autocast.recurrent_dtype(x, states, is_gated=op.overloadpacket is aten.gru)) is None:
            raise NotImplementedError("a recurrent layer runs under autocast without cuDNN or oneDNN")
        result = _run_opened(op, autocast.cast_floats(arguments, dtype), {})
        narrow = torch.get_autocast_dtype(x.device.type)
        self._record(op, arguments, self.read(arguments), result, autocast=str(narrow))
        self.work += matrix_work(op, arguments, result)
        return result

    def _record(self, op: Any, arguments: list[Any], values: list[Any], result: Any, **attributes: Any) -> None:
        recorder = self.recorder
        written = internals.written_arguments(op, arguments)
        changed = [x for position in written for x in internals.leaves(arguments[position]) if x is not None]
        is_empty = any(isinstance(x.numel(), int) and x.shape == (0,) for x in changed)
        if is_empty and not internals.name_of(op)[0].endswith("_"):  # as an observer's ranges are at first
            raise NotImplementedError("an operator writes to an empty tensor, which it may resize")
        given = [x for x in internals.leaves(arguments) if isinstance(x, Tensor)]
        returned = [x for x in internals.leaves(result) if x is not None]
        results = [x for x in returned if isinstance(x, Tensor) and not any(x is y for y in given)]
        if not results and not changed and (returned or internals.schema_of(op).returns):
            if op is aten._local_scalar_dense.default and isinstance(result, torch.SymInt | torch.SymFloat):
                raise NotImplementedError("an operator reads a tensor's value into Python")
            return  # a question about sizes, or an operator that handed its argument back
        if len(results) + sum(any(x is y for y in changed) for x in returned) != len(returned):
            raise NotImplementedError(f"{op} gives both tensors and other values")
        if self.required_grad_mode not in (None, torch.is_grad_enabled()):
            raise NotImplementedError("a function that Dynamo does not look into changes the gradient mode")
        if op is aten.as_strided.default or (internals.is_random(op) and given and given[0] is arguments[0]):
            values[0] = self._in_eager_layout(op, arguments, values[0])

        types = [recorder.symbols.type_of(x) for x in results + changed]
        new = recorder.record(op, values, types, written, **attributes)
        tracked = torch.is_grad_enabled() and op is not aten.detach.default
        for index, (tensor, value) in enumerate(zip(results, new)):
            value = value if tracked else recorder.detached(value)
            if op.is_view and op is not aten.lift_fresh.default:
                view = View(op, values[1:], types, index, detaches=not tracked)
                self.track(tensor, value, self.alias_of(arguments[0]), view)
            else:
                self.track(tensor, value)
        for tensor, value in zip(changed, new[len(results) :]):
            is_statistic = not internals.schema_of(op).is_mutable or (results and tensor is not arguments[0])
            alias = self.alias_of(tensor)
            self.has_writes = True
            self.hidden_writes += alias.is_data
            alias.root.has_counted_write |= not (alias.is_data or _is_running_statistic(op, arguments, tensor))
            alias.write(recorder, value, recorded=tracked and not is_statistic)

    def _change_view(self, op: Any, tensor: Tensor, values: list[Any]) -> None:
        """After `t_` or `unsqueeze_`, a tensor is a view of what it was."""
        twin, old = internals.out_of_place(op), self.alias_of(tensor)
        if twin is aten.detach.default and old.value not in self.recorder.differentiable:
            return
        if op is aten.as_strided_.default and _only_restrides_unit_axes(old, tensor, self.recorder):
            return
        if twin not in TRANSLATIONS or twin is aten.detach.default or old.value.is_graph_input():
            raise NotImplementedError(f"{op} changes a tensor's shape or memory in place")
        types: list[Type] = [self.recorder.symbols.type_of(tensor)]
        (value,) = self.recorder.record(twin, values, types)
        self.track(tensor, value, old, View(twin, values[1:], types, 0, detaches=False))

    def _in_eager_layout(self, op: Any, arguments: list[Any], value: ir.Value) -> ir.Value:
        """Values have no strides, but `as_strided` reads memory, and random numbers are dealt out in its order."""
        alias = self.alias_of(arguments[0])
        if op is aten.as_strided.default:
            whole = all(view.op in (aten.view.default, aten.detach.default) for view in alias.path())
            if not (whole and is_dense(arguments[0])) or (arguments[3] and alias.root.value.is_graph_input()):
                raise NotImplementedError("as_strided reads the memory around a view")
        elif op in TRANSLATIONS and not self.recorder.eager_rng:
            return value
        return self.recorder.derived(self.recorder.g.op("ortmodule::Copy", value, order=alias.order), [value])


def _run_opened(op: Any, args: Any, kwargs: Any) -> Any:
    with _Opener():
        return op.decompose(*args, **kwargs)


class _Opener(TorchDispatchMode):
    """Opens the composites inside one, as autograd would. On fake tensors a whole one can get a wrong shape."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_dispatched(op) and internals.has_kernel(op, "CompositeImplicitAutograd"):
            return _run_opened(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def _keeping_one_channel_last(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """With symbolic sizes, torch forgets that an image of one channel is channels-last. `cat` would go by that."""

    def has_one_channel_last(x: Any) -> bool:
        return type(x) is FakeTensor and x.dim() in (4, 5) and hint(x.shape[1]) == hint(x.stride(1)) == 1

    def fixed(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return hint(x) if isinstance(x, torch.SymInt) else x
        return x.new_empty_strided(list(map(hint, x.shape)), list(map(hint, x.stride())))

    may_have_lost_it = any(map(has_one_channel_last, args)) and not has_one_channel_last(result)
    if not may_have_lost_it or not has_one_channel_last(op(*map(fixed, args), **kwargs)):
        return result
    return result.new_empty_strided(result.shape, (result.stride(0), 1, *result.stride()[2:]))


def _is_dispatched(op: Any) -> bool:
    return op.namespace not in ("prim", "profiler") and internals.is_dispatched(op.name())


def _is_running_statistic(op: Any, arguments: list[Any], tensor: Tensor) -> bool:
    return any(x is tensor and name.startswith("running_") for name, x in zip(internals.argument_names(op), arguments))


def _only_restrides_unit_axes(old: Alias, tensor: Tensor, recorder: Recorder) -> bool:
    """As pooling does, to mark a result of one pixel as channels-last."""
    same_shape = shape_of(old.value) == recorder.symbols.type_of(tensor).shape
    return same_shape and old.parent is None and is_dense(tensor) and memory_order(tensor) == old.order


def _stays_whole(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return name in _WHOLE or name.startswith(("upsample_", "_upsample_"))


def _widens_inside(op: Any) -> bool:
    """Whether CUDA's autocast passes `op` by, and runs the operator that it hands its work to in float32."""
    if internals.has_kernel(op, "AutocastCUDA"):
        return False
    is_listed = internals.name_of(op)[1] == "vec" and internals.has_kernel(op.overloadpacket.default, "AutocastCUDA")
    return is_listed or op is aten.cross_entropy_loss.default


def _autocast_as_in_eager(op: Any) -> contextlib.AbstractContextManager[Any]:
    """A composite's parts are autocast, unless the composite itself already was."""
    devices = [key for key in ("cpu", "cuda") if internals.has_kernel(op, f"Autocast{key.upper()}")]
    stack = contextlib.ExitStack()
    stack.enter_context(torch.overrides.enable_reentrant_dispatch())
    for device in devices:
        stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        torch.set_autocast_enabled(device, False)
    return stack
