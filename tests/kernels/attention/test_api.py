"""The public functions: which back end answers, dropout, layouts, memory and bad input."""

import math
import subprocess
import sys

import pytest
import torch

from ortmodule_kernels import attention, buffers, choice, rng, toolchain
from ortmodule_kernels.attention import Options, cpp, dispatch, flash_kernels  # noqa: F401
from ortmodule_kernels.attention.problem import Problem
from triton_targets import interpreting

from .cases import CASES, LOWEST, SEED, Case, assert_close, mask_in_use, through_api, truth

UNFUSED = {"use_flash": False, "use_efficient": False}


def answered_by(case, dtype=torch.float32, device="cpu"):
    """Checks the results, and gives the back ends of forward and backward."""
    tensors = case.tensors(dtype, device)
    with choice.recording() as used:
        results = through_api(*tensors, case.options, case.learned)
    assert_close(results, truth(*tensors, case.options), dtype)
    if case.learned:
        assert (results[4].shape, results[4].dtype) == (tensors[3].shape, tensors[3].dtype)
    return [name for operator, name in used if operator == "attention"]


@pytest.fixture
def untimed():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["everything", "bias by key", "dropout", "one of everything"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpp_kernel_passes_its_trial(name, dtype, untimed):
    assert answered_by(CASES[name], dtype) == ["cpp", "cpp"]


def test_a_trial_on_a_corner_that_is_all_padding_still_decides(untimed):
    q = torch.randn(1, 1, 300, 9)
    with choice.recording() as used:
        attention.forward(q, q, q, None, torch.arange(300) > 280, 0, Options())
    assert used == [("attention", "cpp")]


def test_a_wrong_kernel_is_not_chosen(monkeypatch, tmp_path, untimed):
    right = cpp.backward
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpp, "backward", lambda problem, grad, *rest: right(problem, grad * 1.01, *rest))
    assert answered_by(Case(D=3, E=3)) == ["efficient", "efficient"]


def test_with_no_compiler_plain_torch_draws_the_same_mask(monkeypatch):
    def fail(*arguments):
        raise toolchain.Unavailable("no compiler")

    monkeypatch.setattr(cpp, "_entry", fail)
    assert answered_by(Case(Options(dropout=0.2), D=5)) == ["aten", "aten"]


def test_a_long_masked_problem_on_the_cpu_is_left_to_the_kernel_that_skips():
    def is_refused(case):
        problem = Problem.checked(*case.tensors(torch.float32)[:5], 0, case.options)
        return dispatch._refusal("efficient", problem, False, None) is not None

    assert is_refused(Case(M=9, N=600, keep="B1MN")) and is_refused(Case(Options(window=9), N=600))
    assert not is_refused(Case(M=9, N=600, keep="B11N")) and not is_refused(Case(keep="B1MN"))


@pytest.mark.parametrize("switches", [{}, {"use_flash": True}, UNFUSED], ids=str)
def test_gradients_go_into_a_stack_laid_out_like_the_projection(switches, threads):
    options, projection = Options(dropout=0.1, **switches), torch.randn(1, 70, 3, 2, 8).permute(2, 0, 3, 1, 4)
    (q, k, v), grad = projection, torch.randn(1, 2, 70, 8)
    stack = attention.empty_stack(q, k)
    with interpreting():
        out, stats = attention.forward(q, k, v, None, None, SEED, options)
        attention.backward(grad, q, k, v, None, None, out, stats, SEED, options, stack=stack)
    assert stack.permute(1, 3, 0, 2, 4).is_contiguous()
    assert_close((out, *stack), truth(q, k, v, None, None, grad, options), torch.float32)
    with pytest.raises(ValueError, match="empty_stack"):
        attention.backward(grad, q, k, v, None, None, out, stats, SEED, options, stack=stack[..., :4])


def test_switches(untimed):
    case = CASES["grouped"]
    assert answered_by(case.but(use_efficient=True)) == ["efficient"] * 2
    assert answered_by(case.but(use_efficient=False)) == ["cpp"] * 2
    assert answered_by(case.but(**UNFUSED)) == ["aten"] * 2
    assert answered_by(case, torch.float64) == ["aten"] * 2
    with interpreting():
        assert answered_by(case.but(use_flash=True, use_efficient=True)) == ["flash"] * 2
        assert answered_by(case.but(use_efficient=False)) == ["cpp"] * 2


@pytest.mark.parametrize(
    ("case", "reason", "instead"),
    [
        (Case(Options(use_flash=True)), "flash attention .* needs a GPU", "aten"),
        (Case(Options(use_flash=True, use_efficient=True)), "flash attention .* needs a GPU", "efficient"),
        (Case(Options(use_efficient=True, dropout=0.1)), "efficient attention .* no dropout", "aten"),
        (Case(Options(use_efficient=True, softcap=3.0)), "no soft capping", "aten"),
        (Case(Options(use_efficient=True), bias="MN", learned=True), "no gradient for the bias", "aten"),
    ],
)
def test_a_forced_back_end_that_cannot_run_says_why(case, reason, instead):
    with pytest.warns(UserWarning, match=reason):
        assert answered_by(case)[-1] == instead


