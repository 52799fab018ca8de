"""The fused operators that onnxruntime's optimizers leave in a file, spelled out again. The rules fuse them anew."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ortmodule.interchange.definitions import layers, windows
from ortmodule.interchange.definitions.indexing import gather
from ortmodule.interchange.definitions.table import DEFINITIONS, Ints, define, define_each

Activation = Literal["Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish"]


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _activate(x: Tensor, name: str, parameters: list[float]) -> Tensor:
    if name == "Clip":
        return x.clamp(*parameters)
    names = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"]}.get(name, [])
    return DEFINITIONS[name].function(x, **dict(zip(names, parameters)))


define_each(
    {
        "com.microsoft::BiasGelu": lambda x, bias: functional.gelu(x + bias),
        "com.microsoft::FastGelu": lambda x, bias=None: functional.gelu(_plus(x, bias), approximate="tanh"),
        "com.microsoft::QuickGelu": lambda x, *, alpha=1.702: x * (x * alpha).sigmoid(),
        "com.microsoft::GemmFastGelu": lambda x, w, bias=None: functional.gelu(_plus(x @ w, bias), approximate="tanh"),
    }
)


@define("com.microsoft::FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if transBatchA else a, b.movedim(0, -2) if transBatchB else b
    return layers.gemm(a, b, alpha=alpha, transA=transA and a.dim() > 1, transB=transB and b.dim() > 1)


@define("com.microsoft::FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Activation,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = layers.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activate(y, activation, [value for value in (activation_alpha, activation_beta) if value is not None])


@define("com.microsoft::FusedConv")
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Literal[Activation, "Identity"] = "Identity",
    activation_params: list[float] | None = None,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: windows.AutoPad = "NOTSET",
    group: int = 1,
) -> Tensor:
    y = windows.convolve(
        x, weight, bias, strides=strides, pads=pads, dilations=dilations, auto_pad=auto_pad, group=group
    )
    return _activate(_plus(y, residual), activation, activation_params or [])


@define("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    outputs: int,
    epsilon: float = 1e-12,
) -> Any:
    total = _plus(x, bias) + skip
    results = layers.layer_norm(total, scale, shift, outputs=outputs, epsilon=epsilon)
    return results if outputs == 1 else (*results, total)


@define("com.microsoft::SkipSimplifiedLayerNormalization", outputs=4)
def skip_rms_norm(x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12) -> Any:
    total = _plus(x, bias) + skip
    inverse = (total.float().pow(2).mean(-1, keepdim=True) + epsilon).rsqrt()
    return layers.rms_norm(total, scale, epsilon=epsilon), torch.zeros_like(inverse), inverse, total


@define("com.microsoft::EmbedLayerNormalization", outputs=3)
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    total = gather(words, ids) + (
        positions[: ids.shape[1]] if position_ids is None else gather(positions, position_ids)
    )
    if segments is not None and segment_ids is not None:
        total = total + gather(segments, segment_ids)
    lengths = torch.zeros_like(ids[:, 0]) if mask is None else (mask == 1).sum(1)
    return functional.layer_norm(total, scale.shape, scale, shift, epsilon), lengths.int(), total


@define("com.microsoft::RotaryEmbedding")
def rotate(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: Literal[1] = 1,
) -> Tensor:
    if positions.numel() == 1:  # the first position
        positions = positions.reshape(1, 1) + torch.arange(x.shape[-2], device=x.device)
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    options = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": rotary_embedding_dim}
    return layers.rotate(x, cos, sin, positions, **options)


@define("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> Tensor:
    if bias is not None:
        if k.dim() != 3:
            raise NotImplementedError("MultiHeadAttention with a bias needs keys and values of three axes")
        parts = bias.split([x.shape[-1] for x in (q, k, v)])
        q, k, v = q + parts[0], k + parts[1], v + parts[2]
    if mask is not None:
        if mask.dim() == 1:  # each row's end, and then perhaps each row's start
            places, bounds = torch.arange(k.shape[-2], device=q.device), mask.reshape(-1, q.shape[0], 1)
            mask = (places < bounds[0]) & (places >= bounds[1]) if len(bounds) == 2 else places < bounds.squeeze(0)
        hidden = (mask[:, None, None] if mask.dim() == 2 else mask[:, None]) <= 0
        score_bias = _plus(hidden.to(q.dtype) * mask_filter_value, score_bias)
    heads = {"q_num_heads": num_heads, "kv_num_heads": num_heads}
    return layers.attention(q, k, v, score_bias, is_causal=unidirectional, scale=scale or None, **heads)


@define("com.microsoft::Attention")
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints | None = None,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: Literal[0] = 0,
) -> Tensor:
    if past is not None:
        raise NotImplementedError("com.microsoft::Attention does not support a cache of past keys")
    q, k, v = _plus(x @ weights, bias).split(qkv_hidden_sizes or weights.shape[1] // 3, -1)
    options: dict[str, Any] = {"unidirectional": unidirectional, "scale": scale, "mask_filter_value": mask_filter_value}
    return multi_head_attention(q, k, v, None, mask, score_bias, num_heads=num_heads, **options)
