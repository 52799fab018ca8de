"""Graphs that span the CPU and a GPU. Fake tensors stand in where there is no GPU."""

import onnx
import pytest
import torch
from torch._subclasses import FakeTensorMode

from ortmodule import ORTModule, explain
from parity import assert_parity, randn, train_step
from small_models import Program


def mixed(m, x, rows, gain):
    """`rows` and `gain` are on the CPU, where torch allows them to be."""
    return (m.features(x)[rows] * gain).lgamma().cpu()


def test_cpu_arguments_of_a_gpu_operator_stay_on_the_cpu(monkeypatch):
    monkeypatch.setattr("ortmodule.compiler.pipeline.lower", lambda graph, **_: None)  # real kernels need real memory
    with FakeTensorMode(), torch.no_grad():
        with torch.device("cuda"):
            x, rows = torch.empty(4, 6), torch.zeros(2, dtype=torch.long, device="cpu")
        net = ORTModule(Program(lambda m, x, rows: torch.ops.aten.index(x.sin(), [rows])))
        result = net(x, rows)
    assert result.device.type == "cuda" and result.shape == (2, 6)
    (index,) = (node for node in explain(net).graphs[0].graph.node if node.op_type == "ATen")
    assert onnx.helper.get_node_attr_value(index, "cpu_input_args") == [1]


@pytest.mark.gpu
def test_mixed_devices_on_a_side_stream(wrap):
    def run(net):
        for count in (4, 5):
            gain = torch.tensor(1.5, requires_grad=True)
            with torch.cuda.stream(torch.cuda.Stream()):
                output = train_step(net, randn(count, 6).cuda(), torch.tensor([2, 0]), gain)
            torch.cuda.synchronize()
            yield output, gain.grad

    assert_parity(wrap, Program(mixed).cuda(), run)


def test_every_stage_has_a_result_on_its_gpu_from_which_autograd_takes_a_stream(monkeypatch):
    pytest.importorskip("triton")
    from scripts.gpu_rehearsal.backward import backward
    from scripts.gpu_rehearsal.device import pretended_gpu

    monkeypatch.setattr("ortmodule.compiler.training.stages.SMALLEST_STAGE", 0)
    with pretended_gpu() as gpu:
        net = ORTModule(gpu.place(Program(lambda m, x: m.head(m.features(x)).sum())))
        loss = net(torch.empty(4, 6, device="cuda"))
        stages = [loss.grad_fn]
        for stage in stages:
            stages += [node for node, _ in stage.next_functions if hasattr(node, "runner")]
        assert len(stages) > 1
        assert all(any(result.device.type == "cuda" for result in stage._input_metadata) for stage in stages)
        backward(loss)
        assert all(parameter.grad is not None for parameter in net.parameters())
