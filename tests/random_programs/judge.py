"""Trains a program wrapped and in eager. Float64 gives the right values, and float32 how far rounding moves them."""

import math
import random
import warnings
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from ortmodule import ORTModule, explain
from ortmodule.compiler.forward import heads
from ortmodule.compiler.ranges import zero_rows as products
from ortmodule.compiler.training import recompute
from ortmodule.fallback import FallbackWarning
from ortmodule_kernels import buffers, choice
from parity import probe_loss

TOLERANCE = 1e-4  # of a tensor's largest element, or of 1
_MAY_FALL_BACK = "a write to a tensor whose elements share memory"

# Each gives a tensor of the shape asked for, from `new(shape)`, which is contiguous.
LAYOUTS = {
    "contiguous": lambda new, shape: new(shape),
    "reversed": lambda new, shape: new(shape[::-1]).permute(*reversed(range(len(shape)))),
    "channels last": lambda new, shape: new((shape[0], *shape[2:], shape[1])).movedim(-1, 1),
    "padded": lambda new, shape: new((*shape[:-1], shape[-1] + 3))[..., 1:-2],
    "stepped": lambda new, shape: new((*shape, 2))[..., 1],
    "expanded": lambda new, shape: new(shape[1:]).expand(shape),
}


@dataclass
class Trial:
    """How to train a `forward(self, x, y)`, which finds its parameters and buffers on `self`."""

    shapes: list[tuple[int, ...]]  # of both inputs, for each call
    layouts: list[tuple[str, str]]  # likewise
    trained: tuple[bool, bool] = (True, True)  # which inputs require a gradient
    parameters: dict[str, tuple[int, ...]] = field(default_factory=dict)
    buffers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    schedule: str = "in turn"  # or: "together", one backward for all calls; "twice", one for a part and one for all
    settings: dict = field(default_factory=dict)

    def model(self, forward, dtype):
        model = type("RandomProgram", (nn.Module,), {"forward": forward})()
        for name, shape in self.parameters.items():
            weight = _numbers(name, shape, dtype) / max(1, math.prod(shape[1:])) ** 0.5
            model.register_parameter(name, nn.Parameter(weight))
        for name, shape in self.buffers.items():
            model.register_buffer(name, _numbers(name, shape, dtype).abs() + 0.5)
        return model

    def train(self, forward, dtype, wrap=lambda model: model):
        """Everything that the user can see, by name."""
        net, seen, leaves, loss = wrap(self.model(forward, dtype)), {}, {}, 0
        torch.manual_seed(0)

        def new_input(name, shape, layout, trained):
            def new(shape):
                leaves[name] = _numbers(name, shape, dtype).requires_grad_(trained)
                return leaves[name].clone()  # a leaf could not be written to

            return LAYOUTS[layout](new, shape)

        for call, (shape, layouts) in enumerate(zip(self.shapes, self.layouts)):
            names = f"x of call {call}", f"y of call {call}"
            inputs = list(map(new_input, names, [shape] * 2, layouts, self.trained))
            results = net(*inputs)
            seen |= dict(zip(names, inputs)) | {f"result {i} of call {call}": y for i, y in enumerate(results)}
            loss = loss + probe_loss(results)
            if self.schedule == "twice":
                _backward(probe_loss([y[::2] for y in results[:1] if y.ndim]), retain_graph=True)
            if self.schedule != "together" or call == len(self.shapes) - 1:
                loss = _backward(loss)
        leaves |= dict(net.named_parameters())
        return seen | dict(net.named_buffers()) | {f"gradient of {name}": x.grad for name, x in leaves.items()}


def _numbers(name, shape, dtype):
    generator = torch.Generator().manual_seed(random.Random(name).getrandbits(32))
    return torch.randn(shape, generator=generator).to(dtype)


def _backward(loss, **options):
    if torch.is_tensor(loss):
        loss.backward(**options)
    return 0


def distance(found, exact):
    """The largest error, in units of `TOLERANCE`. NaN and infinity must be in the same places."""
    found, exact = found.detach().double(), exact.detach().double()
    same = (found == exact) | (found.isnan() & exact.isnan())
    if same.all():
        return 0.0
    scale = max(1.0, exact.nan_to_num(0, 0, 0).abs().max().item())
    return (found - exact)[~same].abs().nan_to_num(math.inf).max().item() / scale / TOLERANCE


def is_well_conditioned(forward, trial):
    """Whether eager's own float32 stays well within the tolerance. It raises what eager raises."""
    rounded, exact = (trial.train(forward, dtype) for dtype in (torch.float32, torch.float64))
    return all(distance(rounded[name], exact[name]) < 0.05 for name in exact if exact[name] is not None)


def check(forward, trial):
    """Raises unless the wrapped `forward` trains as eager does. Gives the wrapper's report."""
    wrappers = []

    def wrap(model):
        wrappers.append(ORTModule(model, eager_rng=True, **trial.settings))
        return wrappers[0]

    rounded, exact = (trial.train(forward, dtype) for dtype in (torch.float32, torch.float64))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        _optimize_at_any_size(patch)
        patch.delenv("ORTMODULE_FALLBACK_POLICY", raising=False)  # what has to fall back must be right too
        warnings.filterwarnings("error", "ortmodule")  # a kernel that is found wrong is replaced, with a warning
        warnings.filterwarnings("ignore", category=FallbackWarning)
        found = trial.train(forward, torch.float32, wrap)
    for name, eager in rounded.items():
        ours, theirs = (_form(x, name.startswith("result")) for x in (found[name], eager))
        assert ours == theirs, f"{name} is {ours}, and in eager {theirs}"
        if eager is None:
            continue
        # Rows whose gradient is zero are skipped, and with them the NaN of zero times NaN.
        judged = exact[name].isfinite() | (not name.startswith("gradient"))
        error, noise = (distance(x[judged], exact[name][judged]) for x in (found[name], eager))
        message = f"{name} is off by {error:.3g} tolerances, and in eager by {noise:.3g}"
        assert error <= 1 + 8 * noise, f"{message}:\n{found[name]}\nis not\n{exact[name]}"
    report = explain(wrappers[0])
    assert all(_MAY_FALL_BACK in cause for cause in report.fallbacks), report.fallbacks
    assert report.programs or report.fallbacks, report.graph_breaks
    return report


def _form(x, is_result):
    """All but the values. A result's axes lie in memory in eager's order, though without the gaps of a slice."""
    if x is None:
        return None
    axes = [axis for axis, size in enumerate(x.shape) if size > 1 and x.numel() and is_result]
    order = sorted(axes, key=x.stride, reverse=True)
    return {"shape": tuple(x.shape), "dtype": x.dtype, "requires_grad": x.requires_grad, "order": order}


def _optimize_at_any_size(patch):
    for limit in ("COPY_COST", "LEAST_WEIGHT", "LEAST_WORK"):
        patch.setattr(products, limit, 0)
    patch.setattr(heads, "LEAST_CLASSES", 0)
    patch.setattr(recompute, "_LEAST_BYTES", 0)
    patch.setattr(buffers, "MIN_BYTES", 1)
    patch.setattr(choice, "_tuning", False)  # our kernels run even where ATen's are faster, and in every run alike
