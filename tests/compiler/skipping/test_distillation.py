"""A student's projection and its divergence from a teacher."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain
from ortmodule_kernels import cross_entropy
from parity import assert_parity, randint, randn

CLASSES, WIDTH = 1100, 8


@pytest.fixture(autouse=True)
def several_blocks_and_runs(monkeypatch):
    monkeypatch.setattr(cross_entropy.problem, "CPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(cross_entropy.problem, "LEAST_CLASSES", 300)
    monkeypatch.setattr(cross_entropy.head_start, "RUN_BYTES", 8 * 4 * CLASSES)
    monkeypatch.setattr(cross_entropy.head_start, "LEAST_RUN", 1)


class Student(nn.Module):
    def __init__(self, loss, is_frozen=False):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES).requires_grad_(not is_frozen)
        self.teacher, self.loss = nn.Linear(WIDTH, CLASSES).requires_grad_(False), loss

    def forward(self, x, mask):
        logits = self.head(4 * self.body(x))
        return {"loss": self.loss(logits, self.teacher(40 * x), mask), "logits": logits}  # some probabilities are 0


def with_temperature(z, teacher, mask):
    return 4 * F.kl_div(F.log_softmax(z / 2, -1), F.softmax(teacher / 2, -1), reduction="batchmean") / 10


def masked(z, teacher, mask):
    terms = F.kl_div(z.log_softmax(-1), teacher.log_softmax(-1), reduction="none", log_target=True)
    return (terms.sum(-1) * mask).sum() / mask.sum()


def shifted_and_unnormalized(z, teacher, mask):
    return (teacher[:, 1:].sigmoid() / 500 * z[:, :-1].log_softmax(-1)).sum(-1).masked_fill(mask[:, 1:] == 0, 0).mean()


def soft_labels(z, teacher, mask):
    return F.cross_entropy(z.flatten(0, 1), teacher.softmax(-1).flatten(0, 1))


def reverse(z, teacher, mask):
    return F.kl_div(teacher.log_softmax(-1), z.softmax(-1), reduction="sum") / 1000


def beside_labels(z, teacher, mask):
    return with_temperature(z, teacher, mask) + F.cross_entropy(z.flatten(0, 1), mask.flatten())


def trained_through_complex_numbers(z, teacher, mask):
    return soft_labels(z, torch.fft.fft(z, norm="ortho").abs(), mask)


def batch(*shape):
    return randn(*shape, WIDTH), randint(2, *shape)


@pytest.mark.parametrize(
    ("loss", "is_frozen", "outputs", "is_fused"),
    [
        (with_temperature, False, ["loss"], True),
        (with_temperature, False, None, True),
        (masked, False, ["loss"], True),
        (masked, True, ["loss"], True),
        (shifted_and_unnormalized, False, ["loss"], True),
        (soft_labels, False, None, True),
        (reverse, False, ["loss"], False),
        (beside_labels, False, ["loss"], False),
        (trained_through_complex_numbers, False, ["loss"], False),
    ],
)
def test_each_spelling_is_eagers(loss, is_frozen, outputs, is_fused):
    def run(net):
        for shape in (3, 7), (2, 4):
            net.zero_grad()
            (value := net(*batch(*shape))["loss"]).backward()
            yield value

    wrappers = []
    assert_parity(
        lambda x: wrappers.append(ORTModule(x, outputs=outputs)) or wrappers[0], Student(loss, is_frozen), run
    )
    report = explain(wrappers[0])
    assert ("projected_cross_entropy" in report.rewrites) == is_fused
    assert ("aten_xlogy" in "".join(map(str, report.programs))) == (loss is reverse)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x, mask):
        q, k, v = self.first(x)[:, None].chunk(3, -1)
        return self.head(8 * self.second(F.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0)[:, 0]))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = Tower(), Tower().requires_grad_(False)

    def forward(self, x, mask):
        return masked(self.student(x, mask), self.teacher(x, mask), mask)


def test_the_teacher_too_runs_on_packed_rows(pack_at_any_size):
    def run(net):
        mask = (torch.arange(7) < torch.tensor([[7], [2], [4]])).long()
        (loss := net(randn(3, 7, WIDTH), mask)).backward()
        yield loss

    wrappers = []
    assert_parity(lambda model: wrappers.append(ORTModule(model)) or wrappers[0], Pair(), run)
    assert {"packed_rows", "projected_cross_entropy"} <= set(explain(wrappers[0]).rewrites)


def test_second_derivatives_and_a_teachers_nan_behind_the_mask():
    def run(net):
        gradients = torch.autograd.grad(net(*batch(3, 7))["loss"], net.head.weight, create_graph=True)
        gradients[0].square().sum().backward()
        yield
        x, mask = batch(3, 7)
        x[:, -1], mask[:, -1] = 1e37, 0
        yield net(x, mask)["loss"].isnan()

    assert_parity(lambda model: ORTModule(model, outputs=["loss"]), Student(masked), run)


def test_bfloat16_is_as_near_to_float32_as_eager_is():
    model, inputs = Student(with_temperature), batch(3, 7)

    def gradient(net, autocast=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return torch.autograd.grad(net(*inputs)["loss"], net.head.weight)[0]

    exact, eager = gradient(copy.deepcopy(model), autocast=False), gradient(copy.deepcopy(model))
    wrapped = ORTModule(model, outputs=["loss"])
    assert (gradient(wrapped) - exact).norm() < 1.5 * (eager - exact).norm()
    assert "projected_cross_entropy" in explain(wrapped).rewrites
