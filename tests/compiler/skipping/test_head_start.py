"""Without logits among the results, they are still computed only once."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ortmodule import ORTModule, explain
from ortmodule_kernels import cross_entropy
from ortmodule_kernels.cross_entropy import Operands, Options, head_start, portable, products
from parity import assert_parity, randint, randn

CLASSES, WIDTH = 1100, 16
ALL, FROZEN = [True] * 3, [True, False, False]


@pytest.fixture(autouse=True)
def small_blocks_and_runs(monkeypatch):
    monkeypatch.setattr(cross_entropy.problem, "CPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(cross_entropy.problem, "LEAST_CLASSES", 250)
    for name, value in {"RUN_BYTES": 7 * 4 * CLASSES, "RUN_SIZES_OF_X": 0, "LEAST_RUN": 1}.items():
        monkeypatch.setattr(head_start, name, value)


@pytest.fixture
def multiplications(monkeypatch):
    def counting(a, b, *others, **options):
        result = matmul(a, b, *others, **options)
        counts.append(result.numel() * a.shape[0 if options.get("transpose_a") else 1])
        return result

    counts, matmul = [], portable.matmul
    for module in portable, products:
        monkeypatch.setattr(module, "matmul", counting)
    return counts


def operands(rows, dtype=torch.float32):
    labels = torch.cat([torch.randint(CLASSES, (rows,)), torch.full((3,), -100)])[torch.randperm(rows + 3)]
    x, weight, bias = torch.randn(rows + 3, WIDTH), torch.randn(CLASSES, WIDTH), torch.randn(CLASSES)
    return Operands(x.to(dtype), weight, bias, labels, torch.rand(CLASSES) + 0.1, None)


def expected(given, options, wanted, dloss):
    leaves = [x.clone().requires_grad_(flag) for x, flag in zip(given, wanted)]
    loss = cross_entropy.reference(Operands(*leaves, *given[3:]), options)
    return [loss.detach(), *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad], dloss)]


@pytest.mark.parametrize(
    ("rows", "options", "wanted", "count"),
    [
        (5, Options(), ALL, 3),
        (WIDTH, Options("none", smoothing=0.1, scale=0.5, cap=3.0), ALL, 3),
        (30, Options(), ALL, 3),
        (30, Options("sum", smoothing=0.1, scale=0.5, cap=3.0), ALL, 3),
        (30, Options(), [False, True, False], 2),
        (2 * WIDTH, Options("none"), ALL, 4 - 500 / CLASSES),
        (30, Options(), FROZEN, 2),
        (30, Options("none", scale=0.5, cap=3.0), FROZEN, 2),
        (30, Options("none", smoothing=0.1), FROZEN, 2),
        (30, Options(), [True, False, True], 2),
    ],
)
def test_the_products_of_each_way_and_a_second_backward(rows, options, wanted, count, multiplications):
    given = operands(rows)
    loss, *saved = cross_entropy.forward(given, options, wanted=wanted)
    dloss = torch.rand_like(loss) + 0.5
    first = cross_entropy.backward(dloss, *saved, given, options, wanted)
    assert sum(multiplications) == pytest.approx(count * rows * CLASSES * WIDTH)
    second = cross_entropy.backward(dloss, *saved, given, options, wanted)
    for found in first, second:
        torch.testing.assert_close([loss, *found], expected(given, options, wanted, dloss), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("rows", "wanted"), [(25, ALL), (50, ALL), (50, FROZEN)])
def test_a_confident_model_in_bfloat16_is_as_near_to_float32_as_eager_is(rows, wanted):
    given, options, one = operands(rows, torch.bfloat16), Options(), torch.ones(())
    given.x.copy_(F.normalize(given.weight[given.labels]) * 4)
    given.weight.copy_(F.normalize(given.weight) * 4)
    _, *saved = cross_entropy.forward(given, options, wanted=wanted)
    found = cross_entropy.backward(one, *saved, given, options, wanted)
    exact, eager = (expected(given._replace(x=x), options, wanted, one)[1:] for x in (given.x.float(), given.x))
    for ours, truth, theirs in zip(found, exact, eager, strict=True):
        assert (ours - truth).norm() < 1.5 * (theirs - truth).norm()


def test_an_ignored_row_whose_logits_are_all_far_below_zero():
    given, options, one = operands(5), Options(skips_rows=False), torch.ones(())
    given.bias.sub_(120)  # as GPT-2's are
    loss, *saved = cross_entropy.forward(given, options, wanted=FROZEN)
    found = cross_entropy.backward(one, *saved, given, options, FROZEN)
    torch.testing.assert_close([loss, *found], expected(given, options, FROZEN, one), rtol=1e-4, atol=2e-5)


def test_kept_logits_are_found_after_the_threads_have_changed(monkeypatch):
    given, options, one = operands(5), Options(), torch.ones(())
    loss, *saved = cross_entropy.forward(given, options, wanted=ALL)
    monkeypatch.setattr(cross_entropy.problem, "growth", lambda: 5000)
    found = cross_entropy.backward(one, *saved, given, options, ALL)
    torch.testing.assert_close([loss, *found], expected(given, options, ALL, one))


def test_only_one_call_at_a_time_holds_memory_of_the_weights_size():
    def start():
        return cross_entropy.forward(given, Options(), wanted=ALL)[-1]

    given = operands(5)
    first, second = start(), start()
    assert first.is_held and not second.is_held
    del first
    assert start().is_held


class Head(nn.Module):
    def __init__(self, reduction, is_frozen):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES).requires_grad_(not is_frozen)
        self.reduction = reduction

    def forward(self, x, labels):
        return F.cross_entropy(self.head(4 * self.body(x)), labels, reduction=self.reduction)


@pytest.mark.parametrize(("reduction", "is_frozen"), [("mean", False), ("none", False), ("none", True)])
def test_whatever_the_caller_does_between_the_passes(reduction, is_frozen):
    def run(net):
        for rows in 9, 40:
            net.zero_grad()
            x, labels = randn(rows, WIDTH), randint(CLASSES, rows).index_fill_(0, torch.tensor(2), -100)
            first, second = net(x, labels), net(-x, labels)
            first.sqrt().mean().backward(retain_graph=True)  # whose gradient is infinite at an ignored label
            yield first
            (first - 2 * second).mean().backward()
            yield second
            for share in 0.2, 0.9:
                (net(x, labels) * (torch.arange(rows) < share * rows)).mean().backward()
            checkpoint(net, x, labels, use_reentrant=False).mean().backward()
            yield

    assert_parity(ORTModule, Head(reduction, is_frozen), run)


@pytest.mark.parametrize(("is_frozen", "count"), [(False, 3), (True, 2)])
def test_a_wrapped_model_takes_the_head_start(is_frozen, count, multiplications):
    wrapped = ORTModule(Head("mean", is_frozen))
    wrapped(randn(40, WIDTH), randint(CLASSES, 40)).backward()
    assert sum(multiplications) == count * 40 * CLASSES * WIDTH
    assert explain(wrapped).skipped.asked == pytest.approx(sum(multiplications), rel=0.02)  # and the body
