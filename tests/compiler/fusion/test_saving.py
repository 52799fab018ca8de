"""What forward saves for backward."""

import pytest
import torch
import torch.nn.functional as F

import ortmodule
from fusion_checks import Function, saved_for_backward

SHAPE = (6, 40)


def large_saved(function, *shapes):
    model = Function(function, *shapes)
    parameters = {weight.data_ptr() for weight in model.weights}
    saved = saved_for_backward(ortmodule.ORTModule(model))
    return [x for x in saved if x.shape == SHAPE and x.data_ptr() not in parameters]


def test_a_dropout_mask_is_drawn_again():
    assert not large_saved(lambda x, y: F.dropout(x * y, 0.5) + y, SHAPE, SHAPE)


def test_swiglu_saves_its_two_inputs_and_nothing_between():
    assert len(large_saved(lambda x, u, v: F.silu(x @ u) * (x @ v), (6, 7), (7, 40), (7, 40))) == 2


def test_the_narrowest_form_is_saved():
    saved = large_saved(lambda x, w: (x.bfloat16() @ w.bfloat16()).float().tanh().exp() + 1, (6, 7), (7, 40))
    assert [x.dtype for x in saved] == [torch.bfloat16]
    saved = large_saved(lambda x: F.layer_norm(x.bfloat16(), SHAPE[1:]), SHAPE)
    assert [x.dtype for x in saved if x.stride(0)] == [torch.bfloat16]


@pytest.mark.parametrize("edited", ["input", "view of an input", "result"])
def test_what_eager_lets_the_user_edit_may_be_edited(edited):
    def function(x, weight):
        hidden = x.view(SHAPE) if edited == "view of an input" else x @ weight.T if edited == "result" else x
        return (hidden * 2).sigmoid() * (hidden + 1).tanh() * weight[0], hidden + 0 if edited != "result" else hidden

    gradients = []
    model = Function(function, (40, 40))
    for net in (model, ortmodule.ORTModule(model)):
        x = torch.linspace(-0.1, 0.1, 240).view((240,) if edited == "view of an input" else SHAPE)
        y, hidden = net(x)
        (hidden if edited == "result" else x).mul_(3)
        gradients += torch.autograd.grad(y.sum(), model.weights[0])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
