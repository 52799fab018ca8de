"""Ctrl-C at any bytecode of the executor leaves torch's switches as they were."""

import itertools
import sys
from pathlib import Path

import pytest
import torch

from ortmodule import ORTModule, executor
from small_models import Mlp

EXECUTOR, GRAD_MODE = str(Path(executor.__file__).parent), torch.autograd.grad_mode.__file__


class Busy(Mlp):
    """It writes to a buffer, draws random numbers and returns a detached view."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = torch.dropout(self.body(x), 0.5, True)
        return y, y.detach()[0]


def interrupting_at(moment):
    bytecodes = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(bytecodes) == moment:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith((EXECUTOR, GRAD_MODE)) else None

    return trace


@pytest.mark.parametrize("part", ["forward", "backward", "second_order"])
def test_interrupt_at_every_bytecode(part):
    net, x = ORTModule(Busy()), torch.randn(4, 6, requires_grad=True)

    def step(trace):
        y = None if part == "forward" else net(x)[0].sum()
        random_state = torch.get_rng_state()
        sys.settrace(trace)
        try:
            net(x) if y is None else torch.autograd.grad(y, x, create_graph=part == "second_order")
        except KeyboardInterrupt:
            assert torch.is_grad_enabled() and (x @ x.T).dtype == torch.bfloat16
            assert y is None or torch.get_rng_state().equal(random_state)
            return False
        finally:
            sys.settrace(None)
        return True

    with torch.autocast("cpu"):
        step(None)
        assert next(moment for moment in itertools.count() if step(interrupting_at(moment))) > 100
