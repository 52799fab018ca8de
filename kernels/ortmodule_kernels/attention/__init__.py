"""Fused attention, forward and backward, without the score matrix. `problem.py` gives the formula.

q is [B, H, M, D], k is [B, G, N, D] and v is [B, G, N, E], with any strides and G dividing H. The additive `bias`
and the boolean `keep` broadcast to [B, H, M, N]. The result is a pure function of the arguments, `seed` included.
That is an integer, or an int64 scalar on the device, which a CUDA graph can draw anew for each replay.

With `queries`, q, `out`, `stats` and their gradients are packed as [1, H, T, ...], and with `keys` so are k and v.
The masks, the band and dropout keep the padded coordinates. The caller sees to it that a key outside its span has no
weight for any query inside its span, so kernels leave such keys out.
"""

from torch import Tensor

from . import dispatch
from .dispatch import needs_host_seed
from .problem import Gradients, Options, Problem, Seed, empty_stack
from .spans import Spans

__all__ = ["Options", "Seed", "Spans", "backward", "differentiable", "empty_stack", "forward", "needs_host_seed"]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keep: Tensor | None,
    seed: Seed,
    options: Options,
    *,
    queries: Spans | None = None,
    keys: Spans | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `out` [B, H, M, E] and, for `backward`, `stats` [B, H, M, 2] in float32 (float64 for float64)."""
    return dispatch.forward(Problem.checked(q, k, v, bias, keep, seed, options, queries, keys))


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keep: Tensor | None,
    out: Tensor,
    stats: Tensor,
    seed: Seed,
    options: Options,
    bias_needs_grad: bool = False,
    *,
    queries: Spans | None = None,
    keys: Spans | None = None,
    stack: Tensor | None = None,
) -> Gradients:
    """Returns the gradients of q, k, v and bias, each with its tensor's shape and dtype; the last may be None.

    The first three are written into `stack`, if one from `empty_stack` is given.
    """
    parts = None if stack is None else stack.unbind()
    problem = Problem.checked(q, k, v, bias, keep, seed, options, queries, keys)._replace(gradients=parts)
    problem.check_saved(grad_out, out, stats)
    dq, dk, dv, dbias = dispatch.backward(problem, grad_out, out, stats, bias_needs_grad and bias is not None)
    if parts is not None:  # which costs nothing where the back end has used them
        dq, dk, dv = (part if part is x else part.copy_(x) for part, x in zip(parts, (dq, dk, dv)))
    if dbias is not None and bias is not None:
        dbias = dbias.sum_to_size(bias.shape).to(bias.dtype)
    return dq, dk, dv, dbias


def differentiable(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keep: Tensor | None,
    seed: Seed,
    options: Options,
    *,
    queries: Spans | None = None,
    keys: Spans | None = None,
) -> Tensor:
    """`forward`'s `out`, with the same dropout mask, from operators that autograd can differentiate repeatedly."""
    return dispatch.differentiable(Problem.checked(q, k, v, bias, keep, seed, options, queries, keys))
