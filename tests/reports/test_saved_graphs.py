"""The files that `save_onnx` writes, and their layout."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import DebugOptions, ORTModule, explain
from small_models import Mlp, Program


def forward(m, batch, gain):
    hidden = m.features(batch["pixels"]) * gain
    return hidden, m.head(hidden).lgamma(), hidden.argmax(-1)


class Named(Mlp):
    forward = forward


@pytest.fixture
def saved(tmp_path):
    net = ORTModule(Named(), DebugOptions(save_onnx=True, onnx_prefix="net", save_path=str(tmp_path)))
    for rows in (4, 5, 1):
        net({"pixels": torch.randn(rows, 6, requires_grad=True)}, torch.ones(8))
    with torch.no_grad():
        net({"pixels": torch.randn(4, 6)}, torch.ones(8))
    return {path.stem.removeprefix("net_"): onnx.load(path) for path in tmp_path.iterdir()}


def test_every_stage_is_saved_and_valid(saved):
    stages = ["torch_exported", "post_processed", "optimized", "execution_model"]
    training = [f"{stage}_training{n}" for stage in [*stages, "optimized_pre_grad"] for n in ("", "_1")]
    assert set(saved) == {*training, *(f"{stage}_inference" for stage in stages)}
    for model in saved.values():
        onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize("stage", ["optimized", "execution_model"])
def test_layout_of_the_training_graph(saved, stage):
    graph = saved[f"{stage}_training"].graph
    parameters = [f"_original_module.{layer}.{kind}" for layer in ("body", "head") for kind in ("weight", "bias")]
    assert [value.name for value in graph.input] == ["batch_pixels", "gain", *parameters]
    assert [value.name for value in graph.output] == [f"{name}_grad" for name in ("batch_pixels", *parameters)]
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch_pixels_dim0"

    (pause,) = (node for node in graph.node if node.op_type == "YieldOp")
    attributes = {attribute.name: list(attribute.ints) for attribute in pause.attribute}
    assert pause.domain == "com.microsoft" and list(pause.input) == ["output-0", "output-1", "output-2"]
    assert list(pause.output) == ["output-0_grad_external", "output-1_grad"]
    assert attributes == {"full_shape_outputs": [0, 1], "non_differentiable_outputs": [2]}
    assert [node.op_type for node in graph.node if "output-0_grad_external" in node.input] == ["Add"]

    (aten,) = (node for node in graph.node if node.op_type == "ATen")
    assert aten.domain == "org.pytorch.aten" and onnx.helper.get_node_attr_value(aten, "operator") == b"lgamma"


@pytest.mark.parametrize("results", [lambda m, x: x.split(3, 1), lambda m, x: (y := m.body(x), y.T, x[0])])
def test_results_that_are_views_are_saved_and_count_as_training(tmp_path, results):
    model, x = Program(results), torch.randn(4, 6, requires_grad=True)
    found = ORTModule(model, save_onnx=True, onnx_prefix="net", save_onnx_path=tmp_path)(x)
    assert {path.stem.rpartition("_")[2] for path in tmp_path.iterdir()} == {"training"}
    given = {f"_original_module.{name}": value.numpy() for name, value in model.state_dict().items()}
    for stage in ("torch_exported", "post_processed"):
        session = onnxruntime.InferenceSession(tmp_path / f"net_{stage}_training.onnx")
        outputs = session.run(None, {v.name: given.get(v.name, x.detach().numpy()) for v in session.get_inputs()})
        torch.testing.assert_close(list(map(torch.from_numpy, outputs)), list(found))


def test_forward_graph_means_the_same_to_onnxruntime(tmp_path):
    class Standard(nn.Module):
        def __init__(self):
            super().__init__()
            self.image = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
            self.table, self.norm, self.head = nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 3)

        def forward(self, pixels, ids):
            hidden = self.norm(self.image(pixels).mean((2, 3)) + self.table(ids))
            hidden = F.pad(F.gelu(hidden)[1:], (0, 0, 1, 0)) / (len(ids) // 2)
            return F.cross_entropy(self.head(hidden), ids.clamp(max=2))

    net = ORTModule(Standard().eval(), save_onnx=True, onnx_prefix="net", save_onnx_path=tmp_path)
    for rows in (4, 5):
        pixels, ids = torch.randn(rows, 2, 6, 6), torch.arange(rows)
        loss = net(pixels, ids)
    session = onnxruntime.InferenceSession(tmp_path / "net_post_processed_training.onnx")
    given = {"pixels": pixels, "ids": ids} | {f"_original_module.{k}": v for k, v in net.state_dict().items()}
    (found,) = session.run(None, {value.name: given[value.name].numpy() for value in session.get_inputs()})
    np.testing.assert_allclose(found, loss.item(), rtol=1e-5)


def test_odd_names_stay_text():
    model = Program(lambda m, batch: getattr(m, name)(batch[name]))
    name = "é'\")\nraise SystemExit #"
    model.add_module(name, nn.Linear(6, 2))
    net = ORTModule(model)
    for rows in (4, 5):
        batch = {name: torch.randn(rows, 6)}
        net(batch).sum().backward()
        torch.testing.assert_close(net(batch), model(batch))
    assert any(name in value.name for value in explain(net).graphs[0].graph.input)
