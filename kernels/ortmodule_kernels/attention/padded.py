"""Runs a packed problem on a back end that knows only padded ones."""

import math
from typing import Any

from torch import Tensor

from .problem import Gradients, Problem
from .spans import pack, unpack


class Padded:
    def __init__(self, back_end: Any) -> None:
        self.back_end = back_end

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        out, stats = (pack(x, problem.queries, problem.q.shape[2]) for x in self.back_end.forward(problem.unpacked()))
        return out, stats

    def backward(
        self, problem: Problem, grad_out: Tensor, out: Tensor, stats: Tensor, bias_needs_grad: bool
    ) -> Gradients:
        queries, keys = problem.queries, problem.keys
        stats = unpack(stats, queries, math.inf)  # a query outside its span then has no weights
        saved = unpack(grad_out, queries), unpack(out, queries), stats
        dq, dk, dv, dbias = self.back_end.backward(problem.unpacked(), *saved, bias_needs_grad)
        rows, key_rows = problem.q.shape[2], problem.k.shape[2]
        return pack(dq, queries, rows), pack(dk, keys, key_rows), pack(dv, keys, key_rows), dbias
