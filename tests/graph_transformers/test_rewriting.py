import json
import re
from pathlib import Path

import onnx_ir as ir
import pytest

from graph_transformers import RuleError, apply_rules, load_rules
from graph_transformers.facts import facts
from graph_transformers.passes import effect_of
from graph_transformers.rule_files import parse_rules
from onnx_text import model_from, ops, rewrite

ATTENTION = load_rules(Path(__file__).with_name("attention_rule.toml"))
QKV = "float[B, 2, M, 4] q, float[B, 2, N, 4] k, float[B, 2, N, 3] v"
SIZES = {"B": 2, "M": 5, "N": 7}
X = "(float[2, 3] x) => (float[2, 3] y)"


def rule(match, replace, inputs=None, name="r", **keys):
    """A rule from dictionaries; a string stands for the one line `y`."""
    tables = {"inputs": inputs or {"x": "any"}, "match": match, "replace": replace}
    lines = [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    for table, entries in tables.items():
        entries = {"y": entries} if isinstance(entries, str) else entries
        lines += [f"[{name}.{table}]", *(f'"{key}" = {json.dumps(value)}' for key, value in entries.items())]
    return parse_rules("\n".join(lines))


def attention(steps, bias="float[B, 1, 1, N] bias", outputs=""):
    return model_from(
        f"({QKV}, {bias}) => (float[B, 2, M, 3] y {outputs}) <float c = {{0.5}}, bool on = {{1}}>",
        f"kt = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, kt)  {steps}  y = MatMul(p, v)",
    )


@pytest.mark.parametrize(
    ("steps", "scale", "operands"),
    [
        ("p = Softmax(s)", 1.0, 3),
        ("t = Mul(c, s)  p = Softmax<axis=3>(t)", 0.5, 3),
        ("t = Div(s, c)  u = Add(bias, t)  p = Softmax<axis=-1>(u)", 2.0, 4),
        ("u = Add(s, bias)  w = Cast<to=1>(u)  z = Softmax(w)  p = Cast<to=1>(z)", 1.0, 4),
    ],
)
def test_one_rule_covers_optional_nodes_alternatives_and_operand_order(steps, scale, operands):
    model = attention(steps)
    assert rewrite(model, ATTENTION, **SIZES).fired == ["attention"]
    (node,) = model.graph
    assert (node.attributes["scale"].value, len(node.inputs)) == (scale, operands)
    assert not effect_of(node)


def test_new_nodes_inherit_device_notes_and_randomness():
    model = attention("z = Softmax(s)  p = Dropout(z, c, on)")
    model.graph[-1].metadata_props["module"] = "layer.0"
    facts(model.graph.outputs[0]).device = "cuda:1"
    apply_rules(model, ATTENTION)
    (node,) = model.graph
    assert node.metadata_props == {"module": "layer.0", "rule": "attention", "effect": "random"}
    assert facts(node.outputs[0]).device == "cuda:1"
    assert node.attributes["dropout"].value == 0.5
    assert not model.graph.initializers


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (attention("p = Softmax<axis=2>(s)"), "Softmax .*: 2 is not -1"),
        (attention("u = Add(s, bias)  p = Softmax(u)", bias="float[K] bias"), r"broadcasts\(bias.* bias = FLOAT\[K\]"),
        (attention("p = Softmax(s)", outputs=", float[B, 2, M, N] p"), "'p', from Softmax, is a graph output"),
        (attention("p = Softmax(s)  z = Neg(s)"), "'s', from MatMul, is also used outside"),
        (attention("t = Mul(s, bias)  p = Softmax(t)"), "`mul` must be a known scalar"),
        (attention("t = Div(c, s)  p = Softmax(t)"), "'c' comes from no node"),
    ],
)
def test_a_near_miss_says_what_stopped_it(model, reason):
    before = str(model)
    outcome = apply_rules(model, ATTENTION)
    assert not outcome.fired and str(model) == before
    (miss,) = outcome.near_misses
    assert re.search(reason, str(miss)), miss


DOUBLE_NEGATION = {"n": "Neg(x)", "y": "Neg(n)"}


