"""Attention problems of every variant, and their float64 truth, written without the package's own formula."""

import math
from dataclasses import dataclass, field, replace

import torch

from ortmodule_kernels import attention, rng
from ortmodule_kernels.attention import Options
from ortmodule_kernels.attention.problem import Problem

LOWEST = torch.finfo(torch.bfloat16).min
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
SEED = 2**62 + 12345


@dataclass(frozen=True)
class Case:
    """Masks are named by their broadcast shape, such as "B1MN"."""

    options: Options = field(default_factory=Options)
    B: int = 2
    H: int = 2
    G: int = 2
    M: int = 67
    N: int = 67
    D: int = 24
    E: int = 24
    bias: str | None = None
    keep: str | None = None
    padding: float | None = None  # what the bias holds at padded keys
    empty_rows: bool = False
    learned: bool = False

    def but(self, **options):
        return replace(self, options=replace(self.options, **options))

    def shape(self, letters):
        return [1 if letter == "1" else getattr(self, letter) for letter in letters]

    def allowed(self, letters):
        """Random holes, a padded end that differs by batch, and perhaps rows with nothing left."""
        allowed = torch.rand(self.shape(letters)) > 0.2
        if "N" in letters:
            allowed[..., 0] = True
            allowed[-1, ..., self.N // 3 + 1 :] = False
        if self.empty_rows:
            allowed[(0,) * (len(letters) - 2)][-2:] = False
        return allowed

    def tensors(self, dtype, device="cpu"):
        q, k, v, grad = (
            torch.randn(self.shape(letters)).to(device, dtype).transpose(1, 2)
            for letters in ("BMHD", "BNGD", "BNGE", "BMHE")
        )
        bias = self.bias and torch.randn(self.shape(self.bias))
        if self.padding is not None:
            bias = bias.masked_fill(~self.allowed(self.bias), self.padding)
        bias = None if bias is None else bias.to(device, torch.float32 if dtype == torch.float16 else dtype)
        return q, k, v, bias, self.keep and self.allowed(self.keep).to(device), grad


CASES = {
    "plain": Case(),
    "one of everything": Case(B=1, H=1, G=1, M=1, N=1, D=1, E=1),
    "whole tiles": Case(B=1, M=64, N=128, D=64, E=64),
    "cross": Case(Options(scale=0.3), M=5, N=131, D=7, E=33),
    "large heads": Case(B=1, H=1, G=1, M=19, N=35, D=256, E=130),
    "grouped": Case(Options(causal=True), B=1, H=6, G=2),
    "one key head": Case(Options(causal=True), B=1, H=2, G=1, M=150, N=150),
    "causal, few queries": Case(Options(causal=True), M=9),
    "causal, few keys": Case(Options(causal=True, fill=-1e9), N=9),
    "sliding window": Case(Options(causal=True, window=9), B=1, M=200, N=200),
    "window both ways": Case(Options(window=20), B=1, M=170, N=81),
    "window, filled": Case(Options(window=3, fill=LOWEST), B=1, M=140, N=70),
    "soft cap": Case(Options(softcap=1.5, causal=True), bias="1HMN", learned=True),
    "dropout": Case(Options(dropout=0.3), H=4, M=35, N=70),
    "key padding": Case(keep="B11N", N=140),
    "padding and causal": Case(Options(causal=True), keep="B1MN"),
    "query padding": Case(keep="B1M1"),
    "additive -inf": Case(bias="B11N", padding=-math.inf, N=140),
    "bias by head": Case(bias="1HMN", keep="B11N", learned=True, H=4, M=33),
    "bias, full": Case(bias="BHMN", learned=True),
    "bias, shared": Case(bias="MN", learned=True),
    "bias by key": Case(bias="N", learned=True, B=1, G=1),
    "bias by query": Case(Options(causal=True, fill=-1.0), bias="HM1", learned=True),
    "empty rows, zero": Case(keep="B1MN", empty_rows=True, N=140),
    "empty rows, NaN": Case(Options(nan_rows=True), keep="BHMN", empty_rows=True, N=140),
    "empty rows, filled": Case(Options(fill=-1e9, causal=True), keep="B1MN", empty_rows=True, N=140),
    "empty rows, lowest": Case(Options(fill=LOWEST), keep="B1MN", empty_rows=True, N=140),
    "additive empty rows, zero": Case(bias="B1MN", padding=-math.inf, empty_rows=True),
    "additive empty rows, NaN": Case(Options(nan_rows=True), bias="B1MN", padding=-math.inf, empty_rows=True),
    "additive empty rows, lowest": Case(bias="B1MN", padding=LOWEST, empty_rows=True, N=140),
    "mild fill": Case(Options(fill=-1.0, causal=True), N=140),
    "everything": Case(
        Options(dropout=0.1, causal=True, window=40, softcap=5.0, fill=LOWEST),
        H=4, M=75, N=133, E=17, bias="1HMN", keep="B1MN", empty_rows=True, learned=True,
    ),
}  # fmt: skip


def truth(q, k, v, bias, keep, grad, options, survivors=None):
    """out, dq, dk, dv and dbias by eager autograd in float64."""
    leaves = [x.detach().cpu().double().requires_grad_() for x in (q, k, v, bias) if x is not None]
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in leaves[:3])
    scores = q @ k.mT * (options.scale or q.shape[-1] ** -0.5)
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if bias is not None:
        scores = scores + leaves[3]
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    hidden = (distance < 0) & options.causal | (distance.abs() >= (options.window or math.inf))
    scores = scores.masked_fill(hidden if keep is None else hidden | ~keep.cpu(), options.fill)
    weights = scores.softmax(-1) if options.nan_rows else torch.ops.aten._safe_softmax(scores, -1)
    if options.dropout:
        survivors = rng.keep_mask(SEED, scores.shape, options.dropout, "cpu") if survivors is None else survivors
        weights = weights * survivors.cpu() / (1 - options.dropout)
    out = weights @ v
    return out.detach(), *torch.autograd.grad(out, leaves, grad.cpu().double())


