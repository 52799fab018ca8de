"""What every attention back end computes, and the conventions that they share.

    scores  = scale * q @ k^T
    scores  = softcap * tanh(scores / softcap)
    scores  = where(keep & causal & window, scores + bias, fill)
    weights = exp((scores - stats[..., 0]) - stats[..., 1])
    out     = dropout(weights) @ v

The dropout mask is that of `rng.py` over the [B, H, M, N] weights.
`stats` holds a shift and a log-sum for each row. One log-sum-exp would not do: next to a shift of `finfo.min` it
rounds log(N) away, and the weights of a fully masked row come out as 1, not 1/N.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import buffers
from .spans import Spans, unpack

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]
Seed = int | Tensor


@dataclass(frozen=True)
class Options:
    scale: float | None = None  # None: 1 / sqrt(head size)
    dropout: float = 0.0
    causal: bool = False  # query i sees the keys j <= i
    window: int | None = None  # query i sees the keys with |i - j| < window
    softcap: float | None = None
    fill: float = -math.inf  # the score of a key that is not seen; it gets no gradient
    nan_rows: bool = False  # as a spelled-out softmax: a row of only -inf gives NaN, not zeros
    use_efficient: bool | None = None  # True forces a back end, False rules it out, None lets it compete
    use_flash: bool | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"attention: dropout must lie between 0 and 1, got {self.dropout}")
        if self.window is not None and self.window < 1:
            raise ValueError(f"attention: window must be at least 1, got {self.window}")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"attention: softcap must be positive and finite, got {self.softcap}")
        if not self.fill < math.inf:
            raise ValueError(f"attention: fill must be finite or -inf, got {self.fill}")


class Problem(NamedTuple):
    """One checked call. `bias` and `keep` have four dimensions, of size 1 where they are broadcast."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    keep: Tensor | None
    seed: Seed
    options: Options
    has_wide_bias: bool = False  # the caller's has digits that the dtype of q has not
    queries: Spans | None = None
    keys: Spans | None = None
    gradients: tuple[Tensor, ...] | None = None  # where those of q, k and v are wanted

    @classmethod
    def checked(
        cls,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        keep: Tensor | None,
        seed: Seed,
        options: Options,
        queries: Spans | None = None,
        keys: Spans | None = None,
    ) -> "Problem":
        _check_spans(q, queries)
        _check_spans(k, keys)
        shapes = _padded_shape(q, queries), _padded_shape(k, keys), _padded_shape(v, keys)
        if not (q.dim() == k.dim() == v.dim() == 4 and k.shape[:3] == v.shape[:3] and _heads_agree(*shapes)):
            given = ", ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"attention takes [B, H, M, D], [B, G, N, D], [B, G, N, E] with G dividing H; got {given}")
        if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
            raise TypeError(f"attention: q, k and v need one floating dtype; got {q.dtype}, {k.dtype}, {v.dtype}")
        if keep is not None and keep.dtype != torch.bool:
            raise TypeError(f"attention: keep must be boolean, got {keep.dtype}")
        if any(x is not None and x.device != q.device for x in (k, v, bias, keep)):
            raise ValueError("attention: all tensors must be on one device")
        if isinstance(seed, Tensor):
            if (seed.shape, seed.dtype, seed.device) != ((), torch.int64, q.device):
                raise ValueError("attention: a seed must be an integer, or an int64 scalar on the device of q")
            seed = int(seed) if seed.is_cpu else seed
        scores = (*shapes[0][:3], shapes[1][2])
        has_wide_bias = bias is not None and torch.promote_types(bias.dtype, q.dtype) != q.dtype
        bias, keep = _as_mask("bias", bias, scores), _as_mask("keep", keep, scores)
        may_deepen = options.nan_rows and q.dtype.itemsize == 2 and options.fill < -1e30
        if bias is not None and bias.dtype == q.dtype and may_deepen:
            bias = _deepened(bias)
        return cls(q, k, v, bias, keep if keep is None else compact(keep), seed, options, has_wide_bias, queries, keys)

    def unpacked(self) -> "Problem":
        q, k, v = unpack(self.q, self.queries), unpack(self.k, self.keys), unpack(self.v, self.keys)
        return self._replace(q=q, k=k, v=v, queries=None, keys=None, gradients=None)

    def padded_outline(self) -> "Problem":
        """The sizes of `unpacked`, without its values or its cost."""
        if not self.is_packed:
            return self
        sides = (self.q, self.queries), (self.k, self.keys), (self.v, self.keys)
        q, k, v = (x.new_empty(x.shape[3]).expand(_padded_shape(x, spans)) for x, spans in sides)
        return self._replace(q=q, k=k, v=v, queries=None, keys=None, gradients=None)

    def empty_gradient(self, operand: int) -> Tensor:
        x = self[:3][operand]
        return empty_heads(x.shape, x.dtype, x.device) if self.gradients is None else self.gradients[operand]

    def check_saved(self, grad_out: Tensor, out: Tensor, stats: Tensor) -> None:
        q = self.q
        like_out = (*q.shape[:3], self.v.shape[3]), q.dtype, q.device
        like_stats = (*q.shape[:3], 2), torch.promote_types(q.dtype, torch.float32), q.device
        for name, x, wanted in ("grad_out", grad_out, like_out), ("out", out, like_out), ("stats", stats, like_stats):
            if (x.shape, x.dtype, x.device) != wanted:
                raise ValueError(f"attention: {name} must be {wanted}, got {(tuple(x.shape), x.dtype, x.device)}")
        for gradient, x in zip(self.gradients or (), self[:3]):
            is_alike = (gradient.shape, gradient.dtype, gradient.device) == (x.shape, x.dtype, x.device)
            if not is_alike or gradient.stride(-1) != 1:
                raise ValueError("attention: a stack must come from `empty_stack`, and q, k and v have one shape")

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        batch, heads, queries, _ = _padded_shape(self.q, self.queries)
        return batch, heads, queries, _padded_shape(self.k, self.keys)[2]

    @property
    def is_packed(self) -> bool:
        return self.queries is not None or self.keys is not None

    @property
    def tables(self) -> list[Tensor | None]:
        return [None if spans is None else spans.table.contiguous() for spans in (self.queries, self.keys)]

    @property
    def may_hide_tiles(self) -> bool:
        """Whether it has a window, or a mask that could set documents apart."""
        masks = (compact(mask) for mask in (self.bias, self.keep) if mask is not None)
        return self.options.window is not None or any(mask.shape[1] == 1 < mask.shape[2] for mask in masks)

    @property
    def scale(self) -> float:
        return max(self.q.shape[3], 1) ** -0.5 if self.options.scale is None else self.options.scale

    @property
    def reach(self) -> tuple[int, int]:
        """Query i sees the keys from i - reach[0] to i + reach[1]."""
        behind, ahead = self.scores_shape[2:]
        if self.options.window is not None:
            behind, ahead = min(behind, self.options.window - 1), min(ahead, self.options.window - 1)
        return behind, 0 if self.options.causal else ahead

    @property
    def hides_keys(self) -> bool:
        return self.keep is not None or self.options.causal or self.options.window is not None

    @property
    def needs_mask(self) -> bool:
        """Whether a kernel that knows only causality must be given a tensor."""
        return self.bias is not None or self.keep is not None or self.options.window is not None

    @property
    def gain(self) -> float:
        """What dropout multiplies the surviving weights by."""
        return 1 / (1 - self.options.dropout) if self.options.dropout < 1 else 0.0

    @property
    def empty_row_log_sum(self) -> float:
        """The log-sum that makes the weights of a row of only -inf what the options ask for; its shift is 0."""
        return math.nan if self.options.nan_rows else math.inf


