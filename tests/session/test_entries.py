"""Training reaches the graphs by any way into the model."""

import copy
import functools
import inspect
import io
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ortmodule import ORTFunction, ORTModule, explain, verify
from parity import assert_parity, heavy_nodes, probe_loss, randn, train_step
from small_models import Mlp


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        self.decoder = nn.Parameter(torch.randn(6, 3))
        self.logged = []

    def forward(self, x):
        return self.encoder(x)

    def decode(self, code):
        return F.linear(code, self.decoder)

    def training_step(self, batch):
        loss = F.mse_loss(self.decode(self(batch["x"])), batch["x"])
        self.log(loss)
        return loss

    def log(self, value):
        self.logged.append(value.detach() * 2)

    def penalty(self):
        return (self.decoder.T @ self.decoder).square().sum()

    def load(self, weight):
        self.decoder.data.copy_(weight)

    @torch.no_grad()
    def sample(self, x):
        for _ in range(6):
            x = self.decode(self.encoder(x))
        return x


def training(loss_of, steps=3, watched=0):
    """No product of torch's own is left in backward, after `watched` steps."""

    def run(net):
        for step in range(steps):
            net.zero_grad()
            loss = probe_loss(loss_of(net, randn(4, 6)))
            assert step < watched or bool(heavy_nodes(loss)) != isinstance(net, ORTModule)
            loss.backward()
            yield loss, list(getattr(net, "logged", ()))

    return run


WAYS = {
    "method": lambda net, x: net.training_step({"x": x}),
    "two methods": lambda net, x: net.decode(net(x)),
    "submodule": lambda net, x: net.encoder(x),
    "layers in a loop": lambda net, x: functools.reduce(lambda y, layer: layer(y), net.encoder, x),
    "forward of a submodule": lambda net, x: net.encoder.forward(x),
}


@pytest.mark.parametrize("way", WAYS)
def test_way_into_the_model(wrap, way):
    assert_parity(wrap, Autoencoder(), training(WAYS[way]))


def test_a_step_with_its_loss_is_one_graph():
    net = ORTModule(Autoencoder())
    for _ in range(3):
        net.training_step({"x": randn(4, 6)}).backward()
    assert len(explain(net).graphs) == 1 and explain(net).share == 1


def test_a_method_without_tensors_is_captured_once_it_has_been_seen_to_compute(wrap):
    assert_parity(wrap, Autoencoder(), training(lambda net, x: net.penalty(), watched=1))


def test_managing_the_model_compiles_nothing():
    net = ORTModule(Autoencoder())
    for _ in range(4):
        net.log(torch.ones(())), net.load(torch.ones(6, 3)), net.to(torch.float32), net.state_dict()
    assert "nothing has been captured" in str(explain(net))
    assert net.log.__func__ is Autoencoder.log and type(net).decode is Autoencoder.decode


def test_the_module_itself_stays_in_eager():
    net, x = ORTModule(Autoencoder()), randn(4, 6)
    inner = net.module
    assert all(map(heavy_nodes, (inner(x), inner.forward(x), inner.training_step({"x": x}))))
    assert not explain(net).graphs and type(net.encoder) is nn.Sequential and net.encoder is inner.encoder


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda part: pickle.loads(pickle.dumps(part))])
def test_a_copy_of_a_submodule_is_a_plain_one(duplicate):
    net, x = ORTModule(nn.Sequential(nn.GRU(6, 3))), randn(4, 6)
    twin = duplicate(net[0])
    twin.forward = lambda x: x
    assert twin(x) is x and b"ortmodule" not in pickle.dumps(net.module)


