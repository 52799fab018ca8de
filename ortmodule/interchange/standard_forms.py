"""Translations that only `export` uses. In training these operators are ATen nodes, which keep ATen's speed.

They take what a translation in the operator table takes, and come before it.
"""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ortmodule.graph.builder import Builder, broadcast
from ortmodule.graph.values import BOOL, FLOAT, FLOATS, INT64, Type, rank_of, shape_of, type_of
from ortmodule.operators.table import TRANSLATIONS, Function, aten
from ortmodule.operators.views import END

_FORMS: dict[Any, Callable[..., Any]] = {}


def translations_for_export() -> dict[Any, Callable[..., Any]]:
    return TRANSLATIONS | {op: functools.partial(_first_of, form, TRANSLATIONS.get(op)) for op, form in _FORMS.items()}


def _first_of(form: Callable[..., Any], usual: Callable[..., Any] | None, *arguments: Any) -> Any:
    found = form(*arguments)
    return usual(*arguments) if found is None and usual else found


def _form(*overloads: Any, **bound: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _FORMS.update(dict.fromkeys(overloads, functools.partial(function, **bound)))
        return function

    return register


def _positions(g: Builder, size: Any) -> ir.Value:
    return g.Range(g.size(0), g.size(size), g.size(1), shape=(size,))


# Elementwise


@_form(aten.abs.default, operator="Abs")
@_form(aten.neg.default, operator="Neg")
@_form(aten.sign.default, aten.sgn.default, operator="Sign")
@_form(aten.softplus.default, operator="Softplus")
def _unary(g: Builder, out: Type, x: ir.Value, *_: Any, operator: str) -> ir.Value:
    return g.op(operator, x, like=out)


@_form(aten.add.Tensor, aten.maximum.default, boolean="Or")
@_form(aten.mul.Tensor, aten.minimum.default, boolean="And")
@_form(aten.bitwise_and.Tensor, aten.bitwise_and.Scalar, boolean="And", integer="BitwiseAnd")
@_form(aten.bitwise_or.Tensor, aten.bitwise_or.Scalar, boolean="Or", integer="BitwiseOr")
@_form(aten.bitwise_xor.Tensor, aten.bitwise_xor.Scalar, boolean="Xor", integer="BitwiseXor")
@_form(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, integer="Pow")
def _exact(g: Builder, out: Type, a: Any, b: Any, *_: Any, boolean: str = "", integer: str = "") -> ir.Value | None:
    operator = "" if out.dtype in FLOATS else boolean if out.dtype == BOOL else integer
    return g.op(operator, g.cast(a, out.dtype), g.cast(b, out.dtype), like=out) if operator else None


@_form(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(g: Builder, out: Type, a: Any, b: Any) -> ir.Value:
    return g.Mod(g.cast(a, out.dtype), g.cast(b, out.dtype), fmod=1)


@_form(aten.remainder.Tensor, aten.remainder.Scalar)
def _remainder(g: Builder, out: Type, a: Any, b: Any) -> ir.Value:
    a, b = g.cast(a, out.dtype), g.cast(b, out.dtype)
    if out.dtype not in FLOATS:
        return g.Mod(a, b)
    rest = g.Mod(a, b, fmod=1)
    return g.Where(g.Less(g.Mul(rest, g.Sign(b, like=b)), 0), g.Add(rest, b), rest)


@_form(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide.default, aten.floor_divide.Scalar)
def _divide(g: Builder, out: Type, a: Any, b: Any, rounding: str | None = "floor") -> ir.Value:
    a, b = g.cast(a, out.dtype), g.cast(b, out.dtype)
    if rounding is None or (rounding == "trunc" and out.dtype not in FLOATS):
        return g.Div(a, b)
    quotient = g.Div(g.Sub(a, (_fmod if rounding == "trunc" else _remainder)(g, out, a, b)), b)
    return g.Round(quotient, like=out) if out.dtype in FLOATS else quotient


@_form(aten.where.self)
def _where(g: Builder, out: Type, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value | None:
    """Runtimes have no Where for booleans."""
    return g.Or(g.And(condition, a), g.And(g.Not(condition), b)) if out.dtype == BOOL else None


@_form(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(g: Builder, out: Type, *arguments: Any) -> ir.Value | None:
    bounds = list(arguments[:-4])
    if out.dtype not in FLOATS:
        return None
    start, _, step = ([0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1])[:3]
    steps = g.cast(_positions(g, out.shape[0]), ir.DataType.DOUBLE)
    return g.Add(g.Mul(steps, g.cast(step, ir.DataType.DOUBLE)), g.cast(start, ir.DataType.DOUBLE))


# Reductions and sorting


@_form(aten.prod.default, aten.prod.dim_int)
def _product(g: Builder, out: Type, x: ir.Value, axis: Any = None, keepdims: bool = False, _: Any = None) -> ir.Value:
    axes = [axis % rank_of(x)] if isinstance(axis, int) and rank_of(x) else range(rank_of(x))
    return g.reduce("ReduceProd", g.cast(x, out.dtype), axes, keepdims)


@_form(aten.argmin.default, operator="ArgMin")
@_form(aten.argmax.default, operator="ArgMax")
def _place_of_extreme(g: Builder, out: Type, x: ir.Value, axis: int | None, keepdims: bool, operator: str) -> ir.Value:
    if axis is None or not rank_of(x):
        return g.reshape(g.op(operator, g.Reshape(x, [-1], shape=[None]), keepdims=0, dtype=INT64, shape=()), out.shape)
    return g.op(operator, x, axis=axis, keepdims=int(keepdims), like=out)


@_form(aten.topk.default)
def _top(g: Builder, out: list[Type], x: ir.Value, k: Any, axis: int, largest: bool, _: bool) -> Any:
    return g.node("TopK", [x, [k]], out, axis=axis, largest=int(largest)).outputs if rank_of(x) else None


# Indexing


@_form(aten.flip.default)
def _flip(g: Builder, out: Type, x: ir.Value, axes: list[int]) -> ir.Value:
    count = len(axes)
    return g.Slice(x, [-1] * count, [-END] * count, axes, [-1] * count, like=out) if count and rank_of(x) else x


@_form(aten.repeat.default)
def _repeat(g: Builder, out: Type, x: ir.Value, repeats: list[Any]) -> ir.Value:
    return g.Tile(g.reshape(x, (1,) * (len(repeats) - rank_of(x)) + shape_of(x)), repeats, like=out)


@_form(aten.select.int)
def _select(g: Builder, out: Type, x: ir.Value, axis: int, index: Any) -> ir.Value:
    return g.Gather(x, g.size(index), axis=axis, like=out)


@_form(aten.slice.Tensor)
def _slice(g: Builder, out: Type, x: ir.Value, axis: int, start: Any, end: Any, step: Any) -> ir.Value | None:
    if out.shape != shape_of(x) or isinstance(out.shape[axis], int) or end in (None, END):
        return None
    return g.Slice(x, [start or 0], [end], [axis], [step], like=out)  # it is everything only at the example's size


@_form(aten.unfold.default)
def _unfold(g: Builder, out: Type, x: ir.Value, axis: int, size: Any, step: Any) -> ir.Value:
    axis %= rank_of(x)
    starts = g.reshape(g.Mul(_positions(g, out.shape[axis]), g.size(step)), (out.shape[axis], 1))
    shape = (*out.shape[: axis + 1], out.shape[-1], *out.shape[axis + 1 : -1])
    windows = g.Gather(x, g.Add(starts, _positions(g, out.shape[-1])), axis=axis, shape=shape)
    return g.transpose(windows, [*range(axis + 1), *range(axis + 2, len(shape)), axis + 1])


@_form(aten.slice_scatter.default)
def _slice_scatter(g: Builder, out: Type, x: ir.Value, new: ir.Value, axis: int, *bounds: Any) -> ir.Value:
    (start, end, step), axis = bounds, axis % rank_of(x)
    size, limits = shape_of(new)[axis], ([0 if start is None else start], [END if end is None else end], [0], [step])
    places = g.Slice(_positions(g, out.shape[axis]), *limits, shape=(size,))
    places = g.expand(g.reshape(places, (size,) + (1,) * (rank_of(x) - axis - 1)), shape_of(new))
    return g.ScatterElements(x, places, g.cast(new, out.dtype), axis=axis, like=out)


@_form(aten.select_scatter.default)
def _select_scatter(g: Builder, out: Type, x: ir.Value, new: ir.Value, axis: int, index: Any) -> ir.Value:
    axis %= rank_of(x)
    row = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    return g.ScatterElements(x, g.expand(g.size(index), row), g.reshape(new, row), axis=axis, like=out)


@_form(aten.scatter.src, aten.scatter.value, reduction="none")
@_form(aten.scatter_add.default, reduction="add")
def _scatter(g: Builder, out: Type, x: ir.Value, axis: int, index: ir.Value, new: Any, reduction: str) -> ir.Value:
    wanted = out._replace(shape=shape_of(index))
    if not isinstance(new, ir.Value) or not rank_of(new):
        new = g.full(wanted, new)
    elif shape_of(new) != wanted.shape:
        new = g.Slice(new, [0] * rank_of(new), wanted.shape, like=wanted)
    return g.ScatterElements(x, index, new, axis=axis, reduction=reduction, like=out)


class _Indexed:
    """`x[indices]` in GatherND's terms: the indexed axes come first, and their indices are stacked."""

    def __init__(self, g: Builder, x: ir.Value, indices: list[ir.Value | None]) -> None:
        given = {axis: g.cast(index, INT64) for axis, index in enumerate(indices) if index is not None}
        shape, others = broadcast(*map(shape_of, given.values())), [a for a in range(rank_of(x)) if a not in given]
        columns = [g.reshape(g.expand(index, shape), (*shape, 1)) for index in given.values()]
        self.places = g.Concat(*columns, axis=-1, shape=(*shape, len(given)))
        self.perm = [*given, *others]
        self.shape = (*shape, *(shape_of(x)[axis] for axis in others))
        # Torch leaves the indices' axes where they were, unless other axes lie between them.
        ahead, rank = min(given) if max(given) - min(given) < len(given) else 0, len(shape)
        self.to_torch = [*range(rank, rank + ahead), *range(rank), *range(rank + ahead, len(self.shape))]


def _inverse(perm: list[int]) -> list[int]:
    return [perm.index(axis) for axis in range(len(perm))]


@_form(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(g: Builder, out: Type, x: ir.Value, indices: list[ir.Value | None]) -> ir.Value:
    if all(index is None for index in indices[:-1]):
        return g.Gather(x, g.cast(indices[-1], INT64), axis=len(indices) - 1, like=out)
    found = _Indexed(g, x, indices)
    return g.transpose(g.GatherND(g.transpose(x, found.perm), found.places, shape=found.shape), found.to_torch)


@_form(aten.index_put.default)
def _index_put(g: Builder, out: Type, x: ir.Value, indices: list[Any], new: ir.Value, adds: bool) -> ir.Value | None:
    if any(index is not None and index.dtype == BOOL for index in indices):
        return None
    found = _Indexed(g, x, indices)
    shape = [found.shape[axis] for axis in found.to_torch]
    new = g.expand(g.reshape(new, shape_of(new)[max(rank_of(new) - len(shape), 0) :]), shape)
    x, new = g.transpose(x, found.perm), g.transpose(g.cast(new, out.dtype), _inverse(found.to_torch))
    return g.transpose(
        g.ScatterND(x, found.places, new, reduction="add" if adds else None, like=x), _inverse(found.perm)
    )


# Images


@_form(aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default, mode="reflect")
@_form(aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default, mode="edge")
def _pad(g: Builder, out: Type, x: ir.Value, pads: list[Any], mode: str) -> ir.Value:
    pads = pads + [0] * (2 * rank_of(x) - len(pads))
    return g.Pad(x, pads[-2::-2] + pads[::-2], mode=mode, like=out)


def _window(x: ir.Value, size: list[Any], strides: list[int], padding: list[int], **more: list[int]) -> dict[str, Any]:
    lists = {"kernel_shape": size, "strides": strides or size, "pads": padding, **more}
    lists = {name: sizes * (rank_of(x) - 2) if len(sizes) == 1 else sizes for name, sizes in lists.items()}
    return lists | {"pads": lists["pads"] * 2}


@_form(aten.convolution.default)
def _convolution(g: Builder, out: Type, x: ir.Value, weight: ir.Value, bias: Any, *options: Any) -> ir.Value | None:
    strides, padding, dilations, transposed, extra, groups = options
    if not transposed:
        return None
    window = _window(x, list(shape_of(weight)[2:]), strides, padding, dilations=dilations, output_padding=extra)
    return g.ConvTranspose(x, weight, bias, group=groups, **window, like=out)


@_form(aten.max_pool3d.default)
def _max_pool(g: Builder, out: Type, x: ir.Value, *options: Any) -> ir.Value | None:
    size, strides, padding, dilations, ceil_mode = options
    window = _window(x, size, strides, padding, dilations=dilations)
    return g.MaxPool(x, ceil_mode=int(ceil_mode), **window, like=out) if rank_of(x) == 5 else None


@_form(aten.avg_pool2d.default, rank=4)
@_form(aten.avg_pool3d.default, rank=5)
def _average_pool(g: Builder, out: Type, x: ir.Value, *options: Any, rank: int) -> ir.Value | None:
    size, strides, padding, ceil_mode, counts_padding, divisor = options
    flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(counts_padding)}
    fits = rank_of(x) == rank and divisor is None
    return g.AveragePool(x, **_window(x, size, strides, padding), **flags, like=out) if fits else None


@_form(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec, mode="nearest")
@_form(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec, mode="linear")
@_form(aten.upsample_bicubic2d.vec, mode="cubic")
def _resize(g: Builder, out: Type, x: ir.Value, _: Any, *options: Any, mode: str) -> ir.Value:
    *corners, scales = options
    grid = "asymmetric" if mode == "nearest" else "align_corners" if corners[0] else "half_pixel"
    by_size = scales is None or grid == "align_corners"
    target = (None, out.shape) if by_size else (g.constant([1, 1, *scales], FLOAT),)
    return g.Resize(x, None, *target, mode=mode, coordinate_transformation_mode=grid, nearest_mode="floor", like=out)


@_form(aten.grid_sampler.default)
def _sample(g: Builder, out: Type, x: ir.Value, grid: ir.Value, mode: int, padding: int, corners: bool) -> ir.Value:
    names = {"mode": ["linear", "nearest", "cubic"][mode], "padding_mode": ["zeros", "border", "reflection"][padding]}
    return g.GridSample(x, grid, align_corners=int(corners), **names, like=type_of(x)._replace(shape=out.shape))
