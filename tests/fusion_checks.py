"""Runs a function of tensors and parameters wrapped and in eager, and says which kernels the wrapper ran."""

import re

import torch
import torch.nn.functional as F
from torch import nn

import ortmodule
from parity import assert_parity, train_step

_VIEWS = re.compile(r"host_.*|reshape|transpose|split|take_slice|unsqueeze|squeeze|expand|identity|seed|in_order|copy")
X, ROW = (3, 5, 38), (38,)


def rms_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


LAYERS = {
    "layer norm with the residual": (lambda x, r, w, b: F.layer_norm(x + r, ROW, w, b), X, X, ROW, ROW),
    "layer norm without weights": (lambda x, r: F.layer_norm(x + r, ROW), X, X),
    "rms norm with the residual": (lambda x, r, w: rms_norm(x + r, w), X, X, ROW),
    "bias with gelu": (lambda x, b: F.gelu(x + b), X, ROW),
    "bias with tanh gelu": (lambda x, b: F.gelu(x + b, approximate="tanh"), X, ROW),
    "swiglu": (lambda gate, up: F.silu(gate) * up, X, X),
    "softmax": (lambda x: (x * 0.3).softmax(-1), X),
    "log softmax": (lambda x, b: (x + b).log_softmax(-1), X, ROW),
}


class Function(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def kernels_of(wrapped):
    """The names of the calls that compute, for forward and for backward."""
    forward, *backward = (
        [name for name in re.findall(r"= (\w+)_\d+\(", program) if not _VIEWS.fullmatch(name)]
        for program in ortmodule.explain(wrapped).programs
    )
    return forward, [name for stage in backward for name in stage]


def check(model, *batches, **tolerances):
    """Trains on each tuple of inputs beside eager, then gives `kernels_of` the wrapper."""
    wrappers = []

    def wrap(module):
        wrappers.append(ortmodule.ORTModule(module))
        return wrappers[0]

    assert_parity(wrap, model, lambda net: (train_step(net, *batch) for batch in batches or [()]), **tolerances)
    return kernels_of(wrappers[0])


def saved_for_backward(wrapped, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        wrapped(*inputs)
    return saved
