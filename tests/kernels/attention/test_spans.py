"""Packed queries and keys, against float64 on the padded problem."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ortmodule_kernels import attention, choice
from ortmodule_kernels.attention import Options, Spans, cpp, flash, flash_kernels, flash_tiles  # noqa: F401
from ortmodule_kernels.attention.problem import Problem
from triton_targets import interpreting

from .cases import LOWEST, SEED, Case, assert_close, truth

PACKED = {
    "self": Case(Options(dropout=0.2), B=4, M=150, N=150),
    "grouped, causal": Case(Options(causal=True), B=3, H=4),
    "window": Case(Options(window=20, softcap=3.0), B=3, M=140, N=140),
    "cross": Case(Options(fill=LOWEST), B=3, M=9, N=131, D=7, E=33),
    "bias by head": Case(Options(dropout=0.1), B=3, bias="1HMN", learned=True),
    "bias by key": Case(B=3, bias="B11N", learned=True),
    "holes": Case(Options(dropout=0.1), B=3, H=4, M=200, N=200, keep="B1MN", bias="B11N", padding=LOWEST),
    "one head": Case(B=2, H=1, G=1, M=300, N=270, bias="11MN", learned=True),
}
QUICK = {("bias by head", "qk"), ("cross", "k"), ("window", "qk")}


class Packing:
    """One side's spans: the first sequence is empty if it may be, and the others start and end anywhere."""

    def __init__(self, batch, length, is_packed, fewest):
        count = torch.randint(1, length + 1, (batch,)) if is_packed else torch.full((batch,), length)
        count[0] = fewest if is_packed else length
        first = (torch.rand(batch) * (length - count + 1)).long()
        self.inside = (torch.arange(length) >= first[:, None]) & (torch.arange(length) < (first + count)[:, None])
        self.spans = Spans(torch.stack([count.cumsum(0) - count, first, count], 1), length) if is_packed else None

    def __call__(self, x):
        return x if self.spans is None else x.transpose(1, 2)[self.inside][None].transpose(1, 2)


def packed_case(case, sides, dtype=torch.float32):
    """The arguments of a packed call, the gradient of its result, and the packed truth."""
    q, k, v, bias, keep, grad = case.tensors(dtype)
    rows, columns = Packing(case.B, case.M, "q" in sides, 0), Packing(case.B, case.N, "k" in sides, 1)
    keep = columns.inside[:, None, None] & (True if keep is None else keep)
    options = case.options
    if options.causal or options.window or case.keep:  # a query may see no key, and must not weigh those left out
        options = replace(options, fill=-math.inf, nan_rows=False) if "k" in sides else options
    options = replace(options, nan_rows=False) if "q" in sides else options  # one left out would still spoil dv
    out, dq, dk, dv, *dbias = truth(q, k, v, bias, keep, grad * rows.inside[:, None, :, None], options)
    arguments = rows(q), columns(k), columns(v), bias, keep, SEED, options
    expected = rows(out), rows(dq), columns(dk), columns(dv), *dbias
    return arguments, {"queries": rows.spans, "keys": columns.spans}, rows(grad), expected


def through_api(arguments, spans, grad, learned=False):
    out, stats = attention.forward(*arguments, **spans)
    return out, *attention.backward(grad, *arguments[:5], out, stats, *arguments[5:], learned, **spans)


@pytest.mark.parametrize("sides", ["q", "k", "qk"])
@pytest.mark.parametrize("case", PACKED.values(), ids=PACKED)
def test_packed_rows_give_what_padded_ones_do(case, sides):
    arguments, spans, grad, expected = packed_case(case, sides)
    assert_close(through_api(arguments, spans, grad, case.learned), expected, torch.float32)


def through(back_end, arguments, spans, grad, learned):
    problem = Problem.checked(*arguments, **spans)
    out, stats = back_end.forward(problem)
    *gradients, dbias = back_end.backward(problem, grad, out, stats, learned)
    return out, *gradients, dbias if dbias is None else dbias.sum_to_size(arguments[3].shape)


