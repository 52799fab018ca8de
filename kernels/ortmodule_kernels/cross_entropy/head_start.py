"""What forward can leave to backward on a CPU, so that the logits are computed once and still take no memory.

With a frozen weight       The gradient of `x` is summed along with the softmax's own sum.
With few rows              The logits lie in the memory of the weight's gradient, which overwrites them block by block.
With many, and one loss    Forward finds all gradients, a run of rows at a time. Backward only scales them.

With many rows and a loss for each, as many blocks are kept as fit.
"""

import dataclasses
import weakref

import torch
from torch import Tensor

from .. import buffers
from . import portable, products
from .problem import Problem, growth
from .products import Gradients

# The logits of a run may take this much. It is about what the backward of a layer needs soon after, for a moment.
RUN_BYTES, RUN_SIZES_OF_X = 32 << 20, 6
LEAST_RUN = 96  # rows. Shorter runs wait for the weight to come from memory, and four products are as fast.

_by_weight: weakref.WeakValueDictionary[int, "HeadStart"] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class HeadStart:
    """It serves one backward. Another one, after `retain_graph`, computes the logits again."""

    gradients: Gradients | None = None  # if the gradient of the loss is one
    dweight: Tensor | None = None  # with logits in it
    step: int | None = None  # the classes in a block of them, which backward might choose otherwise

    def take(self) -> "HeadStart":
        taken = dataclasses.replace(self)
        self.gradients = self.dweight = self.step = None
        return taken

    @property
    def is_held(self) -> bool:
        return self.gradients is not None or self.dweight is not None

    @property
    def products(self) -> int:
        """How many of backward's are done."""
        return sum(gradient is not None for gradient in (self.gradients or ())[:2])


def forward(problem: Problem, wanted: list[bool]) -> tuple[Tensor, Tensor, HeadStart]:
    """The loss and the statistics, with a head start on the `wanted` gradients if there is a way to one."""
    (x, weight, *_), options = problem.operands, problem.options
    needs_no_scale = x.dtype != torch.float16  # whose gradients underflow without the loss scaler's factor
    is_frozen = not any(wanted[1:])
    if is_frozen and needs_no_scale and not (options.smoothing or options.has_targets):
        loss, statistics, dx = portable.forward_with_gradient(problem)
        return loss, statistics, HeadStart(Gradients(dx, None, None))
    start = HeadStart(step=problem.step)
    if wanted[1]:
        # A layer that is called again before backward, as in a loop over time, must not hold a gradient for each call.
        if _by_weight.get(weight.data_ptr(), start).is_held:
            return *portable.forward(problem), start
        _by_weight[weight.data_ptr()], start.dweight = start, buffers.empty(weight.shape, weight.dtype)
    run = max(RUN_BYTES * growth(), RUN_SIZES_OF_X * x.nbytes) // (problem.classes * x.itemsize)
    fits = wanted[1] and len(problem.rows) * x.itemsize <= weight.shape[1] * weight.itemsize
    runs_add_up = is_frozen or (options.reduction != "none" and weight.dtype == torch.float32)
    if fits or not (runs_add_up and needs_no_scale) or run < min(LEAST_RUN * growth(), len(problem.rows)):
        problem.room = start.dweight
        return *portable.forward(problem), start
    loss, statistics, start.gradients = _both_ways_in_runs(problem, wanted, run, start.take().dweight)
    return loss, statistics, start


def _both_ways_in_runs(
    problem: Problem, wanted: list[bool], longest: int, dweight: Tensor | None
) -> tuple[Tensor, Tensor, Gradients]:
    operands, options, share = problem.operands, problem.options, 1 / portable.divisor(problem)
    if options.reduction == "mean":
        options = dataclasses.replace(options, reduction="sum")
    runs = problem.rows.tensor_split(-(-len(problem.rows) // longest))
    room = buffers.empty((problem.classes, len(runs[0])), operands.x.dtype)
    found, parts = None, []
    for rows in runs:
        run = Problem(operands, options, rows)
        run.room = room
        loss, statistics = portable.forward(run)
        run.is_filled = True
        found = products.gradients(run, share.expand_as(loss), statistics, wanted, dweight, found)
        parts.append((loss, statistics, found.x))
    assert found is not None
    del run, room
    losses, all_statistics, dx = zip(*parts)
    return sum(losses) * share, torch.cat(all_statistics), found._replace(x=torch.cat(dx) if wanted[0] else None)
