"""The loss's own kernels in Triton, which no test on the CPU reaches otherwise, and what they cost on a GPU."""

import dataclasses
import math

import pytest
import torch

from gpu_stand_ins import cpu_as_gpu
from ortmodule_kernels import cross_entropy
from ortmodule_kernels.cross_entropy import Operands, Options, dispatch, gpu, gpu_kernels  # noqa: F401
from scripts.gpu_rehearsal.device import pretended_gpu
from triton_targets import TARGETS, compiling_for, interpreting

EVERYTHING = Options(smoothing=0.1, scale=0.5, cap=3.0)
CASES = {
    "plain": (Options(), False),
    "everything": (EVERYTHING, True),
    "given logits": (dataclasses.replace(EVERYTHING, has_logits=True, reduction="sum"), True),
    "each row": (Options(reduction="none", smoothing=0.2, skips_rows=False), False),
    "each labelled row": (Options(reduction="none", has_logits=True), False),
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in lanes past a row's end


def operands(options, is_weighted, device="cpu", dtype=torch.float32):
    labels = torch.tensor([3, -100, 69, 0, -100, 41], device=device)
    x, weight, bias = (torch.randn(*shape, device=device) for shape in ((6, 8), (70, 8), (70,)))
    logits = (x @ weight.T + bias * is_weighted) * options.scale
    logits = (options.cap * logits.tanh() if options.cap else logits).to(dtype) if options.has_logits else None
    weights = torch.rand(70, device=device) if is_weighted else None
    return Operands(x.to(dtype), weight, bias if is_weighted else None, labels, weights, logits)


def dloss(loss):
    return torch.arange(2.0, 2 + loss.numel(), device=loss.device).view_as(loss)


def run(given, options):
    loss, *saved = cross_entropy.forward(given, options)
    return [loss, *cross_entropy.backward(dloss(loss), *saved, given, options, [True] * 3)]


def expected(given, options):
    leaves = [x if x is None else x.clone().requires_grad_() for x in given[:3]]
    loss = cross_entropy.reference(Operands(*leaves, *given[3:5], None), options)
    return [loss.detach(), *torch.autograd.grad(loss, [x for x in leaves if x is not None], dloss(loss))]


@pytest.fixture
def on_triton(monkeypatch):
    monkeypatch.setattr(dispatch, "back_end", lambda problem: gpu)
    monkeypatch.setattr(cross_entropy.problem, "CPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(cross_entropy.problem, "LEAST_CLASSES", 41)
    monkeypatch.setattr(gpu, "_COLUMNS", 32)


@pytest.mark.parametrize(("options", "is_weighted"), CASES.values(), ids=CASES)
def test_triton_in_its_interpreter(options, is_weighted, on_triton):
    given = operands(options, is_weighted)
    with interpreting():
        torch.testing.assert_close(run(given, options), expected(given, options))


def test_cublas_sums_the_blocks_in_float32(on_triton):
    given = operands(EVERYTHING, True, dtype=torch.float16)
    with interpreting(), cpu_as_gpu():
        torch.testing.assert_close(run(given, EVERYTHING), expected(given, EVERYTHING), rtol=0, atol=5e-3)


def test_the_gradient_of_logits_that_hide_classes(on_triton):
    options = Options(has_logits=True)
    given = operands(options, False)
    given.logits[:, 4:40] = -math.inf
    with interpreting():
        loss, *saved, _ = cross_entropy.forward(given, options)
        found = cross_entropy.logits_gradient(dloss(loss), *saved, given, options, torch.float32)
    truth = cross_entropy.reference(given._replace(logits=given.logits.requires_grad_()), options)
    torch.testing.assert_close([loss, found], [truth, *torch.autograd.grad(truth, given.logits, dloss(loss))])


def test_the_trial_passes_right_kernels_and_rejects_wrong_ones(tmp_path, monkeypatch):
    def verdict(options):
        with interpreting():
            return dispatch._checked.select(operands(options, True), options).name

    monkeypatch.setenv("ORTMODULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dispatch.generated, "can_compile", lambda _: True)
    monkeypatch.setattr(dispatch._checked, "_rankings", {})
    assert verdict(EVERYTHING) == "triton"
    monkeypatch.setattr(gpu, "_reduced", lambda problem, values: values.sum())
    assert verdict(dataclasses.replace(EVERYTHING, skips_rows=False)) == "aten"


@pytest.mark.parametrize(
    "target",
    [target if target.name == "sm_90" else pytest.param(target, marks=pytest.mark.sweep) for target in TARGETS],
)
def test_triton_compiles(target, monkeypatch):
    monkeypatch.setattr(dispatch, "back_end", lambda problem: gpu)
    with compiling_for(target) as compiled:
        run(operands(EVERYTHING, True, dtype=torch.bfloat16), EVERYTHING)
    assert {kernel.name for kernel in compiled} == {"loss_statistics", "loss_gradient", "loss_total"}


def counted(rows, width=4096, classes=128256, recording=False):
    with pretended_gpu() as pretended:
        x, weight = (torch.empty(n, width, dtype=torch.bfloat16, device="cuda") for n in (rows, classes))
        given = Operands(x, weight, None, torch.arange(rows, device="cuda") % classes, None, None)
        with pretended.counting(recording) as counts:
            run(given, Options())
    return counts


def test_on_a_gpu_bytes_grow_with_the_rows_and_launches_do_not():
    few, many = counted(16384), counted(4 * 16384)
    assert many.moved.total() < 4 * few.moved.total()
    assert few.moved.total() < 24 * 16384 * 128256  # eager moves 40 bytes for each logit
    assert few.launches == many.launches and few.launches.total() < 60 and "copy_" not in few.launches


def test_on_a_gpu_the_host_waits_once_and_never_in_a_cuda_graph():
    assert counted(512).waits == {"nonzero": 1} and not counted(512, recording=True).waits
    assert not counted(512, width=64, classes=2048).waits  # the wait would outlast the rows that it can save


@pytest.mark.gpu
@pytest.mark.parametrize(("options", "is_weighted"), CASES.values(), ids=CASES)
def test_on_a_gpu(options, is_weighted):
    given = operands(options, is_weighted, "cuda")
    torch.testing.assert_close(run(given, options), expected(given, options), rtol=1e-4, atol=1e-5)
    assert dispatch._checked.select(given, options).name == "triton"