@pytest.mark.parametrize("sides", ["q", "k", "qk"])
@pytest.mark.parametrize("case", PACKED.values(), ids=PACKED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpp_kernel_reads_packed_rows_where_they_lie(case, sides, dtype, threads):
    arguments, spans, grad, expected = packed_case(case, sides, dtype)
    assert_close(through(cpp, arguments, spans, grad, case.learned), expected, dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, under the interpreter, remarks on infinities
@pytest.mark.parametrize(
    ("name", "sides"),
    [
        pytest.param(name, sides, marks=() if (name, sides) in QUICK else pytest.mark.sweep)
        for name in PACKED
        for sides in ("q", "k", "qk")
    ],
)
def test_the_triton_kernels_read_packed_rows_where_they_lie(name, sides, monkeypatch):
    monkeypatch.setitem(flash_tiles._ANY, 128, [(flash_tiles.Tiles(32, 16, 4, 1),) * 2])
    arguments, spans, grad, expected = packed_case(PACKED[name], sides)
    with interpreting():
        assert_close(through(flash.Flash(), arguments, spans, grad, PACKED[name].learned), expected, torch.float32)


def check_on_rectangles(back_end, seed, dtype):
    """Masks with large empty regions and some empty rows, under spans that start anywhere."""
    torch.manual_seed(seed)
    pick = random.Random(seed).choice

    def rectangles():
        mask = torch.zeros(case.B, 1, case.M, case.N, dtype=torch.bool)
        for b in [*range(case.B)] * 4:
            rows, columns = (slice(*torch.randint(n + 1, (2,)).sort().values.tolist()) for n in (case.M, case.N))
            mask[b, :, rows, columns] = True
        return mask

    sides, causal = pick(["", "q", "k", "qk"]), pick([False, True])
    hidden, fill = (-math.inf if "k" in sides else pick([-math.inf, low]) for low in (-1e37, -1e9))
    # Where many queries see one key, dropout's gain rounds the saved result, and any back end's dk is off in bfloat16.
    dropout = pick([0.0, 0.2]) * (dtype == torch.float32)
    options = Options(dropout=dropout, causal=causal, window=pick([None, 50]), fill=fill)
    case = Case(options, H=2, G=pick([1, 2]), M=pick([40, 150]), N=pick([70, 150]), D=8, E=8, bias="B1MN", learned=True)
    q, k, v, bias, _, grad = case.tensors(dtype)
    bias, keep = pick([bias, bias.masked_fill(~rectangles(), hidden)]), pick([None, rectangles()])
    case = SimpleNamespace(**vars(case), tensors=lambda _: (q, k, v, bias, keep, grad))
    arguments, spans, grad, expected = packed_case(case, sides, dtype)
    assert_close(through(back_end, arguments, spans, grad, True), expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpp_kernel_skips_no_score_that_counts(dtype, threads):
    for seed in range(40):
        check_on_rectangles(cpp, seed, dtype)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_kernels_skip_no_score_that_counts(monkeypatch):
    monkeypatch.setitem(flash_tiles._ANY, 128, [(flash_tiles.Tiles(32, 32, 4, 1),) * 2])
    with interpreting():
        for seed in range(20):
            check_on_rectangles(flash.Flash(), seed, torch.float32)


def test_a_packed_call_reaches_the_cpp_kernel_without_copies(monkeypatch):
    arguments, spans, grad, expected = packed_case(PACKED["self"], "qk")
    through_api(arguments, spans, grad)  # the trial
    monkeypatch.delattr(Problem, "unpacked")
    with choice.recording() as used:
        assert_close(through_api(arguments, spans, grad), expected, torch.float32)
    assert used == [("attention", "cpp")] * 2


@pytest.mark.parametrize("table", [[[0, 0, 3], [4, 0, 2]], [[0, 3, 3], [3, 0, 3]], [[0, 0, 3], [3, 0, 4]]], ids=str)
def test_a_wrong_table_is_refused(table):
    x, spans = torch.ones(1, 2, 6, 8), Spans(torch.tensor(table), 5)
    with pytest.raises(ValueError, match="end to end"):
        attention.forward(x, x, x, None, None, 0, Options(), queries=spans, keys=spans)


@pytest.mark.parametrize("switches", [{"use_efficient": True}, {"use_efficient": False, "use_flash": False}], ids=str)
def test_back_ends_that_know_no_spans(switches):
    arguments, spans, grad, expected = packed_case(PACKED["grouped, causal"].but(**switches), "qk")
    assert_close(through_api(arguments, spans, grad), expected, torch.float32)


def test_the_differentiable_form_takes_spans():
    arguments, spans, grad, expected = packed_case(PACKED["bias by head"], "qk", torch.float64)
    leaves = [x.requires_grad_() for x in arguments[:4]]
    out = attention.differentiable(*arguments, **spans)
    assert_close((out, *torch.autograd.grad(out, leaves, grad)), expected, torch.float64)


def test_no_rows_at_all():
    x, spans = torch.ones(1, 2, 0, 8), Spans(torch.zeros(3, 3, dtype=torch.int64), 5)
    arguments = x, x, x, torch.ones(2, 5, 5), None, 0, Options()
    *results, dbias = through_api(arguments, {"queries": spans, "keys": spans}, x, learned=True)
    assert [result.shape for result in results] == [x.shape] * 4 and torch.equal(dbias, torch.zeros(2, 5, 5))
