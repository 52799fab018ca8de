"""A mask is taken for a band only if it is one. onnxruntime runs the graph before and after."""

import itertools

import pytest

from graph_transformers import builtin_rules
from graph_transformers.passes import remove_dead_nodes
from onnx_text import model_from, ops, rewrite


def masked_attention(mask, fill="-inf", keys="S"):
    """`mask` computes `keep` from the query indices i, the key indices j and a matrix of `ones`."""
    return model_from(
        f"""(float[2, S, 4] q, float[2, {keys}, 4] k, bool[2, 1, {keys}] pad) => (float[2, S, 4] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 minus2 = {{-2}}, int64[1] last = {{-1}},
         bool yes = {{1}}, float fill = {{{fill}}}, int64[S] rows, int64[{keys}] j, bool[S, {keys}] ones>""",
        f"""m = Shape<start=1, end=2>(q)  n = Shape<start=1, end=2>(k)  size = Concat<axis=0>(m, n)
        m0 = Squeeze(m)  n0 = Squeeze(n)  ones = Expand(yes, size)
        rows = Range(zero, m0, one)  i = Unsqueeze(rows, last)  j = Range(zero, n0, one)
        {mask}
        kt = Transpose<perm=[0, 2, 1]>(k)  s = MatMul(q, kt)  x = Where(keep, s, fill)  p = Softmax(x)
        y = MatMul(p, k)""",
    )


def fuse(model):
    remove_dead_nodes(model.graph)
    assert "attention" in rewrite(model, builtin_rules("attention"), S=7, N=4).fired
    (node,) = (node for node in model.graph if node.op_type == "Attention")
    return node.attributes.get_int("causal", 0), node.attributes.get_int("window"), len(node.inputs) == 5


@pytest.mark.parametrize(
    ("mask", "causal", "window", "tensor"),
    [
        ("keep = Trilu<upper=0>(ones)", 1, None, False),
        ("u = Trilu(ones, one)  keep = Not(u)", 1, None, False),
        ("u = Trilu(ones)  keep = Transpose<perm=[1, 0]>(u)", 1, None, False),
        ("u = Trilu(ones, minus2)  keep = Trilu<upper=0>(u)", 1, 3, False),
        ("keep = LessOrEqual(j, i)", 1, None, False),
        ("d = Sub(i, j)  a = Abs(d)  keep = Less(a, two)", 0, 2, False),
        ("d = Sub(i, two)  a = Greater(j, d)  b = GreaterOrEqual(i, j)  keep = And(a, b)", 1, 2, False),
        ("a = Greater(j, i)  b = Or(a, pad)  keep = Not(b)", 1, None, True),
        ("keep = GreaterOrEqual(i, zero)", 0, None, False),
        ("keep = GreaterOrEqual(i, one)", 0, None, True),
        ("keep = Trilu<upper=0>(ones, one)", 0, None, True),
        ("keep = Less(j, i)", 0, None, True),
        ("keep = GreaterOrEqual(j, i)", 0, None, True),
        ("keep = LessOrEqual(j, rows)", 0, None, True),
        ("d = Add(i, j)  keep = Less(d, two)", 0, None, True),
        ("u = Unsqueeze(j, last)  r = Transpose<perm=[1, 0]>(u)  b = Cast<to=9>(r)  keep = Trilu(b)", 0, None, True),
    ],
)
def test_bands_are_recognised_and_nothing_else(mask, causal, window, tensor):
    model = masked_attention(mask, fill="-1e9")
    assert fuse(model) == (causal, window, tensor)
    assert tensor or not {"Range", "Trilu"} & set(ops(model.graph))


def test_every_comparison_of_shifted_indices_keeps_its_meaning():
    bands = 0
    comparisons = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]
    for compare, shift, wrap in itertools.product(comparisons, ["zero", "one", "minus2"], ["Abs", "Neg"]):
        model = masked_attention(f"d = Sub(j, i)  a = {wrap}(d)  keep = {compare}(a, {shift})", "-1e9", keys="N")
        bands += not fuse(model)[2]
    assert bands >= 8
