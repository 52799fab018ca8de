import onnx_ir as ir
import pytest

from graph_transformers.inference import InferenceError, constant_of, infer_types
from graph_transformers.passes import merge_common_subexpressions, remove_dead_nodes, sort_nodes
from onnx_text import graph_from, ops


def test_inference_follows_symbolic_sizes_and_constant_inputs():
    graph = graph_from(
        "(float[B, 4] x, float[4, 6] w) => (float y) <int64[1] axes = {-1}>",
        "a = MatMul(x, w)  b = ReduceSum(a, axes)  y = Neg(b)",
        infer=False,
    )
    for node in graph:
        infer_types(node)
    assert graph[1].outputs[0].shape == ["B", 1]
    assert graph[1].outputs[0].dtype == ir.DataType.FLOAT


def test_inference_names_the_node_that_does_not_fit():
    graph = graph_from("(float[3, 4] x) => (float y)", "a = MatMul(x, x)  y = Neg(a)", infer=False)
    with pytest.raises(InferenceError, match="MatMul"):
        infer_types(graph[0])


def test_an_input_with_a_default_is_not_constant():
    graph = graph_from("(float x = {1}) => (float y) <float c = {2}>", "y = Add(x, c)")
    assert [constant_of(value) for value in graph[0].inputs] == [None, 2]


def test_merging_joins_equal_constants_and_spares_random_nodes():
    graph = graph_from(
        "(float[2] x) => (float[2] y) <float one = {1}, float uno = {1}, float p = {0.5}, bool on = {1}>",
        "a = Add(x, one)  b = Add(x, uno)  c = Dropout(a, p, on)  d = Dropout(b, p, on)  y = Mul(c, d)",
    )
    merge_common_subexpressions(graph)
    assert ops(graph) == ["Add", "Dropout", "Dropout", "Mul"]
    assert "uno" not in graph.initializers


def test_dead_nodes_go_but_effects_and_what_bodies_read_stay():
    graph = graph_from(
        "(float[2] x, bool c) => (float[2] y) <float unused = {1}>",
        """a = Neg(x)  dead = Add(a, unused)  r = RandomUniformLike(x)
        y = If(c) <then_branch = t () => (float[2] u) {u = Abs(a)}, else_branch = e () => (float[2] v) {v = Abs(x)}>""",
    )
    remove_dead_nodes(graph)
    assert ops(graph) == ["Neg", "RandomUniformLike", "If"]
    assert not graph.initializers


def test_sorting_moves_only_what_is_out_of_order():
    graph = graph_from("(float x) => (float y)", "a = Abs(x)  c = Exp(b)  b = Neg(x)  d = Sin(x)  y = Sum(a, c, d)")
    sort_nodes(graph)
    assert ops(graph) == ["Abs", "Neg", "Exp", "Sin", "Sum"]
    graph[1].replace_input_with(0, graph.outputs[0])
    with pytest.raises(ValueError, match="cycle"):
        sort_nodes(graph)
