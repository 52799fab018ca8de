import onnx
import onnx_ir as ir
import pytest

from graph_transformers import GraphMatcher
from graph_transformers.graph_matcher import check_attribute_value, make_constant_node, update_graph
from onnx_text import graph_from


@pytest.fixture
def graph():
    return ir.to_proto(
        graph_from(
            "(float[B, 3] x) => (float[B, 3] y) <float[3] c = {1, 2, 3}>",
            "a = Softmax<axis=1>(x)  e = Neg(a)  b = Mul(c, a)  d = Add(b, x)  y = Add(d, e)",
        )
    )


def found(graph, pattern):
    return [[node.output[0] for node in nodes] for nodes in GraphMatcher(graph).match_pattern(pattern)]


def test_edges_find_producers_and_consumers(graph):
    assert found(graph, [("Mul", False, []), ("Softmax", True, [(0, 0, 1)]), ("Add", False, [(0, 0, -1)])]) == [
        ["b", "a", "d"]
    ]
    assert found(graph, [("Mul", False, []), ("Softmax", True, [(0, 0, 0)])]) == []


def test_further_edges_are_verified(graph):
    start = [("Softmax", False, []), ("Neg", False, [(0, 0, 0)]), ("Mul", False, [(0, 0, 1)])]
    assert found(graph, [*start, ("Add", False, [(2, 0, 0)])]) == [["a", "e", "b", "d"]]
    assert found(graph, [*start, ("Add", False, [(2, 0, 0), (1, 0, 1)])]) == []
    with pytest.raises(ValueError, match="Entry 1"):
        found(graph, [("Neg", False, []), ("Add", False, [(1, 0, 0)])])


def test_look_ups_and_edits(graph):
    matcher = GraphMatcher(graph)
    assert matcher.get_consumer_count("a") == 2
    assert [matcher.get_constant_value(name) for name in "cx"] == [[1, 2, 3], None]
    assert [matcher.get_type_and_shape(name) for name in "az"] == [(onnx.TensorProto.FLOAT, ["B", 3]), (None, None)]
    assert check_attribute_value(graph.node[0], "axis", 1) and not check_attribute_value(graph.node[0], "axis", 0)
    update_graph(graph, [graph.node[1]], [make_constant_node("e", onnx.TensorProto.FLOAT, [], [2.0])])
    assert [node.op_type for node in graph.node] == ["Softmax", "Mul", "Add", "Add", "Constant"]
    assert GraphMatcher(graph).get_constant_value("e") == 2.0
