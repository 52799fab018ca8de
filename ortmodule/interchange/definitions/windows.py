"""Convolution and pooling."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.interchange.definitions.table import Ints, define, define_each

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Window:
    """A sliding window over the spatial axes of `x`, with every default filled in."""

    def __init__(
        self, x: Tensor, size: Any, strides: Ints | None, pads: Ints | None, dilations: Ints | None, auto_pad: str
    ) -> None:
        rank = x.dim() - 2
        self.size, self.strides, self.dilations = list(size), strides or [1] * rank, dilations or [1] * rank
        self.spans = [(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations)]
        self.before, self.after = (pads[:rank], pads[rank:]) if pads else ([0] * rank, [0] * rank)
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], self.strides, self.spans)
            self.share([max(span - 1 - int((n - 1) % step), 0) for n, step, span in axes], auto_pad == "SAME_UPPER")

    def share(self, totals: Ints, more_after: bool) -> None:
        self.before = [(total + (not more_after)) // 2 for total in totals]
        self.after = [total - before for total, before in zip(totals, self.before)]

    def suits_torch_pooling(self) -> bool:
        small = all(2 * pad <= size for pad, size in zip(self.before, self.size))
        return self.before == self.after and small and len(self.size) <= 3

    def slide(self, x: Tensor, fill: Any, ceil_mode: int, beyond: Any = None) -> Tensor:
        """Each window's elements on a last axis. The padding holds `fill`, and what `ceil_mode` adds `beyond`."""
        lengths, x = x.shape[2:], _pad(x, self.before, self.after, fill)
        if ceil_mode:
            extra = [(span - n) % step for n, span, step in zip(x.shape[2:], self.spans, self.strides)]
            x = _pad(x, [0] * len(extra), extra, fill if beyond is None else beyond)
        for axis, (span, step, dilation) in enumerate(zip(self.spans, self.strides, self.dilations), 2):
            x = x.unfold(axis, span, step)[..., ::dilation]
            if ceil_mode and (x.shape[axis] - 1) * step >= lengths[axis - 2] + self.before[axis - 2]:
                x = x.narrow(axis, 0, x.shape[axis] - 1)  # no window starts in the padding at the end
        return x.flatten(-len(self.size))


def _pad(x: Tensor, before: Ints, after: Ints, fill: Any = 0) -> Tensor:
    widths = [width for pair in zip(before[::-1], after[::-1]) for width in pair]
    return functional.pad(x, widths, value=fill) if any(widths) else x


@define("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
) -> Tensor:
    window = Window(x, weight.shape[2:], strides, pads, dilations, auto_pad)
    even = window.before == window.after
    x, padding = (x, window.before) if even else (_pad(x, window.before, window.after), 0)
    return getattr(functional, f"conv{x.dim() - 2}d")(x, weight, bias, window.strides, padding, window.dilations, group)


@define("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Tensor:
    window, rank = Window(x, weight.shape[2:], strides, pads, dilations, "NOTSET"), x.dim() - 2
    y = getattr(functional, f"conv_transpose{rank}d")(x, weight, None, window.strides, 0, 0, group, window.dilations)
    extra = output_padding or [0] * rank
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] if output_shape else [n * step for n, step in zip(x.shape[2:], window.strides)]
        totals = [n + more - size for n, more, size in zip(y.shape[2:], extra, wanted)]
        window.share([max(total, 0) for total in totals], auto_pad == "SAME_UPPER")
        extra = [more - min(total, 0) for more, total in zip(extra, totals)]
    y = _pad(y, [-pad for pad in window.before], [more - pad for more, pad in zip(extra, window.after)])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@define("MaxPool")
def max_pool(
    x: Tensor,
    *,
    outputs: int,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    storage_order: Literal[0] = 0,
) -> Any:
    window = Window(x, kernel_shape, strides, pads, dilations, auto_pad)
    if outputs == 1 and x.is_floating_point() and window.suits_torch_pooling():
        pool = getattr(functional, f"max_pool{x.dim() - 2}d")
        return pool(x, window.size, window.strides, window.before, window.dilations, ceil_mode=bool(ceil_mode))
    y, places = window.slide(x, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min, ceil_mode).max(-1)
    numbers = window.slide(torch.arange(x.numel(), device=x.device).reshape(x.shape), 0, ceil_mode)
    return y, numbers.gather(-1, places[..., None])[..., 0]


def _disputed(ceil_mode: int = 0, count_include_pad: int = 0, dilations: Ints | None = None, **_: Any) -> str | None:
    is_disputed = ceil_mode and count_include_pad and max(dilations or [1]) > 1
    return "runtimes disagree on dilations with ceil_mode and count_include_pad" if is_disputed else None


@define("AveragePool", unless=_disputed)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    window = Window(x, kernel_shape, strides, pads, dilations, auto_pad)
    if window.spans == window.size and window.suits_torch_pooling() and x.dim() < 5:
        pool = getattr(functional, f"avg_pool{x.dim() - 2}d")
        return pool(x, window.size, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))
    counts = window.slide(torch.ones_like(x[:1, :1]), count_include_pad, ceil_mode, beyond=0).sum(-1)
    return window.slide(x, 0, ceil_mode).sum(-1) / counts


@define("LpPool")
def norm_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> Tensor:
    windows = Window(x, kernel_shape, strides, pads, dilations, auto_pad).slide(x, 0, ceil_mode)
    return torch.linalg.vector_norm(windows, p, -1)


define_each(
    {
        "GlobalAveragePool": lambda x: x.mean(list(range(2, x.dim())), keepdim=True),
        "GlobalMaxPool": lambda x: x.amax(list(range(2, x.dim())), keepdim=True),
        "GlobalLpPool": lambda x, *, p=2: torch.linalg.vector_norm(x, p, list(range(2, x.dim())), keepdim=True),
    }
)


@define("Col2Im")
def fold(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
) -> Tensor:
    count = math.prod(image_shape)
    numbers = torch.arange(count, device=x.device).reshape(1, 1, *image_shape)
    places = Window(numbers, block_shape, strides, pads, dilations, "NOTSET").slide(numbers, count, 0)
    columns = x.reshape(x.shape[0], -1, places.numel())
    image = x.new_zeros(*columns.shape[:2], count + 1).index_add(2, places.flatten(0, -2).T.flatten(), columns)
    return image[..., :count].unflatten(2, image_shape)
