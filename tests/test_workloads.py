"""The benchmark's models train like eager, over optimizer steps and changing shapes, with fallback off."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from ortmodule import ORTModule, explain

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from workloads import WORKLOADS

QUICK = {"bert_classify", "tiny_mlp"}


def without_dropout(model):
    for module in model.modules():
        for name in ("p", "dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model.train()


def gradients(model, inputs, bf16):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = model(**inputs)["loss"]
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def cases():
    for name in WORKLOADS:
        yield pytest.param(name, False, marks=[] if name in QUICK else pytest.mark.sweep, id=name)
        yield pytest.param(name, True, marks=[] if name == "tiny_mlp" else pytest.mark.sweep, id=f"{name}-bf16")


@pytest.mark.parametrize(("name", "bf16"), list(cases()))
def test_loss_and_every_gradient(name, bf16):
    """Rounding is measured, not assumed: against a finer run, we may be at most a few times as far off as eager."""
    model, batch = WORKLOADS[name]()
    net = ORTModule(without_dropout(model))
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
    finer = torch.float32 if bf16 else torch.float64
    for step, rows in enumerate((3, 2, 2)):
        inputs = {key: value[:rows] for key, value in batch(step).items()}
        wide = {key: value.to(finer) if value.is_floating_point() else value for key, value in inputs.items()}
        true_loss, truth = gradients(copy.deepcopy(model).to(finer), wide, False)
        eager_loss, eager = gradients(twin := copy.deepcopy(model), inputs, bf16)
        loss, found = gradients(net, inputs, bf16)

        rounding = 2**-8 if bf16 else 2**-20
        assert abs(loss - true_loss) <= 4 * abs(eager_loss - true_loss) + rounding * abs(true_loss)
        assert found.keys() == truth.keys()
        for key, true in truth.items():
            assert (found[key] - true).norm() <= 4 * (eager[key] - true).norm() + 4 * rounding * true.norm(), key
        for ours, theirs in zip(model.buffers(), twin.buffers()):
            torch.testing.assert_close(ours, theirs, rtol=16 * rounding, atol=16 * rounding)
        nn.utils.clip_grad_norm_(net.parameters(), 10.0)
        optimizer.step()
    operators = {node.op_type for graph in explain(net).graphs for node in graph.graph.node}
    assert "YieldOp" in operators and "Softmax" not in operators