def test_bodies_count_as_users_and_are_rewritten_too():
    model = model_from(
        "(float[2] x, bool c) => (float[2] y)",
        """a = Neg(x)  b = Neg(a)
        y = If(c) <then_branch = t () => (float[2] u) {u = Add(a, b)},
                   else_branch = e () => (float[2] v) {i = Neg(x)  j = Neg(i)  v = Abs(j)}>""",
    )
    assert rewrite(model, rule(DOUBLE_NEGATION, "x")).fired == ["r"]
    assert ops(model.graph.all_nodes()) == ["Neg", "Neg", "If", "Add", "Abs"]
    assert rewrite(model, rule(DOUBLE_NEGATION, "x", shared=["n"])).fired == ["r"]
    assert ops(model.graph.all_nodes()) == ["Neg", "If", "Add", "Abs"]


def test_a_match_is_retried_when_its_outside_user_goes():
    model = model_from(X, "a = Neg(x)  b = Neg(a)  c = Abs(a)  y = Add(b, c)")
    rules = rule(DOUBLE_NEGATION, "x") + rule({"n": "Neg(x)", "y": "Abs(n)"}, "Abs(x)", name="s", shared=["n"])
    assert rewrite(model, rules).fired == ["s", "r"]


def test_a_shared_dropout_is_not_drawn_twice():
    model = model_from(
        "(float[2] x) => (float[2] y, float[2] d) <float p = {0.5}, bool on = {1}>", "d = Dropout(x, p, on)  y = Neg(d)"
    )
    rules = rule({"d": "Dropout(x, 0.5, True)", "y": "Neg(d)"}, "Dropout(Neg(x), 0.5, True)", shared=["d"])
    assert "has an effect" in apply_rules(model, rules).near_misses[0].reason


def test_a_forwarded_graph_output_keeps_its_name():
    model = model_from(X, "a = Neg(x)  b = Identity(a)  y = Neg(b)")
    assert rewrite(model, rule(DOUBLE_NEGATION, "x") + rule("Identity(x)", "x", name="s")).fired == ["s", "r"]
    assert ops(model.graph) == ["Identity"]


SIBLINGS = rule(
    {"a": "MatMul(x, v)", "b": "MatMul(x, w)"},
    {"a, b": "Split(MatMul(x, Concat(v, w, axis=1)), [M, N], axis=-1)"},
    {"x": "T", "v": "T[K, M]", "w": "T[K, N]"},
)


def test_a_rule_with_two_results_moves_their_users_as_needed():
    model = model_from(
        "(float[B, 3] x, float[3, 3] v, float[3, N] u) => (float[B, 3] y, float[B, N] b)",
        "a = MatMul(x, v)  y = Relu(a)  w = Neg(u)  b = MatMul(x, w)",
    )
    assert rewrite(model, SIBLINGS, B=2, N=4).fired == ["r"]
    assert ops(model.graph).count("MatMul") == 1


def test_a_rewrite_that_would_close_a_cycle_is_refused():
    model = model_from(
        "(float[3, 3] x, float[3, 3] v) => (float[3, 3] b)", "a = MatMul(x, v)  w = Relu(a)  b = MatMul(x, w)"
    )
    outcome = rewrite(model, SIBLINGS)
    assert not outcome.fired and "would depend on" in outcome.near_misses[0].reason


@pytest.mark.parametrize("outputs", ["y", "y, mean, inverse"])
def test_a_node_with_optional_operands_and_outputs_decomposes(outputs):
    statistics = ", float[B, 1] mean, float[B, 1] inverse" if "," in outputs else ""
    model = model_from(
        f"(float[B, 6] x, float[6] g) => (float[B, 6] y {statistics})",
        f"{outputs} = LayerNormalization<epsilon=0.01>(x, g)",
    )
    rules = rule(
        {"y, mean, inverse": "LayerNormalization(x, g, optional(b), axis=axis, epsilon=eps)"},
        {
            "axes": "range(axis, rank(x))",
            "m": "ReduceMean(x, axes)",
            "centred": "Sub(x, m)",
            "i": "Reciprocal(Sqrt(Add(ReduceMean(Mul(centred, centred), axes), eps)))",
            "mean, inverse": "m, i",
            "y": "maybe(Add(Mul(Mul(centred, i), g), b))",
        },
        {"x, g, b": "T"},
    )
    assert rewrite(model, rules, B=3).fired == ["r"]
    assert all(value.dtype and None not in value.shape.dims for node in model.graph for value in node.outputs)


