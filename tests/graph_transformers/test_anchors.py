import pytest

from graph_transformers import RuleError, apply_rules
from graph_transformers.rule_files import parse_rules
from onnx_text import model_from, ops, rewrite

TEXT = """
[product_and_sum]
anchor = "product"
inputs."a, b, c" = "T[_, _]"
match.product = "MatMul(a, b)"
match.y = "maybe(Add(product, c))"
replace.y = "Gemm(a, b, c)"
"""
X = "(float[3, 3] x) => (float[3, 3] y)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Neg(x)  p = MatMul(x, x)  e = Exp(x)  s = Add(c, p)  y = Mul(s, e)", "Neg Gemm Exp Mul"),
        ("p = MatMul(x, x)  c = Neg(x)  y = Add(p, c)", "Gemm Neg Add"),  # the term comes too late
        ("p = MatMul(x, x)  s = Add(p, x)  y = Mul(s, p)", "Gemm Add Mul"),  # the product is needed too
        ("p = MatMul(x, x)  y = Add(p, p)", "Gemm Add"),
        ("p = MatMul(x, x)  q = MatMul(p, x)  r = MatMul(x, p)  y = Add(q, r)", "Gemm Gemm Gemm"),
    ],
)
def test_the_longest_match_that_moves_nothing_takes_the_anchors_place(body, expected):
    rewrite(model := model_from(X, body), parse_rules(TEXT))
    assert ops(model.graph) == expected.split()


@pytest.mark.parametrize(
    ("body", "fired"),
    [
        ("n = Neg(x)  e = Exp(n)  a = Abs(n)  y = Add(e, a)", ["both"]),
        ("n = Neg(x)  a = Abs(n)  e = Exp(n)  y = Add(e, a)", []),
    ],
)
def test_a_value_that_is_read_before_the_anchor_is_not_replaced(body, fired):
    rules = parse_rules("""
        [both]
        anchor = "e"
        inputs.x = "any"
        match = { n = "Neg(x)", e = "Exp(n)" }
        replace = { n = "Mul(x, -1)", e = "Exp(n)" }
    """)
    outcome = apply_rules(model_from(X, body), rules)
    assert outcome.fired == fired
    assert fired or "`n` is read before the Exp" in str(outcome.near_misses[0])


def test_an_anchor_names_a_matched_value():
    with pytest.raises(RuleError, match=r"product_and_sum\.anchor: unknown name 'prodcut'; did you mean 'product'"):
        parse_rules(TEXT.replace('"product"', '"prodcut"'))