@pytest.mark.sweep
def test_triton_interpret_runs_forced_flash_on_the_cpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    script = """
import torch
from ortmodule_kernels import attention, choice
q = torch.randn(1, 2, 9, 8)
with choice.recording() as used:
    out, _ = attention.forward(q, q, q, None, None, 0, attention.Options(use_flash=True))
assert used == [("attention", "flash")]
torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def assert_independent(a, b):
    correlation = torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1]
    assert abs(correlation) < 4.5 / math.sqrt(a.numel())


def assert_random(options, device="cpu"):
    mask, in_backward = mask_in_use(options, SEED, device)
    assert torch.equal(mask, in_backward)
    rate = options.dropout
    assert abs(1 - mask.double().mean() - rate) < 4.5 * math.sqrt(rate * (1 - rate) / mask.numel())
    for dim in range(4):
        assert_independent(mask.narrow(dim, 1, mask.shape[dim] - 1), mask.narrow(dim, 0, mask.shape[dim] - 1))
    assert_independent(mask, mask_in_use(options, SEED + 1, device)[0])
    return mask


@pytest.mark.parametrize("switches", [{}, UNFUSED, {"use_flash": True}], ids=["cpp", "aten", "flash"])
def test_dropout_has_its_rate_is_independent_and_is_the_same_everywhere(switches, request, untimed):
    with interpreting(), choice.recording() as used:
        mask = assert_random(Options(dropout=0.3, **switches))
    assert set(used) == {("attention", request.node.callspec.id)}
    assert torch.equal(mask, rng.keep_mask(SEED, mask.shape, 0.3, "cpu"))


def test_dropping_everything_gives_zeros():
    assert not any(x.any() for x in through_api(*Case().tensors(torch.float32), Options(dropout=1.0))[:4])


@pytest.mark.gpu
@pytest.mark.parametrize("switch", ["use_flash", "use_efficient"])
def test_dropout_on_cuda(switch):
    case = Case(Options(dropout=0.3, **{switch: True}), M=96, N=64, D=16, E=96)
    tensors, state = case.tensors(torch.float32, "cuda"), torch.cuda.get_rng_state()
    expected = truth(*tensors, case.options, survivors=assert_random(case.options, "cuda"))
    assert_close(through_api(*tensors, case.options), expected, torch.float32)
    assert_close([attention.differentiable(*tensors[:5], SEED, case.options)], expected, torch.float32)
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
def test_a_fused_back_end_passes_its_trial_on_cuda(untimed):
    assert "aten" not in answered_by(CASES["grouped"], torch.bfloat16, "cuda")
    assert answered_by(CASES["grouped"].but(use_efficient=False), torch.bfloat16, "cuda") == ["flash", "flash"]


@pytest.mark.gpu
def test_a_cuda_graph_reads_its_seed_at_each_replay():
    case, seed, graph = CASES["dropout"], torch.tensor(1, device="cuda"), torch.cuda.CUDAGraph()
    tensors = case.tensors(torch.float16, "cuda")
    through_api(*tensors, case.options, seed=seed)
    with torch.cuda.graph(graph):
        results = through_api(*tensors, case.options, seed=seed)
    seed.fill_(SEED)
    graph.replay()
    assert_close(results, truth(*tensors, case.options), torch.float16)


def test_a_reference_that_multiplies_in_tf32_rejects_no_right_kernel(own_cache, untimed, monkeypatch):
    def rounded(x):
        return x.half().float() if x.dtype == torch.float32 else x

    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.matmul(rounded(a), rounded(b)))
    assert answered_by(Case(D=11, E=11)) == ["cpp", "cpp"]


@pytest.mark.parametrize("name", ["everything", "empty rows, zero", "empty rows, NaN", "additive empty rows, lowest"])
def test_the_differentiable_form_agrees(name):
    case = CASES[name]
    q, k, v, bias, keep, grad = tensors = case.tensors(torch.float64)
    leaves = [x.requires_grad_() for x in (q, k, v, bias) if x is not None]
    out = attention.differentiable(q, k, v, bias, keep, SEED, case.options)
    assert_close((out, *torch.autograd.grad(out, leaves, grad)), truth(*tensors, case.options), torch.float64)


def test_the_differentiable_form_has_second_derivatives():
    case = Case(Options(dropout=0.2, softcap=2.0), B=1, G=1, M=4, N=3, D=2, E=2, keep="MN", empty_rows=True)
    *leaves, _, keep, _ = case.tensors(torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda *qkv: attention.differentiable(*qkv, None, keep, SEED, case.options),
        [x.requires_grad_() for x in leaves],
    )


@pytest.mark.parametrize("switches", [{}, UNFUSED, {"use_flash": True}, {"use_efficient": True}], ids=str)
def test_any_strides_and_any_autocast(switches, untimed):
    q = torch.randn(2, 2, 8, 13).mT
    k, v = (
        torch.randn(1, 2, 30, 17)[:, :, ::2, 1::2].expand(2, -1, -1, -1),
        torch.randn(2, 2, 15, 1).expand(-1, -1, -1, 8),
    )
    bias, keep = torch.randn(15, 13, 2).permute(2, 1, 0), (torch.arange(15) % 4 < 3).expand(2, 2, 13, 15)
    tensors, options = (q, k, v, bias, keep, torch.ones(()).expand(2, 2, 13, 8)), Options(**switches)
    with interpreting(), torch.autocast("cpu"):
        results = through_api(*tensors, options)
    assert_close(results, truth(*tensors, options), torch.float32)


@pytest.mark.parametrize("name", ["plain", "one key head"])
def test_merging_the_heads_of_results_copies_nothing(name, untimed):
    case = CASES[name]
    assert all(x.transpose(1, 2).is_contiguous() for x in through_api(*case.tensors(torch.float32), case.options)[:4])


@pytest.mark.parametrize("sizes", [{"B": 0}, {"M": 0}, {"N": 0}, {"E": 0}], ids=str)
def test_empty_tensors(sizes):
    tensors = Case(**sizes).tensors(torch.float32)
    for got, wanted in zip(through_api(*tensors, Options()), truth(*tensors, Options())):
        assert torch.equal(got, wanted.float())


@pytest.mark.parametrize(
    ("dtype", "low"), [(torch.float16, -65504.0), (torch.bfloat16, -1e4), (torch.bfloat16, LOWEST)]
)
@pytest.mark.parametrize("switches", [{}, {"use_efficient": True}], ids=str)
def test_a_half_precision_bias_drowns_scores_as_in_eager(dtype, low, switches):
    q, k, v, bias, _, grad = Case(bias="B1MN", padding=low, empty_rows=True).tensors(dtype)
    leaves, bias = [x.clone().requires_grad_() for x in (q, k, v)], bias.to(dtype)
    weights = (leaves[0] @ leaves[1].mT * 0.2 + bias).softmax(-1)
    assert weights[0, 0, -1].unique().numel() == 1
    out = weights @ leaves[2]
    expected = [x.detach().double() for x in (out, *torch.autograd.grad(out, leaves, grad))]
    assert_close(through_api(q, k, v, bias, None, grad, Options(0.2, nan_rows=True, **switches)), expected, dtype)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_score_spoils_its_row_and_no_other(bad, untimed):
    q, k, v, bias, _, _ = Case(bias="BHMN").tensors(torch.float32)
    bias[0, 0, 3, 65] = bad
    out, _ = attention.forward(q, k, v, bias, None, 0, Options())
    assert out[0, 0, 3].isnan().all() and out.isnan().sum() == out.shape[3]


def test_the_cpp_kernels_memory_grows_linearly(monkeypatch, untimed):
    def allocated(length):
        case = Case(Options(causal=True, window=64, dropout=0.1), B=1, M=length, N=length)
        tensors = case.tensors(torch.float32)
        through_api(*tensors, case.options)
        with monkeypatch.context() as patch, torch.profiler.profile(profile_memory=True) as profile:
            patch.setattr(buffers, "MIN_BYTES", math.inf)  # the profiler cannot see the arena
            through_api(*tensors, case.options)
        sizes = [event.self_cpu_memory_usage for event in profile.events()]
        return sum(size for size in sizes if size > 0)

    assert 5 < allocated(10240) / allocated(1024) <= 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.ones(1, 3, 5, 8), "v": torch.ones(1, 3, 5, 8)}, "G dividing H"),
        ({"v": torch.ones(1, 4, 6, 8)}, r"got \[1, 4, 5, 8\], \[1, 4, 5, 8\], \[1, 4, 6, 8\]"),
        ({"k": torch.ones(1, 4, 5, 8).half()}, "one floating dtype"),
        ({"bias": torch.ones(5, 4)}, "bias of shape .* does not broadcast"),
        ({"keep": torch.ones(5)}, "keep must be boolean"),
        ({"bias": torch.ones(5, device="meta")}, "one device"),
        ({"grad_out": torch.ones(1, 4, 4, 8)}, "grad_out"),
        ({"out": torch.ones(1, 4, 5, 8).half()}, " out "),
        ({"stats": torch.ones(1, 4, 5)}, "stats"),
    ],
)
def test_bad_tensors(change, message):
    tensors = dict.fromkeys(["grad_out", "q", "k", "v", "out"], torch.ones(1, 4, 5, 8))
    arguments = {**tensors, "bias": None, "keep": None, "stats": torch.ones(1, 4, 5, 2), **change}
    with pytest.raises((ValueError, TypeError), match=message):
        attention.backward(**arguments, seed=0, options=Options())


@pytest.mark.parametrize("bad", [{"dropout": 1.5}, {"window": 0}, {"softcap": 0.0}, {"fill": math.nan}], ids=str)
def test_bad_options(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Options(**bad)