def test_a_submodule_that_is_added_later_is_captured():
    net = ORTModule(Autoencoder())
    net.head = nn.Linear(6, 2)
    net.add_module("other", nn.Linear(6, 2))
    copy.copy(net)  # which shares them, and is dropped
    assert not heavy_nodes([net.other(randn(4, 6)), net.head(randn(4, 6))])


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_a_checkpoint_repeats_a_submodule_as_it_first_ran(reentrant, inside):
    """Our dropout draws other masks than eager's, so a second run of the other kind would give other gradients."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Dropout())

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

    net, x = ORTModule(Net()), randn(40, 6).requires_grad_()
    y = net.module(x) if inside else Net.forward(net, x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2.0 * (y != 0) @ net.block[0].weight.detach())
    assert bool(explain(net).graphs) != inside


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("also_checkpointed", [True, False])
def test_a_submodule_called_both_ways_in_one_step_is_repeated_rightly(reentrant, also_checkpointed):
    net, x = ORTModule(nn.Sequential(nn.Sequential(nn.Linear(6, 6), nn.Dropout()))), randn(40, 6).requires_grad_()
    y = checkpoint(net[0], x, use_reentrant=reentrant)
    other = checkpoint(net.module, x, use_reentrant=reentrant) if also_checkpointed else net.module(x)
    (y + other).sum().backward()
    torch.testing.assert_close(x.grad, (2.0 * (y != 0) + 2.0 * (other != 0)) @ net[0][0].weight.detach())


@pytest.mark.parametrize("way", ["submodule", "two methods"])
def test_a_pass_that_is_replayed_with_gradients_draws_the_same_masks(way):
    """As a gradient cache does it."""
    model = Autoencoder()
    model.encoder.insert(1, nn.Dropout())
    net, x = ORTModule(model), randn(4, 6)
    for _ in range(2):
        with torch.random.fork_rng(), torch.no_grad():
            first = WAYS[way](net, x)
        torch.testing.assert_close(WAYS[way](net, x).detach(), first)


def test_a_method_that_keeps_compiling_is_left_to_its_submodules():
    class Encoder(Mlp):
        def encode(self, texts):
            return self.body(torch.tensor([[float(len(text))] * 6 for text in texts]))

    net, counts = ORTModule(Encoder()), []
    for step in range(10):
        assert not heavy_nodes(net.encode(["a" * step, "b"]))
        counts.append(len(explain(net).graphs))
    assert counts[-1] == counts[-4] and "pass them as tensors" in explain(net).graph_breaks[-1]


@pytest.mark.parametrize("way", ["method", "submodule"])
def test_a_reference_models_pass_between_steps_is_captured(way):
    net, reference = Mlp(), ORTModule(Autoencoder().eval())
    for _ in range(3):
        x = randn(4, 6)
        with torch.no_grad():
            found = WAYS[way](reference, x)
            torch.testing.assert_close(found, WAYS[way](reference.module, x))
        train_step(net, x)
    assert explain(reference).graphs


def test_generation_of_the_models_own_compiles_nothing():
    net = ORTModule(Autoencoder())
    for _ in range(3):
        net.sample(randn(4, 6))
        train_step(Mlp(), randn(4, 6))
    assert not explain(net).graphs


# A replaced forward


def with_skip(self, x, gain=2):
    return F.linear(x, self.body.weight)[:, :3] + gain * type(self).forward(self, x)


def bound(net):
    net.forward = types.MethodType(with_skip, net)


def closure(net):
    original = net.forward
    net.forward = lambda x: F.linear(original(x), net.head.weight.T)


def twice(net):
    bound(net)
    closure(net)


@pytest.mark.parametrize("replace", [bound, closure, twice])
@pytest.mark.parametrize("call", [lambda net, x: net(x), lambda net, x: net.forward(x)])
def test_a_replaced_forward_is_captured(wrap, replace, call):
    def run(net):
        replace(net)
        yield from training(call)(net)
        assert not isinstance(net, ORTModule) or len(explain(net).graphs) == 1

    assert_parity(wrap, Mlp(), run)


def test_a_replaced_forward_shows_its_signature_and_can_be_put_back():
    net, x = ORTModule(Mlp()), randn(4, 6)
    first = net.forward
    bound(net)
    second, expected = net.forward, net(x)
    assert list(inspect.signature(second).parameters) == ["x", "gain"]
    net.forward = first
    torch.testing.assert_close(net(x), net.module(x))
    net.forward = second
    torch.testing.assert_close(pickle.loads(pickle.dumps(net))(x), expected)


def saved(net):
    torch.save(net, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved, ORTModule, copy.copy])
def test_a_copy_keeps_a_replaced_forward(duplicate):
    net, x = ORTModule(Mlp()), randn(4, 6)
    bound(net)
    twin = duplicate(net)
    torch.testing.assert_close(twin(x), net(x))
    twin(x).sum().backward()
    assert (net.body.weight.grad is None) == (twin.body is not net.body)


def test_a_forward_that_cannot_be_pickled_is_never_dropped_in_silence():
    net = ORTModule(Mlp())
    closure(net)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(net)
    net.forward = types.MethodType(functools.wraps(Mlp.forward)(lambda self, x: x), net)
    with pytest.warns(UserWarning, match="replace it again"):
        pickle.dumps(net)


@pytest.mark.parametrize("replace", [bound, closure, twice])
def test_verify_runs_a_replaced_forward_on_its_own_copies(replace):
    def skewed(x):
        return original(x) + torch.compiler.is_dynamo_compiling()

    net, x = ORTModule(Mlp()), randn(4, 6)
    replace(net)
    assert (
        verify(net, x)
        and verify(net.forward, x)
        and not explain(net).graphs
        and all(p.grad is None for p in net.parameters())
    )
    original, net.forward = net.forward, skewed
    assert verify(net, x).name == "output"


def test_the_outputs_setting_holds_under_a_replaced_forward():
    class Both(Mlp):
        def forward(self, x):
            return {"loss": self.body(x).sum(), "logits": super().forward(x)}

    net = ORTModule(Both(), outputs=["loss"])
    original = net.forward
    net.forward = lambda x: original(x) | {"own": x + 1}
    result = net(randn(4, 6))
    assert result["logits"] is None and result["own"] is not None and len(explain(net).graphs) == 1


# Subclasses of the wrapper


class Doubled(ORTModule):
    def __init__(self, module, note):
        super().__init__(module, eager_rng=True)
        self.note = note

    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("duplicate", [lambda net: net, copy.copy, copy.deepcopy, saved])
def test_a_subclass_and_its_copies_keep_its_methods(duplicate):
    net, x = duplicate(Doubled(Mlp(), "kept")), randn(4, 6)
    torch.testing.assert_close(net(x), 2 * net.module(x))
    assert isinstance(net, Doubled) and isinstance(net, Mlp) and net.note == "kept" and explain(net).graphs


# Plain functions


def distillation(student, teacher, x):
    with torch.no_grad():
        target = teacher(x).softmax(-1)
    return -(student(x).log_softmax(-1) @ target.T).mean()


@pytest.mark.parametrize("wraps", [True, False])
def test_a_function_is_one_graph_with_its_models(wraps):
    student, teacher, x, loss_of = Mlp(), Mlp(), randn(4, 6), ORTFunction(distillation)
    losses = loss_of(ORTModule(student) if wraps else student, teacher, x), distillation(student, teacher, x)
    assert not heavy_nodes(losses[0]) and len(explain(loss_of).graphs) == 1
    found, expected = ((loss, torch.autograd.grad(loss, list(student.parameters()))) for loss in losses)
    torch.testing.assert_close(found, expected)


@ORTFunction
def decorated(net, x):
    """Kept."""
    return net(x).sum()


def test_a_function_takes_settings_and_works_as_a_decorator():
    class Trainer:
        @ORTFunction
        def compute_loss(self, net, x):
            return decorated(net, x) * 2

    net, x, trainer = Mlp(), randn(4, 6), Trainer()
    torch.testing.assert_close(trainer.compute_loss(net, x), 2 * net(x).sum())
    assert len(explain(trainer.compute_loss).graphs) == 1 and decorated.__doc__ == "Kept."
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert ORTFunction(lambda x: (net(x), net.body(x)), outputs=[1])(x)[0] is None
    assert pickle.loads(pickle.dumps(ORTFunction(distillation, eager_rng=True)))._ortmodule_session.settings.eager_rng
    with pytest.raises(TypeError, match="ORTModule wraps a module"):
        ORTFunction(net)