def _check_spans(x: Tensor, spans: Spans | None) -> None:
    if spans is None:
        return
    table = spans.table
    if (table.shape[1:], table.dtype, table.device) != ((3,), torch.int64, x.device):
        raise ValueError("attention: a table of spans must be int64 [B, 3], on the device of q")
    if x.dim() != 4 or x.shape[0] != 1:
        raise ValueError(f"attention: a packed tensor must be [1, H, T, D], got {list(x.shape)}")
    if table.is_cpu and not spans.covers(x.shape[2]):  # a GPU is not waited for
        raise ValueError(f"attention: spans must lie end to end over {x.shape[2]} rows, each within {spans.length}")


def _padded_shape(x: Tensor, spans: Spans | None) -> tuple[int, ...]:
    return x.shape if spans is None else (spans.table.shape[0], *x.shape[1:2], spans.length, *x.shape[3:])


def _heads_agree(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> bool:
    return q[0] == k[0] and q[3] == k[3] and k[:3] == v[:3] and (q[1] % k[1] if k[1] else q[1]) == 0


def _as_mask(name: str, mask: Tensor | None, scores: tuple[int, ...]) -> Tensor | None:
    if mask is None:
        return None
    if mask.dim() > 4 or any(size not in (1, full) for size, full in zip(reversed(mask.shape), reversed(scores))):
        raise ValueError(f"attention: {name} of shape {list(mask.shape)} does not broadcast to {list(scores)}")
    return mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]


def _deepened(bias: Tensor) -> Tensor:
    """A half-precision bias in float32, where the entries that round a score away still do.

    Spelled-out attention adds its bias in half precision, so a row of float16's `finfo.min` comes out uniform. Only a
    `fill` that stays below the deepened entries allows this.
    """
    wide = (bias if bias.requires_grad else compact(bias)).float()
    drowning = wide <= -32 / torch.finfo(bias.dtype).eps
    return (wide + wide.detach().clamp(min=-1e20).where(drowning, 0) * 2**20).expand_as(bias)


def compact(x: Tensor) -> Tensor:
    """Undoes `expand`."""
    if 0 not in x.stride():
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def empty_heads(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A [B, H, S, D] tensor that lies in memory as [B, S, H, D], so that merging its heads copies nothing."""
    batch, heads, length, size = shape
    return buffers.empty((batch, length, heads, size), dtype, device).transpose(1, 2)


def empty_stack(q: Tensor, k: Tensor) -> Tensor:
    """A [3, B, H, S, D] tensor, laid out like the one that q and k are parts of: their views undo for free."""
    strides: list[float] = [int(k.storage_offset() - q.storage_offset()) or math.inf, *q.stride()[:3]]
    order = [*sorted(range(4), key=lambda axis: -abs(strides[axis])), 4]
    shape = [(3, *q.shape)[axis] for axis in order]
    return buffers.empty(shape, q.dtype, q.device).permute([order.index(axis) for axis in range(5)])


def empty_stats(q: Tensor) -> Tensor:
    return buffers.empty((*q.shape[:3], 2), torch.promote_types(q.dtype, torch.float32), q.device)
