"""A GRU for the CPU. Torch's own has a dozen autograd nodes for each time step; here a whole direction is one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def gru(
    x: Tensor,
    start: Tensor,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor]:
    """As `torch.gru`, with the same dropout masks. It can be differentiated once."""
    if not x.numel() or any(not t.is_cpu or t.dtype != torch.float32 for t in (x, start, *parameters)):
        return torch.gru(x, start, [*parameters], has_biases, layers, dropout, training, bidirectional, batch_first)
    x, each, ends = x.transpose(0, int(batch_first)), 4 if has_biases else 2, list[Tensor]()
    for layer in range(layers):
        if layer and dropout:
            x = torch.dropout(x, dropout, training)
        directions = []
        for backwards in range(1 + bidirectional):
            w_input, w_state, *biases = parameters[each * len(ends) : each * (len(ends) + 1)]
            b_input, b_state = biases or (None, w_state.new_zeros(len(w_state)))
            gates = functional.linear(x, w_input, b_input)
            states = _Direction.apply(gates, start[len(ends)], w_state, b_state, backwards)
            directions.append(_around_steps(states, bool(backwards))[1])
            ends.append(directions[-1][0 if backwards else -1])
        x = torch.cat(directions, 2)
    return x.transpose(0, int(batch_first)), torch.stack(ends)


class _Direction(torch.autograd.Function):
    """Gives every state, the given one included. With a = the input's gates and b = linear(h):

    r, z = sigmoid(a_r + b_r), sigmoid(a_z + b_z);  n = tanh(a_n + r b_n);  h' = n + z (h - n)
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, h: Tensor, weight: Tensor, bias: Tensor, backwards: bool) -> Tensor:
        steps, rows, width = *a.shape[:2], h.shape[1]
        b, rz, n = (a.new_empty(steps, rows, parts * width) for parts in (3, 2, 1))
        states = a.new_empty(steps + 1, rows, width)
        states[-1 if backwards else 0] = h
        before, after = _around_steps(states, backwards)
        parts = *a.split(2 * width, 2), b, *b.split(2 * width, 2), rz, *rz.split(width, 2), n, before, after
        transposed = weight.t().contiguous()
        for a_rz, a_n, b_t, b_rz, b_n, rz_t, r, z, n_t, old, new in _in_order(parts, backwards):
            torch.addmm(bias, old, transposed, out=b_t)
            torch.add(a_rz, b_rz, out=rz_t).sigmoid_()
            torch.addcmul(a_n, r, b_n, out=n_t).tanh_()
            torch.addcmul(n_t, z, old - n_t, out=new)
        ctx.backwards = backwards
        ctx.save_for_backward(b, rz, n, states, weight)
        return states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dstates: Tensor) -> Any:
        b, rz, n, states, weight = ctx.saved_tensors
        before, dy = _around_steps(states, ctx.backwards)[0], _around_steps(dstates, ctx.backwards)[1]
        r, z = rz.chunk(2, 2)
        # The slopes of h' do not depend on its gradient, so they are computed for all steps at once.
        by_n = (1 - z) * (1 - n * n)
        by_b = torch.stack([by_n * b.chunk(3, 2)[2] * r * (1 - r), (before - n) * z * (1 - z), by_n * r], 2)
        dh, carried = dy.new_empty(dy.shape), dy.new_zeros(dy.shape[1:])
        db = by_b.flatten(2)  # each step's slopes become its gradients
        for dy_t, dh_t, spread, by_b_t, db_t, z_t in _in_order(
            (dy, dh, dh[:, :, None], by_b, db, z), not ctx.backwards
        ):
            torch.add(dy_t, carried, out=dh_t)
            by_b_t.mul_(spread)
            carried = (dh_t * z_t).addmm_(db_t, weight)
        da = torch.cat([db[..., : rz.shape[2]], dh * by_n], 2)
        dweight = db.flatten(0, 1).t() @ before.flatten(0, 1) if ctx.needs_input_grad[2] else None
        return da, carried, dweight, db.sum((0, 1)), None


def _around_steps(states: Tensor, backwards: bool) -> tuple[Tensor, Tensor]:
    """The state before each step, and the one after it."""
    return (states[1:], states[:-1]) if backwards else (states[:-1], states[1:])


def _in_order(sequences: Sequence[Tensor], backwards: bool) -> list[tuple[Tensor, ...]]:
    return list(zip(*(x.unbind() for x in sequences)))[:: -1 if backwards else 1]
