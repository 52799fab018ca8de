"""Every back end against float64, in output and every gradient."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ortmodule_kernels.attention import Options, cpp, flash_kernels, flash_tiles, reference  # noqa: F401
from ortmodule_kernels.attention.dispatch import BACK_ENDS
from ortmodule_kernels.attention.flash import _find_ranges
from ortmodule_kernels.attention.problem import Problem
from triton_targets import interpreting

from .cases import CASES, LOWEST, SEED, Case, assert_close, check, truth

efficient, flash = BACK_ENDS["efficient"], BACK_ENDS["flash"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# NumPy, under Triton's interpreter, remarks on the infinities and NaNs that the cases ask for.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def takes(case, device="cpu", dtype=torch.float32, back_end=efficient):
    problem = Problem.checked(*case.tensors(dtype, device)[:5], 0, case.options)
    return back_end.refusal(problem, case.learned) is None


@every_case
def test_plain_torch(case, monkeypatch):
    monkeypatch.setitem(reference.SCORES_PER_BLOCK, "cpu", 1)
    check(reference, case, torch.float32)


@every_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cpp(case, dtype, threads):
    check(cpp, case, dtype)


def test_cpp_on_a_long_sequence():
    check(cpp, Case(Options(causal=True, dropout=0.1), B=1, H=1, G=1, M=601, N=601), torch.float32)


@pytest.mark.parametrize("threads", [4, 14], indirect=True)
@pytest.mark.parametrize("bias", ["1HMN", "11MN", "B1MN", "BHMN", "1H1N", None])
def test_cpp_shares_few_heads_among_many_threads(bias, threads):
    check(cpp, Case(B=5, H=3, G=1, M=130, N=49, bias=bias, learned=bias is not None), torch.float32)


@pytest.mark.parametrize("hidden_by", ["keep", "bias", "window"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_cpp_does_not_touch_the_values_of_other_documents(hidden_by, dtype):
    """The middle one has NaN for values, and shares a tile with each of the others."""
    q, k, v, _, _, grad = Case(B=1, M=200, N=200).tensors(dtype)
    document = torch.bucketize(torch.arange(200), torch.tensor([48, 144]), right=True)
    same, outer, spoilt = document[:, None] == document, document != 1, document == 1
    masks, options = (None, same), Options(causal=True, dropout=0.1)
    if hidden_by == "bias":
        masks = torch.zeros(200, 200, dtype=dtype).masked_fill(~same, LOWEST), None
    if hidden_by == "window":
        masks, options = (None, None), Options(window=17)
        spoilt = (torch.arange(200) >= 80) & (torch.arange(200) < 112)
    expected = truth(q, k, v, *masks, grad, options)
    v[:, :, spoilt] = math.nan
    problem = Problem.checked(q, k, v, *masks, SEED, options)
    out, stats = cpp.forward(problem)
    dq = cpp.backward(problem, grad, out, stats, False)[0]
    assert_close([x[:, :, outer] for x in (out, dq)], [x[:, :, outer] for x in expected[:2]], dtype)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if takes(case)])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_efficient_on_the_cpu(name, dtype):
    check(efficient, CASES[name], dtype)


@every_case
def test_flash_interpreted(case):
    with interpreting():
        check(flash, case, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_flash_interpreted_in_half_precision(dtype):
    with interpreting():
        check(flash, replace(CASES["everything"], B=1, H=2, G=1), dtype)


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_flash_finds_the_open_tiles_of_packed_sequences(fill, monkeypatch):
    """Blocks that see a run of keys whole, one with a hole in it, and none at all. The seed is read from memory."""
    monkeypatch.setitem(flash_tiles._ANY, 128, [(flash_tiles.Tiles(32, 16, 4, 1),) * 2])
    case = Case(Options(fill=fill, dropout=0.2, causal=True), B=1, H=1, G=1, M=150, N=150, D=8, E=8)
    q, k, v, _, _, grad = case.tensors(torch.float32)
    sequence = torch.arange(150) >= 7
    keep = (sequence[:, None] == sequence) & (torch.arange(150) < 128)[:, None]
    keep[100, 40] = False
    problem = Problem.checked(q, k, v, None, keep, 0, case.options)._replace(seed=torch.tensor(SEED))
    with interpreting():
        out, stats = flash.forward(problem)
        gradients = flash.backward(problem, grad, out, stats, False)
        ((ranges, *_),) = _find_ranges(problem, flash_tiles.Tiles(32, 16, 4, 1), sides=1)
    assert ranges[0, 0, 2:].tolist() == [[7, 7, 150, 150], [7, 7, 0, 150], [150, 150, 0, 0]]
    assert_close((out, *gradients), truth(q, k, v, None, keep, grad, case.options), torch.float32)


@pytest.mark.parametrize("hidden", [-math.inf, LOWEST])
def test_flash_does_not_touch_the_documents_that_a_bias_hides(hidden, monkeypatch):
    monkeypatch.setitem(flash_tiles._ANY, 128, [(flash_tiles.Tiles(32, 16, 4, 1),) * 2])
    q, k, v, _, _, grad = Case(B=1, H=1, G=1, M=96, N=96, D=8, E=8).tensors(torch.float32)
    document = torch.arange(96) // 32
    bias, outer = torch.randn(96, 96).masked_fill(document[:, None] != document, hidden), document != 1
    expected = truth(q, k, v, bias, None, grad, Options())
    v[:, :, ~outer] = math.nan
    problem = Problem.checked(q, k, v, bias, None, 0, Options())
    with interpreting():
        out, stats = flash.forward(problem)
        results = out, *flash.backward(problem, grad, out, stats, False)[:3]
    assert_close([x[:, :, outer] for x in results], [x[:, :, outer] for x in expected[:4]], torch.float32)


def test_grouped_heads_share_the_nan_of_an_empty_row():
    case = Case(Options(nan_rows=True), H=4, M=9, N=9, bias="BHMN", padding=-math.inf, empty_rows=True)
    check(efficient, case, torch.float32)


@pytest.mark.parametrize("name", ["grouped", "empty rows, filled", "empty rows, NaN", "additive empty rows, lowest"])
@pytest.mark.parametrize(("first", "second"), [(efficient, cpp), (cpp, efficient), (efficient, reference)])
def test_one_back_end_can_finish_what_another_began(name, first, second):
    check(first, CASES[name], torch.float32, backward_by=second)


@st.composite
def any_case(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    def mask_shape():
        return draw(st.none() | st.tuples(*(st.sampled_from([letter, "1"]) for letter in "BHMN")).map("".join))

    options = Options(
        dropout=one_of(0.0, 0.25),
        causal=one_of(False, True),
        window=one_of(None, 1, 30, 70),
        softcap=one_of(None, 2.0),
        fill=one_of(-math.inf, LOWEST, -1e9, -2.0),
        nan_rows=one_of(False, True),
    )
    G, bias = one_of(1, 2, 3), mask_shape()
    lengths, sizes = st.integers(1, 140), st.integers(1, 70)
    return Case(
        options, one_of(1, 2), G * one_of(1, 2), G, draw(lengths), draw(lengths), draw(sizes), draw(sizes),
        bias, mask_shape(), padding=bias and one_of(None, -math.inf, LOWEST), empty_rows=one_of(False, True),
        learned="N" in (bias or "") and one_of(False, True),  # softmax ignores a bias that all keys share
    )  # fmt: skip


@settings(max_examples=150)
@given(any_case(), st.sampled_from(DTYPES[:2]))
def test_cpu_kernels_on_any_case(case, dtype):
    check(cpp, case, dtype)
    if takes(case):
        check(efficient, case, dtype)


@pytest.mark.sweep
@settings(max_examples=100)
@given(any_case(), st.sampled_from(DTYPES))
def test_flash_interpreted_on_any_case(case, dtype):
    with interpreting():
        check(flash, case, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    # Each pair compiles three kernels, and the whole check has minutes.
    [("everything", dtype) for dtype in DTYPES]
    + [(name, torch.bfloat16) for name in ("cross", "large heads", "grouped", "empty rows, NaN")],
    ids=str,
)
def test_flash_on_cuda(name, dtype):
    check(flash, CASES[name], dtype, "cuda")


@pytest.mark.gpu
@every_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["efficient", "cudnn", "cudnn_masked", "aten_flash"])
def test_libraries_on_cuda(name, case, dtype):
    if case.options.dropout or not takes(case, "cuda", dtype, BACK_ENDS[name]):
        pytest.skip("refused, or checked against its own dropout mask elsewhere")
    check(BACK_ENDS[name], case, dtype, "cuda")
