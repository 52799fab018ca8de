"""Operators that rearrange, copy or fill a tensor without computing on it."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from graph_transformers.inference import constant_of
from ortmodule.graph.builder import Builder
from ortmodule.graph.values import BOOL, FLOATS, INT64, Type, inputs_of, rank_of, shape_of, type_of
from ortmodule.operators.autograd import gradient_by_rerunning
from ortmodule.operators.elementwise import convert, zeros
from ortmodule.operators.table import aten, gradient, kernel, no_gradient, traits, traits_of, translation

END = 2**63 - 1

RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.alias.default,
    aten.detach.default,
)


# Translations


@translation(*RESHAPES)
def _reshape(g: Builder, out: Type, x: ir.Value, *_: Any) -> ir.Value:
    return g.reshape(x, out.shape)


@translation(aten.expand.default)
def _expand(g: Builder, out: Type, x: ir.Value, *_: Any) -> ir.Value:
    return g.expand(x, out.shape)


@translation(aten.permute.default)
def _permute(g: Builder, out: Type, x: ir.Value, axes: list[int]) -> ir.Value:
    perm = [axis % len(axes) for axis in axes]
    return x if perm == sorted(perm) else g.Transpose(x, perm=perm, like=out)


@translation(aten.transpose.int, aten.t.default)
def _transpose(g: Builder, out: Type, x: ir.Value, first: int = 0, second: int = -1) -> ir.Value:
    perm = list(range(rank_of(x)))
    if perm:
        perm[first], perm[second] = perm[second], perm[first]
    return _permute(g, out, x, perm)


@translation(aten.slice.Tensor)
def _slice(g: Builder, out: Type, x: ir.Value, axis: int, start: Any, end: Any, step: Any) -> ir.Value:
    if out.shape == shape_of(x):
        return x
    start, end = 0 if start is None else start, END if end is None else end
    return g.Slice(x, [start], [end], [axis % rank_of(x)], [step], like=out)


@translation(aten.select.int)
def _select(g: Builder, out: Type, x: ir.Value, axis: int, index: Any) -> ir.Value | None:
    if not isinstance(index, int):
        return None
    axis %= rank_of(x)
    row = (*out.shape[:axis], 1, *out.shape[axis:])
    return g.reshape(g.Slice(x, [index], [index + 1 or END], [axis], [1], shape=row), out.shape)


@translation(aten.split.Tensor, aten.unsafe_split.Tensor, aten.split_with_sizes.default)
def _split(g: Builder, out: list[Type], x: ir.Value, _: Any, axis: int) -> Any:
    return g.node("Split", [x, [part.shape[axis] for part in out]], out, axis=axis % rank_of(x)).outputs


@translation(aten.unbind.int)
def _unbind(g: Builder, out: list[Type], x: ir.Value, axis: int) -> Any:
    if not out:
        return None
    axis %= rank_of(x)
    row = out[0]._replace(shape=(*out[0].shape[:axis], 1, *out[0].shape[axis:]))
    return [g.reshape(part, out[0].shape) for part in _split(g, [row] * len(out), x, None, axis)]


@translation(aten.cat.default)
def _cat(g: Builder, out: Type, parts: list[ir.Value], axis: int) -> ir.Value | None:
    # Torch lets an empty vector join tensors of any rank.
    parts = [g.cast(part, out.dtype) for part in parts if rank_of(part) == len(out.shape)]
    return g.Concat(*parts, axis=axis % len(out.shape), like=out)


@translation(aten.stack.default)
def _stack(g: Builder, out: Type, parts: list[ir.Value], axis: int) -> ir.Value | None:
    axis %= len(out.shape)
    return _cat(g, out, [g.reshape(part, (*out.shape[:axis], 1, *out.shape[axis + 1 :])) for part in parts], axis)


@translation(aten.constant_pad_nd.default)
def _pad(g: Builder, out: Type, x: ir.Value, pads: list[Any], fill: Any) -> ir.Value:
    if not any(isinstance(size, ir.Value) or size for size in pads):
        return _clone(g, out, x, torch.contiguous_format)
    pads = pads + [0] * (2 * rank_of(x) - len(pads))
    return g.Pad(x, pads[-2::-2] + pads[::-2], g.cast(fill, out.dtype), like=out)


@translation(aten.tril.default)
def _tril(g: Builder, out: Type, x: ir.Value, diagonal: Any) -> ir.Value:
    return g.Trilu(x, g.size(diagonal), upper=0, like=out)


@translation(aten.triu.default)
def _triu(g: Builder, out: Type, x: ir.Value, diagonal: Any) -> ir.Value:
    return g.Trilu(x, g.size(diagonal), upper=1, like=out)


@translation(aten.clone.default)
def _clone(g: Builder, out: Type, x: ir.Value, memory_format: torch.memory_format | None) -> ir.Value:
    if memory_format is torch.contiguous_format:  # from `contiguous` or `reshape`: kernels take any strides
        return g.op("ortmodule::Copy", x, order=list(range(rank_of(x)))) if _is_callers_memory(x) else x
    channels_last = memory_format in (torch.channels_last, torch.channels_last_3d)
    return g.op("ortmodule::Copy", x, order=[0, *range(2, rank_of(x)), 1] if channels_last else None)


def _is_callers_memory(x: ir.Value) -> bool:
    """Backward must not save that where eager saves a copy: the caller may reuse it."""
    while (source := x.producer()) and traits_of(source).view and source.op_type != "Expand":
        x = inputs_of(source)[0]
    return x.is_graph_input() and x.dtype in FLOATS


@translation(aten._to_copy.default)
def _to_copy(g: Builder, out: Type, x: ir.Value, *options: Any) -> ir.Value | None:
    _, _, _, pin_memory, _, memory_format = options
    if pin_memory:
        return None
    converted = convert(g, x, out)
    return _clone(g, out, x, memory_format) if converted is x else converted


@translation(aten.copy.default)
def _copy(g: Builder, out: Type, x: ir.Value, source: ir.Value, _: bool) -> ir.Value | None:
    if rank_of(source) > rank_of(x):
        return None
    return g.op("ortmodule::Assign", x, g.expand(convert(g, source, out), out.shape), like=out)


@translation(aten.fill.Scalar, aten.fill.Tensor, aten.zero.default)
def _fill(g: Builder, out: Type, x: ir.Value, fill: Any = 0) -> ir.Value:
    return g.op("ortmodule::Assign", x, g.full(out, fill), like=out)


@translation(aten.lift_fresh.default, aten.lift_fresh_copy.default)
def _lift(g: Builder, out: Type, x: ir.Value) -> ir.Value:
    return x


def _filled(g: Builder, out: Type, fill: Any) -> ir.Value:
    return g.full(out, fill) if out.shape or isinstance(fill, ir.Value) else g.constant(fill, out.dtype)


@translation(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
@translation(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, aten.empty_strided.default)
def _zeros(g: Builder, out: Type, *_: Any) -> ir.Value:
    return _filled(g, out, 0)


@translation(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def _ones(g: Builder, out: Type, *_: Any) -> ir.Value:
    return _filled(g, out, 1)


@translation(aten.full.default, aten.full_like.default)
def _full(g: Builder, out: Type, _: Any, fill: Any, *options: Any) -> ir.Value:
    return _filled(g, out, fill)


@translation(aten.new_full.default)
def _new_full(g: Builder, out: Type, x: ir.Value, _: Any, fill: Any, *options: Any) -> ir.Value:
    return _filled(g, out, fill)


@translation(aten.scalar_tensor.default)
def _scalar_tensor(g: Builder, out: Type, fill: Any, *options: Any) -> ir.Value:
    return _filled(g, out, fill)


@translation(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(g: Builder, out: Type, *arguments: Any) -> ir.Value | None:
    bounds = list(arguments[:-4])
    if out.dtype == BOOL or any(isinstance(b, float) or getattr(b, "dtype", INT64) != INT64 for b in bounds):
        return None
    start, end, step = ([0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1])[:3]
    return g.Range(g.size(start), g.size(end), g.size(step), like=out._replace(dtype=INT64))


# Kernels

traits(
    "Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split", view=True, importable=True
)
traits("ortmodule::ReshapeEach", "ortmodule::ConcatStack", view=True)
traits("Concat", "Trilu", importable=True)
traits("ortmodule::Assign", marker=1)


@kernel("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@kernel("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape(shape if allowzero else [size or x.shape[axis] for axis, size in enumerate(shape)])


@kernel("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if any(x.shape[axis] != 1 for axis in axes or ()):
        raise ValueError(f"cannot squeeze the axes {axes} of the shape {tuple(x.shape)}")
    return x.squeeze() if axes is None else x.squeeze(axes)


@kernel("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@kernel("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(range(x.dim()))[::-1])


@kernel("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    own = (1,) * (len(shape) - x.dim()) + x.shape
    return x.expand([mine if size == 1 else size for mine, size in zip(own, [1] * (x.dim() - len(shape)) + shape)])


@kernel("Slice")
def take_slice(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    for start, end, axis, step in zip(starts, ends, axes or range(len(starts)), steps or [1] * len(starts)):
        if step < 0:  # unlike Python, ONNX clamps a start before the first element to that element
            start = start if start >= -x.shape[axis] else -x.shape[axis]
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = aten.slice.Tensor(x, axis, start, end, step)
    return x


@kernel("ortmodule::SliceGrad")
def slice_grad(dy: Tensor, shape: list[int], *bounds: list[int]) -> Tensor:
    dx = dy.new_zeros(shape)
    take_slice(dx, *bounds).copy_(dy)
    return dx


@kernel("Split")
def split(x: Tensor, split: list[int] | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> Any:
    if not split:
        each = (x.shape[axis] + outputs - 1) // outputs
        split = [each] * (outputs - 1) + [x.shape[axis] - each * (outputs - 1)]
    parts = tuple(x.split_with_sizes(split, axis))
    return parts if outputs > 1 else parts[0]


@kernel("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@kernel("ortmodule::ReshapeEach")
def reshape_each(stack: Tensor, shape: list[int]) -> Tensor:
    return stack.reshape(len(stack), *shape)


@kernel("ortmodule::ConcatStack")
def concat_stack(stack: Tensor, *, axis: int) -> Tensor:
    """`Concat(*stack)`, which copies nothing if they lie that way already."""
    return stack.movedim(0, axis).flatten(axis, axis + 1)


@kernel("Pad")
def pad(x: Tensor, pads: list[int], fill: float | None = None) -> Tensor:
    pairs = zip(pads[: x.dim()][::-1], pads[x.dim() :][::-1])
    return torch.constant_pad_nd(x, [size for pair in pairs for size in pair], fill or 0)


@kernel("Trilu")
def trilu(x: Tensor, diagonal: int | None = None, *, upper: int = 1) -> Tensor:
    return x.triu(diagonal or 0) if upper else x.tril(diagonal or 0)


@kernel("Range")
def arange(start: float, end: float, step: float, *, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.arange(start, end, step, device=device, dtype=dtype)


@kernel("ortmodule::Copy")
def copy(x: Tensor, *, order: list[int] | None = None) -> Tensor:
    """A tensor with memory of its own. `order` lists its axes from the slowest to the fastest."""
    if order is None:
        return x.clone()
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


@kernel("ortmodule::Assign")
def assign(old: Tensor, new: Tensor) -> Tensor:
    """`new`. The value that it overwrites gets a gradient of zero, which is not the same as none."""
    return new


# Gradients


@gradient("Identity", "Expand", "ortmodule::Copy")
def _pass_through(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    return [dy]


@gradient("ortmodule::Assign")
def _assign_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    return [zeros(g, dy), dy]


@gradient("Reshape", "Squeeze", "Unsqueeze")
def _reshape_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    return [g.reshape(dy, shape_of(inputs_of(node)[0]))]


@gradient("Transpose")
def _transpose_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    perm = list(node.attributes.get_ints("perm") or range(rank_of(dy))[::-1])
    return [g.transpose(dy, [perm.index(axis) for axis in range(len(perm))])]


@gradient("Slice")
def _slice_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> Any:
    x, steps = inputs_of(node)[0], constant_of([*node.inputs, None, None][4])
    if steps is not None and (steps < 0).any():  # such a slice is a copy, which SliceGrad could not write through
        return gradient_by_rerunning(g, node, dy)
    return [g.op("ortmodule::SliceGrad", dy, shape_of(x), *node.inputs[1:], like=x)]


@gradient("Split")
def _split_gradient(g: Builder, node: ir.Node, *dys: ir.Value | None) -> list[ir.Value]:
    parts = [g.full(y, 0) if dy is None else dy for y, dy in zip(node.outputs, dys)]
    return [g.Concat(*parts, axis=node.attributes.get_int("axis", 0), like=inputs_of(node)[0])]


@gradient("Concat")
def _concat_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> Any:
    axis, parts = node.attributes["axis"].as_int(), [type_of(part) for part in inputs_of(node)]
    return _split(g, parts, dy, None, axis)


@gradient("Pad")
def _pad_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    x, pads, *_ = inputs_of(node)
    known = constant_of(pads)
    return [g.Pad(dy, g.Neg(pads, like=pads) if known is None else g.constant(-known), like=x)]


@gradient("Trilu")
def _trilu_gradient(g: Builder, node: ir.Node, dy: ir.Value) -> list[ir.Value]:
    return [g.Trilu(dy, *node.inputs[1:], upper=node.attributes.get_int("upper"), like=dy)]


no_gradient("Range")
