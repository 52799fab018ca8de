import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graph_transformers import RuleError, apply_rules, builtin_rules, load_rules
from graph_transformers.rule_files import MAX_FILE_BYTES, builtin_names, parse_rules
from onnx_text import model_from

GOOD = """[swish]
where = ["rank(x) > 0"]
[swish.inputs]
x = "T"
[swish.match]
y = "Mul(x, Sigmoid(x))"
[swish.replace]
y = "Div(x, Add(Exp(Neg(x)), 1))"
"""


def swish():
    return model_from("(float[2] x) => (float[2] y)", "s = Sigmoid(x)  y = Mul(s, x)")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Sigmoid", "Sigmod", "swish.match.y: unknown operator of opset 23 'Sigmod'; did you mean 'Sigmoid'"),
        ("Sigmoid(x)", "Sigmoid(z)", "swish.match.y: unknown name 'z'"),
        ("Sigmoid(x)", "sigmoid(x)", "swish.match.y: unknown function 'sigmoid'; did you mean 'Sigmoid'"),
        ("Sigmoid(x)", "Softmax(x, axes=1)", "swish.match.y: unknown attribute of Softmax 'axes'; did you mean 'axis'"),
        ("Sigmoid(x)", "Sigmoid(x, x)", "swish.match.y: Sigmoid takes (X), not 2 operands"),
        ("Sigmoid(x)", "x * 2", "swish.match.y: arithmetic is for numbers"),
        ("Sigmoid(x)", "Sigmoid(x", "swish.match.y: cannot read"),
        ("Sigmoid(x)", "Neg(" * 40 + "x" + ")" * 40, "swish.match.y: an expression may nest at most 32 deep"),
        ("Mul(x, Sigmoid(x))", "maybe(Neg(x))", "swish.match.y: this line must end in an operator"),
        ("where", "when", "swish.when: unknown key 'when'; did you mean 'where'"),
        ('["rank(x) > 0"]', '"rank(x) > 0"', "swish.where: expected a list"),
        ("rank(x)", "x.shape", "swish.where[0]: x.shape: values have no fields"),
        ("rank(x)", "open('f')", "swish.where[0]: unknown function 'open'"),
        ("rank(x)", "[i for i in x]", "swish.where[0]: '[i for i in x] > 0' uses Python syntax (ListComp)"),
        ('"T"', '"flaot32"', "swish.inputs.x: unknown type 'flaot32'; did you mean 'float32'"),
        ('"T"', "3", "swish.inputs.x: expected an expression in quotes"),
        ('x = "T"', 'x = "T"\nw = "T"', "swish.inputs.w: no line of `match` reads this input"),
        ('y = "Div', 'out = "Div', "swish.replace.out: unknown matched value 'out'"),
        ("[swish.replace]", "[swish.replace", "not valid TOML"),
        (GOOD, "", "there is no rule"),
    ],
)
def test_an_error_names_file_key_and_cause(tmp_path, old, new, message):
    path = tmp_path / "bad.toml"
    path.write_text(GOOD.replace(old, new))
    with pytest.raises(RuleError) as caught:
        load_rules(path)
    assert str(caught.value).startswith(f"{path}: {message}")


def test_a_fault_that_shows_only_on_a_graph_names_its_place_too():
    with pytest.raises(RuleError, match=r"mine.toml: swish.where\[0\]: "):
        apply_rules(swish(), parse_rules(GOOD.replace("rank(x)", "rank(x, x)"), "mine.toml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(tmp_path, encoding):
    (tmp_path / "r.toml").write_bytes(GOOD.replace("\n", "\r\n").encode(encoding))
    assert apply_rules(swish(), load_rules([tmp_path])).fired == ["swish"]


def test_missing_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(RuleError, match="No such file"):
        load_rules(tmp_path / "r.toml")
    (tmp_path / "r.toml").write_text(GOOD + "#" * MAX_FILE_BYTES)
    with pytest.raises(RuleError, match="at most"):
        load_rules(tmp_path / "r.toml")


@pytest.mark.parametrize("name", builtin_names())
def test_the_built_in_rules_load(name):
    assert builtin_rules(name)


WORDS = ["x", "y", "T", "_", "1", "-1", "0.5", "None", "...", "'a'", "inf", "float32", "[]", "True", "1e999"]
FORMS = [
    *("Neg({})", "Mul({}, {})", "Softmax({}, axis={})", "Cast({}, to={})", "my.Op(*{}, **{})", "Reshape({}, {})"),
    *("maybe({})", "optional({})", "either({}, {})", "near({}, {})", "const({}, {})", "typed({}, {})", "present({})"),
    *("shape({})", "range({})", "dtype({})", "[{}, *{}]", "{}[{}]", "({} ** {})", "({} / {})", "({} in {})", "-{}"),
]
EXPRESSIONS = st.recursive(
    st.sampled_from(WORDS), lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner), max_leaves=5
)


@settings(max_examples=400)
@given(st.sampled_from(["rank(x) > 0", '"T"', "Sigmoid(x)", "Div(x, Add(Exp(Neg(x)), 1))", "Neg(x)"]), EXPRESSIONS)
def test_any_expression_works_or_gives_a_rule_error(old, new):
    with contextlib.suppress(RuleError):
        apply_rules(swish(), parse_rules(GOOD.replace(old, f'"{new}"' if old == '"T"' else new)))
