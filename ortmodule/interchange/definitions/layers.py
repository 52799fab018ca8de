"""Products, normalization, dropout, attention and losses."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.interchange.definitions.reductions import log_softmax
from ortmodule.interchange.definitions.table import Kind, define, define_each, widened

Reduction = Literal["none", "mean", "sum"]

define_each(
    {
        "Einsum": lambda *operands, equation: torch.einsum(equation.replace(" ", ""), *operands),
        "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: torch.group_norm(
            x, x.shape[1], scale, bias, epsilon
        ),
    }
)


@define("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA else a, b.mT if transB else b
    if c is not None and a.dim() == b.dim() == 2:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    y = a @ b if alpha == 1 else a @ b * alpha
    return (y if c is None or beta == 0 else y + c * beta).to(y.dtype if a.is_floating_point() else a.dtype)


@define("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    row = x.shape[axis:]
    if all(part is None or part.shape == row for part in (scale, bias)):
        y = functional.layer_norm(x, row, scale, bias, epsilon)
    else:
        y = functional.layer_norm(x, row, eps=epsilon) * scale + (0 if bias is None else bias)
    if outputs == 1:
        return y
    variance, mean = torch.var_mean(x.float(), list(range(-len(row), 0)), correction=0, keepdim=True)
    return y, mean, (variance + epsilon).rsqrt()


@define("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    wide = widened(x)
    squares = wide.pow(2).mean(list(range(axis % x.dim(), x.dim())), keepdim=True)
    return ((wide * (squares + epsilon).rsqrt()).to(x.dtype) * scale).to(scale.dtype)


@define("GroupNormalization")
def group_norm(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


@define("BatchNormalization", kind=Kind.TENSORS_ONLY, outputs=3)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    training: bool,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    """`training` is set only where the statistics are the module's buffers, which are then updated as torch does."""
    if training:
        return functional.batch_norm(x, mean, variance, scale, bias, True, 1 - momentum, epsilon), mean, variance
    if not training_mode:
        return functional.batch_norm(x, mean.detach(), variance.detach(), scale, bias, eps=epsilon), mean, variance
    own_variance, own_mean = torch.var_mean(x.detach(), [0, *range(2, x.dim())], correction=0)
    y = functional.batch_norm(x, None, None, scale, bias, True, eps=epsilon)
    return y, own_mean.lerp(mean, momentum), own_variance.lerp(variance, momentum)


@define("LRN")
def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = functional.pad(widened(x).square().transpose(1, -1), ((size - 1) // 2, size // 2))
    return (x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).transpose(1, -1)) ** beta).to(x.dtype)


@define("Dropout", kind=Kind.TENSORS_ONLY)
def dropout(
    x: Tensor,
    ratio: float | None = None,
    training_mode: bool | None = None,
    *,
    outputs: int,
    training: bool,
    seed: int | None = None,
) -> Any:
    rate = (0.5 if ratio is None else ratio) if training or training_mode else 0.0
    if outputs == 1:
        return functional.dropout(x, rate) if rate else x
    scales = functional.dropout(torch.ones_like(x), rate)
    return x * scales, scales != 0


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2) if x.dim() == 3 else x


@define("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
) -> Tensor:
    is_flat = q.dim() == 3
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if mask is not None:
        hidden = False if mask.dtype == torch.bool else -torch.inf
        if mask.shape[-1] != 1 and mask.shape[-1] < k.shape[2]:
            mask = functional.pad(mask, (0, k.shape[2] - mask.shape[-1]), value=hidden)
        if is_causal:
            past = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
            mask, is_causal = torch.where(past, mask, hidden), 0
    options: dict[str, Any] = {
        "is_causal": bool(is_causal),
        "scale": scale,
        "enable_gqa": bool(q.shape[1] != k.shape[1]),
    }
    y = functional.scaled_dot_product_attention(q, k, v, mask if mask is None else torch.atleast_2d(mask), **options)
    return y.transpose(1, 2).flatten(2) if is_flat else y


@define("RotaryEmbedding")
def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((table if positions is None else table[positions])[:, None, :, : width // 2] for table in (cos, sin))
    turned, rest = heads[..., :width], heads[..., width:]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    y = torch.cat([pairs.flatten(-2), rest], -1) if width < heads.shape[-1] else pairs.flatten(-2)
    return y.transpose(1, 2).flatten(2) if x.dim() == 3 else y


@define("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor, labels: Tensor, weights: Tensor | None = None, *, reduction: Reduction = "mean", ignore_index: int = -100
) -> Tensor:
    return functional.nll_loss(x, labels.long(), weights, ignore_index=ignore_index, reduction=reduction)


@define("SoftmaxCrossEntropyLoss")
def cross_entropy(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    outputs: int,
    training: bool,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
) -> Any:
    if training and outputs == 1:
        return functional.cross_entropy(x, labels.long(), weights, ignore_index=ignore_index, reduction=reduction)
    y = log_softmax(x, training=training, axis=1)
    return negative_log_likelihood(y, labels, weights, reduction=reduction, ignore_index=ignore_index), y
