"""`verify` finds the first difference from eager, and changes nothing."""

import copy

import pytest
import torch
from torch import nn

from ortmodule import ORTModule, verify
from ortmodule.operators.table import OPERATORS
from small_models import Mlp, Program, conv_net


def test_sound_model_passes_and_is_left_alone():
    net, x = ORTModule(conv_net().append(nn.Dropout())), torch.randn(4, 2, 5, 5, requires_grad=True)
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    result = verify(net, x)
    assert result and "match" in str(result) and result.compared == 10
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and all(p.grad is None for p in (x, *net.parameters()))


def test_wrong_gradient_is_named(monkeypatch):
    monkeypatch.setattr(OPERATORS["Tanh"], "gradient", lambda g, node, dy: [dy])
    result = verify(ORTModule(Mlp()), x=torch.randn(4, 6))
    assert not result and result.name == "gradient of body.weight" and "elements" in str(result)


def skewed(x):
    return x + torch.compiler.is_dynamo_compiling()


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda m, x: {"same": m.body(x), "other": skewed(x)}, "output['other']"),
        (lambda m, x: (m.total.add_(skewed(x).sum()), m.body(x))[1], "buffer total"),
    ],
)
def test_wrong_output_or_buffer_is_named(forward, name):
    model = Program(forward)
    model.register_buffer("total", torch.zeros(()))
    assert verify(model, torch.randn(4, 6)).name == name