def test_symbolic_sizes_are_computed_when_the_graph_runs():
    model = model_from("(float[B, S, 4] x) => (float[B, S, 4] y)", "y = Relu(x)")
    rules = rule("Relu(x)", "Reshape(Max(Reshape(x, [2 * B * S, 2]), 0), shape(x))", {"x": "T[B, S, 4]"})
    assert rewrite(model, rules, B=2, S=3).fired == ["r"]
    assert next(node for node in model.graph if node.op_type == "Max").outputs[0].shape == ["2*B*S", 2]


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("A == B", True),
        ("A + 1 > B and (2 * A) // 2 == B", True),
        ("A == C", False),
        ("A != C", False),
        ("not A > 5", False),
        ("A > 5 or D == 8", True),
        ("not same(A, C) and not is_static(x)", True),
        ("D % 4 == 0 and rank(x) == 5 and T == float32", True),
        ("U == U", False),
        ("1 / (D - 8) > 0", False),
    ],
)
def test_a_condition_must_be_provable(condition, holds):
    model = model_from("(float[n, n, m, 8, ?] x) => (float[n, n, m, 8, ?] y)", "y = Neg(x)", infer=False)
    rules = rule("Neg(x)", "Mul(x, -1)", {"x": "T[A, B, C, D, U]"}, where=[condition])
    assert bool(apply_rules(model, rules).fired) == holds


@pytest.mark.parametrize(
    ("dtype", "number", "pattern", "fires"),
    [
        ("FLOAT", 2**0.5, "sqrt(2)", True),
        ("BFLOAT16", 2**0.5, "sqrt(2)", True),
        ("FLOAT", 1.4142, "sqrt(2)", False),
        ("FLOAT", 1.4142, "near(sqrt(2), 1e-4)", True),
        ("FLOAT", 1.41, "near(sqrt(2), 1e-4)", False),
        ("FLOAT16", 0, "1e-12", False),
        ("INT64", 1, "1.5", False),
        ("FLOAT", float("-inf"), "-inf", True),
        ("FLOAT", 3, "shape(x)[-1]", True),
        ("FLOAT", [[[3]]], "3", False),
    ],
)
def test_constants_match_to_their_dtypes_precision_or_a_tolerance(dtype, number, pattern, fires):
    x = ir.val("x", ir.DataType[dtype], [2, 3])
    constant = ir.val("c", const_value=ir.tensor(number, ir.DataType[dtype]))
    node = ir.node("Mul", [constant, x])
    graph = ir.Graph([x], node.outputs, nodes=[node], initializers=[constant])
    assert bool(apply_rules(graph, rule(f"Mul(x, {pattern})", "Neg(x)")).fired) == fires


@pytest.mark.parametrize(
    ("pattern", "fires"),
    [
        ("[-1], keepdims=0", True),
        ("[1], **_", True),
        ("[-1]", False),
        ("[0], keepdims=_", False),
        ("*rest, **kw", True),
    ],
)
def test_attributes_and_axes(pattern, fires):
    model = model_from("(float[2, 3] x) => (float[2] y) <int64[1] a = {1}>", "y = ReduceSum<keepdims=0>(x, a)")
    assert bool(rewrite(model, rule(f"ReduceSum(x, {pattern})", "Einsum(x, equation='ij->i')")).fired) == fires


def test_a_replacement_of_another_type_is_refused_and_leaves_no_trace():
    model = model_from(X, "y = Neg(x)")
    outcome = apply_rules(model, rule("Neg(x)", "Transpose(x)"))
    assert "would be FLOAT[3,2], not FLOAT[2,3]" in outcome.near_misses[0].reason
    assert len(model.graph.inputs[0].uses()) == 1


@pytest.mark.parametrize("back", ["Neg(x)", "Neg(Neg(Neg(x)))"])
def test_rules_that_undo_each_other_are_named(back):
    rules = rule("Neg(x)", "Mul(x, -1)", name="there") + rule("Mul(x, -1)", back, name="back")
    rules += rule("Abs(x)", "Neg(x)", name="bystander")
    with pytest.raises(RuleError, match=r"undo each other.*: back, there\.$"):
        apply_rules(model_from(X, "y = Abs(x)"), rules)


def test_a_long_chain_of_rewrites_is_not_taken_for_a_loop():
    steps = " ".join(f"t{i + 1} = Transpose<perm=[1, 2, 0]>(t{i})" for i in range(301))
    model = model_from("(float[2, 3, 4] t0) => (float[3, 4, 2] t301)", steps)
    rules = rule("Transpose(Transpose(x, perm=a), perm=b)", "Transpose(x, perm=take(a, b))")
    assert len(rewrite(model, rules).fired) == 300
