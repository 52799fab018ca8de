"""The final projection and its cross entropy, as one operator."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from language_models import IGNORED
from ortmodule import ORTModule, explain
from ortmodule_kernels import buffers, cross_entropy
from parity import assert_parity, randint, randn

CLASSES, WIDTH = 1100, 8


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(cross_entropy.problem, "CPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(cross_entropy.problem, "LEAST_CLASSES", 300)
    monkeypatch.setattr(cross_entropy.head_start, "RUN_BYTES", 8 * 4 * CLASSES)
    monkeypatch.setattr(cross_entropy.head_start, "LEAST_RUN", 1)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.float().reshape(-1, CLASSES), labels.reshape(-1), **options)


def shifted(logits, labels, **options):
    return flat(logits[..., :-1, :].contiguous(), labels[..., 1:], **options)


def classes_first(logits, labels, **options):
    return F.cross_entropy(logits.transpose(1, 2), labels, **options)


def time_major(logits, labels, **options):
    return flat(logits.transpose(0, 1)[1::2], labels.T[1::2], **options)


class Head(nn.Module):
    def __init__(self, loss=flat, finish=lambda z: z, bias=True, weighted=False, **options):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES, bias)
        self.loss, self.finish, self.options = loss, finish, options
        self.register_buffer("weights", torch.rand(CLASSES) + 0.1 if weighted else None)

    def forward(self, x, labels):
        logits = self.finish(self.head(self.body(x) * 4))
        return {"loss": 3 * self.loss(logits, labels, weight=self.weights, **self.options), "logits": logits}


def batch(share=0.5, ignored=IGNORED, shape=(3, 7)):
    return randn(*shape, WIDTH), randint(CLASSES, *shape).masked_fill(randint(100, *shape) >= 100 * share, ignored)


def fused(wrappers, **settings):
    return lambda model: wrappers.append(ORTModule(model, **settings)) or wrappers[-1]


def capped(z):
    return torch.tanh(z / 3) * 3


HEADS = {
    "plain": {},
    "sum, no bias, a class ignored": {"reduction": "sum", "bias": False, "ignore_index": 5},
    "none, weighted, shifted": {"reduction": "none", "weighted": True, "loss": shifted},
    "smoothed, weighted, capped": {"label_smoothing": 0.2, "weighted": True, "finish": capped},
    "smoothed, none, classes first": {"label_smoothing": 0.1, "reduction": "none", "loss": classes_first},
    "scaled, time major": {"finish": lambda z: 0.5 * z, "loss": time_major},
}


@pytest.mark.parametrize("outputs", [None, ["loss"]], ids=["with logits", "loss only"])
@pytest.mark.parametrize("head", HEADS)
def test_every_form_of_the_loss_is_eagers(head, outputs):
    def run(net):
        for share, is_hooked in [(0.5, False), (1, False), (0, False), (0.1, False), (0.5, True), (0, True)]:
            net.zero_grad()
            out, seen = net(*batch(share, HEADS[head].get("ignore_index", IGNORED))), []
            if is_hooked and not outputs:
                out["logits"].register_hook(seen.append)
            out["loss"].backward(randn(*out["loss"].shape) / out["loss"].numel())
            yield out["loss"] if outputs else out, seen

    wrappers = []
    assert_parity(fused(wrappers, outputs=outputs), Head(**HEADS[head]), run)
    assert explain(wrappers[0]).rewrites.count("projected_cross_entropy") == 1
    assert explain(wrappers[0]).skipped.skipped > 0


def look_by_hook(out, seen):
    out["logits"].register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)
    loss = out["loss"]
    out.clear()
    gc.collect()
    loss.backward()


def look_by_retaining(out, seen):
    out["logits"].retain_grad()
    out["loss"].backward()
    seen.append(out["logits"].grad)


def look_by_node_hook(out, seen):
    out["logits"].grad_fn.register_prehook(lambda gradients: seen.append(gradients[0]))
    out["loss"].backward()


def look_by_grad(out, seen):
    seen += torch.autograd.grad(out["loss"], out["logits"])


def look_by_inputs(out, seen):
    out["loss"].backward(inputs=[out["logits"]])
    seen.append(out["logits"].grad)


def look_the_second_time(out, seen):
    out["loss"].backward(retain_graph=True)
    look_by_retaining(out, seen)


def edit_them(out, seen):
    out["logits"].detach().zero_()
    out["loss"].backward()


def edit_them_and_look(out, seen):
    out["logits"].register_hook(seen.append)
    out["logits"].mul_(2)
    out["loss"].backward()


def add_a_second_loss(out, seen):
    (out["loss"] + out["logits"][0].square().mean()).backward()


def test_whoever_looks_at_the_gradient_of_the_logits_sees_eagers():
    looks = [look_by_hook, look_by_retaining, look_by_node_hook, look_by_grad, look_by_inputs, look_the_second_time]
    looks += [edit_them, edit_them_and_look]

    def run(net):
        for look in [*looks, add_a_second_loss, add_a_second_loss, *looks]:
            net.zero_grad()
            look(net(*batch()), seen := [])
            yield seen

    assert_parity(ORTModule, Head(), run)


@pytest.mark.parametrize("outputs", [None, ["loss"]], ids=["with logits", "loss only"])
def test_second_derivatives(outputs):
    def run(net):
        gradients = torch.autograd.grad(net(*batch())["loss"], list(net.parameters()), create_graph=True)
        sum(gradient.square().sum() for gradient in gradients).backward()
        yield

    assert_parity(fused([], outputs=outputs), Head(finish=capped), run)


class Sizes(TorchDispatchMode):
    """Counts the new tensors of `least` elements or more."""

    def __init__(self, least):
        super().__init__()
        self.least, self.storages = least, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.numel() >= self.least:
            self.storages.append(result.untyped_storage())
        return result

    def count(self):
        return len({storage.data_ptr() for storage in self.storages})


@pytest.mark.parametrize(("outputs", "expected"), [(None, 1), (["loss"], 0)])
def test_logits_exist_whole_only_as_a_result_and_their_gradient_never(outputs, expected, monkeypatch):
    monkeypatch.setattr(buffers, "MIN_BYTES", 1 << 40)
    wrapped, inputs = ORTModule(Head(shifted), outputs=outputs), batch(1)
    wrapped(*inputs)["loss"].backward()
    sizes = Sizes(3 * 6 * CLASSES)
    for program in wrapped._ortmodule_session.record.plans[0].programs:
        monkeypatch.setattr(program, "run", lambda *arguments, run=program.run: under(sizes, run, *arguments))
    wrapped(*inputs)["loss"].backward()
    assert sizes.count() == expected


def under(mode, function, *arguments):
    with mode:
        return function(*arguments)


@pytest.mark.parametrize("outputs", [None, ["loss"]], ids=["with logits", "loss only"])
def test_bfloat16_is_as_near_to_float32_as_eager_is(outputs):
    model, inputs = Head(finish=capped), batch()

    def results(net, autocast=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = net(*inputs)["loss"]
        loss.backward()
        return torch.cat([loss.detach()[None] / 100, *(parameter.grad.flatten() for parameter in net.parameters())])

    exact, eager = results(copy.deepcopy(model), autocast=False), results(copy.deepcopy(model))
    wrapped = ORTModule(model, outputs=outputs)
    assert (results(wrapped) - exact).norm() < 1.5 * (eager - exact).norm()
    assert "projected_cross_entropy" in explain(wrapped).rewrites


@pytest.mark.parametrize("scale", [1.0, 2.0**24])
def test_a_loss_scale_that_overflows_float16_is_seen(scale):
    wrapped = ORTModule(Head(), outputs=["loss"])
    with torch.autocast("cpu", torch.float16):
        loss = wrapped(*batch())["loss"]
    (loss * scale).backward()
    assert wrapped.head.weight.grad.isfinite().all() == wrapped.body.weight.grad.isfinite().all() == (scale == 1)


def test_frozen_projection_forbidden_classes_and_changing_shapes():
    model = Head().requires_grad_(False)
    model.body.requires_grad_(True)
    model.head.bias[:700] = -torch.inf

    def run(net):
        for shape in [(3, 7), (2, 5), (4, 9)]:
            x, labels = batch(shape=shape)
            out = net(x, labels.where(labels < 0, labels % 400 + 700))
            out["loss"].backward()
            yield out

    assert_parity(ORTModule, model, run)


class ByColumns(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, CLASSES))

    def forward(self, x, labels):
        return F.cross_entropy(x @ self.weight, labels)


def test_a_weight_with_a_column_for_each_class_and_an_input_that_wants_its_gradient():
    def run(net):
        x, labels = batch(shape=(9,))
        net(x.requires_grad_(), labels).backward()
        yield x.grad

    wrappers = []
    assert_parity(fused(wrappers), ByColumns(), run)
    assert "projected_cross_entropy" in explain(wrappers[0]).rewrites


def test_with_the_label_optimizer_off_every_row_is_used():
    def run(net):
        (loss := net(*batch())["loss"]).backward()
        yield loss

    wrappers = []
    assert_parity(fused(wrappers, outputs=["loss"], enable_label_sparse_optimizer=False), Head(), run)
    assert explain(wrappers[0]).skipped.asked > explain(wrappers[0]).skipped.skipped == 0


@pytest.mark.parametrize("label", [CLASSES, -1])
def test_a_label_out_of_range_is_an_error(label):
    x, labels = batch()
    labels[1, 2] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        ORTModule(Head(), outputs=["loss"])(x, labels)


@pytest.mark.parametrize(
    ("loss", "is_fused"),
    [
        (lambda z, y, weight: flat(z, y) * (z.argmax(-1) != y).float().mean(), True),
        (lambda z, y, weight: flat(z, y) + z.logsumexp(-1).square().mean(), False),
        (lambda z, y, weight: F.cross_entropy(z[..., :-50].flatten(0, 1), y.flatten().clamp(max=999)), False),
        (lambda z, y, weight: F.cross_entropy(z, y.new_ones(3, CLASSES)), False),
        (lambda z, y, weight: flat(z.tanh().tanh(), y), False),
        (lambda z, y, weight: F.cross_entropy(z[0], z[1].detach().softmax(-1)), False),
    ],
    ids=["accuracy", "z loss", "some classes", "another axis", "two caps", "soft labels"],
)
def test_other_uses_of_the_logits(loss, is_fused):
    def run(net):
        (loss := net(*batch())["loss"]).backward()
        yield loss

    wrappers = []
    assert_parity(fused(wrappers, outputs=["loss"]), Head(loss), run)
    assert ("projected_cross_entropy" in explain(wrappers[0]).rewrites) == is_fused
