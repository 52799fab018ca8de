import re
from pathlib import Path

import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import ortmodule
from graph_transformers import RuleError
from graph_transformers.graph_matcher import make_constant_node, update_graph
from ortmodule import GraphMatcher, ORTModule, register_graph_optimizer
from ortmodule.compiler.forward import user_rules
from parity import assert_parity, randn, train_step

RULE = """
[relu_to_tanh]
where = ["D == 4"]
inputs.x = "T[..., D]"
match.y = "Relu(x)"
replace.y = "Tanh(Reshape(Mul(Reshape(x, [numel(x)]), 2), shape(x)))"
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 5)

    def forward(self, x, activation=torch.relu):
        return self.second(activation(self.first(x))).relu()


@pytest.fixture(autouse=True)
def no_registered_optimizers(monkeypatch):
    monkeypatch.setattr(user_rules, "_optimizers", [])


def assert_first_relu_became_tanh(net):
    for rows in (2, 6):
        x = torch.randn(rows, 3)
        actual, expected = net(x), net.module(x, lambda h: torch.tanh(2 * h))
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), list(net.parameters())) for y in (actual, expected)))


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_rule_file_changes_what_runs(tmp_path, monkeypatch, by_variable):
    (path := tmp_path / "mine.toml").write_text(RULE)
    if by_variable:
        monkeypatch.setenv("ORTMODULE_RULES", str(path))
    net = ORTModule(Net(), rules=None if by_variable else [path])
    assert_first_relu_became_tanh(net)
    report = ortmodule.explain(net)
    assert "relu_to_tanh" in report.rewrites and "relu_to_tanh" in str(report)
    assert "`D == 4` does not hold with D = 5" in report.near_misses[0]


def test_a_bad_rule_file_is_refused_when_the_module_is_wrapped(tmp_path):
    (path := tmp_path / "mine.toml").write_text(RULE.replace("Relu", "ReLU"))
    with pytest.raises(RuleError, match=r"mine.toml: relu_to_tanh.match.y: unknown operator"):
        ORTModule(Net(), rules=path)


def relu_to_tanh(graph):
    matcher = GraphMatcher(graph)
    for relu, _ in matcher.match_pattern([("Relu", False, []), ("MatMul", False, [(0, 0, 0)])]):
        new = [
            helper.make_node("Tanh", ["doubled"], relu.output),
            helper.make_node("Mul", [relu.input[0], "two"], ["doubled"]),
            make_constant_node("two", onnx.TensorProto.FLOAT, [], [2.0]),
        ]
        update_graph(graph, [relu], new)


def test_a_python_rule_needs_no_order_no_types_and_no_backward():
    register_graph_optimizer(target_modules="Other|Net", devices="cpu|cuda")(relu_to_tanh)
    net = ORTModule(Net())
    assert_first_relu_became_tanh(net)
    assert "relu_to_tanh" in ortmodule.explain(net).rewrites


def test_python_rules_run_by_priority_on_their_targets_and_see_standard_operators():
    class Attending(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    calls = []
    register_graph_optimizer()(lambda graph: calls.append("late"))
    register_graph_optimizer(priority=1)(lambda graph: calls.append({node.domain for node in graph.node}))
    register_graph_optimizer(target_modules="Net")(lambda graph: calls.append("another class"))
    register_graph_optimizer(devices="rocm")(lambda graph: calls.append("another device"))
    net = ORTModule(Attending())
    net(torch.randn(2, 3, 4, requires_grad=True))
    assert calls == [{""}, "late"]
    assert "attention" in ortmodule.explain(net).rewrites


def test_the_manuals_examples_fire(tmp_path, wrap):
    class Example(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            h = self.a(x) * self.b(x)
            return (h * 0.5 * (1 + torch.erf(h / 2**0.5))).relu().relu()

    page = (Path(__file__).parents[3] / "docs" / "reference" / "rules.md").read_text()
    (tmp_path / "manual.toml").write_text("".join(re.findall("```toml(.*?)```", page, re.S)))
    exec(re.search("```python(.*?)```", page, re.S)[1], {})
    net = wrap(model := Example(), rules=tmp_path)
    assert_parity(lambda _: net, model, lambda net: (train_step(net, randn(rows, 3)) for rows in (2, 4)))
    assert {"exact_gelu", "sibling_products", "drop_second_relu"} <= set(ortmodule.explain(net).rewrites)


def drop_a_node(graph):
    update_graph(graph, [next(node for node in graph.node if node.op_type == "Relu")], [])


def change_the_result(graph):
    last = [node for node in graph.node if node.op_type == "Relu"][-1]
    last.op_type = "Transpose"


@pytest.mark.parametrize(
    ("edit", "cause"), [(drop_a_node, "nothing computes"), (change_the_result, "another dtype or")]
)
def test_a_python_rule_that_breaks_the_graph_is_named(edit, cause):
    register_graph_optimizer()(edit)
    with pytest.raises(RuleError, match=f"{edit.__name__} .*{cause}"):
        ORTModule(Net())(torch.randn(2, 3))