def assert_close(actual, expected, dtype):
    # Where a query sees one key, dq, dk and dbias cancel to zero, from sums of up to M * E terms near 1.
    terms = math.sqrt(math.prod(expected[0].shape[2:]))
    for name, got, wanted in zip(("out", "dq", "dk", "dv", "dbias"), actual, expected):
        if got is not None:
            largest = wanted.nan_to_num(0).abs().max().item()
            limit = TOLERANCES[dtype] * (largest if largest > 1e-9 else terms)
            torch.testing.assert_close(
                got.cpu().double(), wanted, rtol=0, atol=limit, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}"
            )


def check(back_end, case, dtype, device="cpu", backward_by=None):
    """Runs a back end's module itself, so that nothing else can answer for it."""
    torch.manual_seed(0)
    q, k, v, bias, keep, grad = case.tensors(dtype, device)
    problem = Problem.checked(q, k, v, bias, keep, SEED, case.options)
    out, stats = back_end.forward(problem)
    dq, dk, dv, dbias = (backward_by or back_end).backward(problem, grad, out, stats, case.learned)
    assert [x.dtype for x in (out, dq, dk, dv)] == [dtype] * 4 and (dbias is not None) == case.learned
    dbias = dbias if dbias is None else dbias.sum_to_size(bias.shape)
    assert_close((out, dq, dk, dv, dbias), truth(q, k, v, bias, keep, grad, case.options), dtype)


def through_api(q, k, v, bias, keep, grad, options, learned=False, seed=SEED):
    out, stats = attention.forward(q, k, v, bias, keep, seed, options)
    return out, *attention.backward(grad, q, k, v, bias, keep, out, stats, seed, options, learned)


def mask_in_use(options, seed, device="cpu", B=2, H=2, M=96, N=64):
    """The dropout masks of forward and backward, read off by attending evenly to the rows of an identity matrix."""
    q, k = torch.zeros(B, H, M, 16, device=device), torch.zeros(B, H, N, 16, device=device)
    v, grad = (torch.eye(n, max(M, N), device=device).expand(B, H, -1, -1) for n in (N, M))
    out, _, _, dv, _ = through_api(q, k, v, None, None, grad, options, seed=seed)
    return out[..., :N] > 0, dv[..., :M].mT > 0
