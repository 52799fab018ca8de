"""Composite operators that stay whole on DTensors, so that rules and kernels find them. None opens the operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ortmodule.operators.table import aten
from ortmodule.private import dtensor
from ortmodule.private.dtensor import DTensor, Partial, Shard, local_of, spec_of

_MEAN, _SUM = 1, 2


def _is_sharded_before(axis: int, x: Any) -> bool:
    return type(x) is DTensor and all(p.is_replicate() or (type(p) is Shard and p.dim < axis) for p in x.placements)


def _normalize(tracer: Any, op: Any, x: Any, shape: list[int], *rest: Any) -> Any:
    weights = [each for each in rest if isinstance(each, Tensor)]
    if not (_is_sharded_before(x.dim() - len(shape), x) and all(_is_sharded_before(0, w) for w in weights)):
        return None
    axes = frozenset((x.device_mesh, dim) for dim, placement in enumerate(x.placements) if placement.is_shard())
    local = [tracer.shared(local_of(each), axes) if isinstance(each, Tensor) else each for each in rest]
    return _like(op(local_of(x), shape, *local), x)


def _attend(tracer: Any, op: Any, q: Any, k: Any, v: Any, mask: Any, rate: float, is_causal: bool, *rest: Any) -> Any:
    if mask is not None or rate or not all(_is_sharded_before(q.dim() - 2, x) for x in (q, k, v)):
        return None
    is_even = all(x.shape[p.dim] % x.device_mesh.size(d) == 0 for x in (q, k) for d, p in _sharded(x))
    if not (q.placements == k.placements == v.placements and is_even and q.shape[-1] == v.shape[-1]):
        return None
    scale, shares_heads = rest
    return _like(op(*map(local_of, (q, k, v)), None, 0.0, is_causal, scale=scale, enable_gqa=shares_heads), q)


def _sharded(x: Any) -> list[tuple[int, Any]]:
    return [(dim, placement) for dim, placement in enumerate(x.placements) if placement.is_shard()]


def _like(local: Tensor, x: Any) -> Any:
    """A result with the sizes and placements of `x`."""
    return dtensor.wrap(local, dtensor.spec_for(local, x.device_mesh, x.placements, x.shape))


def _cross_entropy(
    tracer: Any, op: Any, logits: Any, labels: Any, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Any:
    """Under `loss_parallel`, with its three collectives: the largest logit, the sum of exponentials, the label's."""
    is_parallel = dtensor.has_own_handler(aten._log_softmax.default) and type(logits) is DTensor
    if not is_parallel or logits.placements != (Shard(1),) or weight is not None or smoothing:
        return None
    if labels.is_floating_point() or (type(labels) is DTensor and not _is_sharded_before(0, labels)):
        return None
    mesh, labels, dtype = logits.device_mesh, local_of(labels).unsqueeze(1), logits.dtype
    x = local_of(logits).to(torch.promote_types(dtype, torch.float32))

    def total(share: Tensor) -> Tensor:
        spec = dtensor.spec_for(share, mesh, [dtensor.Replicate()], share.shape)
        return tracer.convert(share, dtensor.placed(spec, [Partial()]), spec)

    shifted = x - dtensor.all_reduce(x.detach().amax(1, keepdim=True), "max", (mesh, 0))
    normalizer = total(shifted.exp().sum(1, keepdim=True)).log()
    classes = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.dim() - 2))
    is_label = classes == labels - dtensor.offset_of(spec_of(logits))[1]
    # A rank in eager adds log-probabilities to this sum, so the normalizer is in it. Its gradient is taken outside.
    picked = total(torch.where(is_label, shifted - normalizer.detach(), 0).sum(1, keepdim=True).to(dtype))
    losses = torch.where(labels != ignored, (normalizer - normalizer.detach()) - picked, 0).squeeze(1)
    if reduction in (_MEAN, _SUM):
        losses = losses.sum() / (labels != ignored).sum() if reduction == _MEAN else losses.sum()
    losses = losses.to(dtype)
    return dtensor.wrap(losses, dtensor.spec_for(losses, mesh, [dtensor.Replicate()], losses.shape))


WHOLE: dict[Any, Callable[..., Any]] = {
    aten.layer_norm.default: _normalize,
    aten.scaled_dot_product_attention.default: _attend,
    aten.cross_entropy_loss.default: _cross_entropy,
}
