"""Python state, modes and parameters that change between calls."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from ortmodule import ORTModule, explain
from parity import assert_parity, probe_loss, randint, randn, train_step
from small_models import Mlp, Program, conv_net, three_steps


def test_adapter_switched_off_and_on(wrap):
    """The user disables an adapter for one step with a flag on the submodule."""

    class Adapter(nn.Linear):
        active = True

        def forward(self, x):
            return x + super().forward(x) if self.active else x

    class Adapted(Mlp):
        def __init__(self):
            super().__init__()
            self.adapter = Adapter(8, 8)

        def forward(self, x):
            return self.head(self.adapter(self.features(x)))

    def run(net):
        for active in (True, False, True):
            net.adapter.active = active
            yield train_step(net, randn(4, 6))

    assert_parity(wrap, Adapted(), run)


def test_temperature_annealed_through_wrapper(wrap):
    """The user changes a float attribute on the wrapper, directly and through a custom method."""

    class Tempered(Mlp):
        def __init__(self):
            super().__init__()
            self.temperature = 4.0

        def cool(self):
            self.temperature /= 2

        def forward(self, x):
            return (super().forward(x) / self.temperature).softmax(-1)

    def run(net):
        yield train_step(net, randn(4, 6))
        net.temperature = 1.5
        yield train_step(net, randn(4, 6))
        net.cool()
        yield train_step(net, randn(4, 6)), net.temperature

    assert_parity(wrap, Tempered(), run)


def test_plain_tensor_attribute_changed(wrap):
    """The user edits, then replaces, a pruning mask that is neither a parameter nor a buffer."""

    class Pruned(Mlp):
        def __init__(self):
            super().__init__()
            self.keep = torch.ones(8)

        def forward(self, x):
            return self.head(self.features(x) * self.keep)

    def run(net):
        yield train_step(net, randn(4, 6))
        net.keep[:3] = 0
        yield train_step(net, randn(4, 6))
        net.keep = (torch.arange(8) % 2).float()
        yield train_step(net, randn(4, 6))

    assert_parity(wrap, Pruned(), run)


def test_forward_counts_its_own_calls(wrap):
    """The model keeps a Python step counter in forward and uses it for a warm-up."""

    class WarmingUp(Mlp):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * min(1.0, self.calls / 3)

    def run(net):
        for _ in range(4):
            yield train_step(net, randn(4, 6)), net.calls

    assert_parity(wrap, WarmingUp(), run)


def test_backbone_unfrozen_mid_training(wrap):
    """The user trains the head alone, then unfreezes the backbone."""
    model = Mlp()
    model.body.requires_grad_(False)

    def run(net):
        for _ in range(2):
            yield train_step(net, randn(4, 6))
        net.body.requires_grad_(True)
        for _ in range(2):
            yield train_step(net, randn(4, 6))

    assert_parity(wrap, model, run)


def test_forward_hook_added_and_removed(wrap):
    """The user steers a layer with a forward hook after the first step, then removes the hook."""

    def run(net):
        yield train_step(net, randn(4, 6))
        handle = net.body.register_forward_hook(lambda module, args, output: 0.5 - output)
        yield train_step(net, randn(4, 6))
        handle.remove()
        yield train_step(net, randn(4, 6))

    assert_parity(wrap, Mlp(), run)


def test_no_grad_call_before_first_step(wrap):
    """The user measures the initial loss under no_grad, then starts training."""

    def run(net):
        for _ in range(2):
            with torch.no_grad():
                output = net(randn(4, 6))
            yield output
            yield train_step(net, randn(4, 6))

    assert_parity(wrap, Mlp(), run)


def test_model_wrapped_in_eval_mode(wrap):
    """The user wraps a model in eval mode, fine-tunes it that way, then calls train()."""

    def run(net):
        yield net.training, train_step(net, randn(4, 2, 5, 5))
        net.train()
        yield net.training, train_step(net, randn(4, 2, 5, 5))

    assert_parity(wrap, conv_net().eval(), run)


def test_batchnorm_running_statistics(wrap):
    """The user alternates training and validation of a network with BatchNorm."""

    def run(net):
        for _ in range(2):
            net.train()
            for _ in range(2):
                yield train_step(net, 2 * randn(4, 2, 5, 5) + 1)
            net.eval()
            with torch.no_grad():
                output = net(randn(4, 2, 5, 5))
            yield output

    assert_parity(wrap, conv_net(), run)


def test_tied_embedding_and_output_weights(wrap):
    """The user ties the output projection of a language model to its embedding."""
    model = nn.Sequential(nn.Embedding(11, 6), nn.Tanh(), nn.Linear(6, 11, bias=False))
    model[2].weight = model[0].weight

    def run(net):
        for _ in range(3):
            yield train_step(net, randint(11, 2, 5))

    assert_parity(wrap, model, run)


def test_unused_parameter_is_not_decayed(wrap):
    """The user trains with AdamW a model that has a layer forward never calls."""
    model = Mlp()
    model.pooler = nn.Linear(8, 8)

    def run(net):
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            probe_loss(net(randn(4, 6))).backward()
            optimizer.step()
            yield len(optimizer.state)

    assert_parity(wrap, model, run)


def test_embedding_padding_row_stays_fixed(wrap):
    """The user embeds padded sentences with padding_idx."""
    model = nn.Sequential(nn.Embedding(7, 4, padding_idx=2), nn.Linear(4, 3))

    def run(net):
        for _ in range(3):
            yield train_step(net, F.pad(randint(7, 3, 4), (0, 2), value=2))

    assert_parity(wrap, model, run)


def test_weight_norm_parametrization(wrap):
    """The user trains a convolution under weight normalisation."""
    conv = parametrizations.weight_norm(nn.Conv1d(3, 5, 3))
    assert_parity(wrap, nn.Sequential(conv, nn.LeakyReLU(0.2)), three_steps(2, 3, 7))


def replace_parameter(net):
    net.head.weight = nn.Parameter(torch.ones(3, 8))


def replace_submodule(net):
    net.head = nn.Sequential(nn.ReLU(), nn.Identity())


def patch_forward(net):
    net.head.forward = lambda hidden: hidden * 2


def swap_data(net):
    net.head.weight.data, net.head.bias.data = torch.ones(8, 3).t(), torch.ones(3)


CHANGES = {
    "parameter replaced": replace_parameter,
    "submodule replaced": replace_submodule,
    "forward patched": patch_forward,
    "data swapped": swap_data,
    "bias removed": lambda net: setattr(net.head, "bias", None),
    "frozen": lambda net: net.head.requires_grad_(False),
    "pre-hook": lambda net: net.head.register_forward_pre_hook(lambda module, args: (args[0] * 3,)),
    "hook on the wrapper": lambda net: net.register_forward_hook(lambda module, args, output: output + 1),
    "assigned": lambda net: net.load_state_dict({k: v + 1 for k, v in net.state_dict().items()}, assign=True),
    "parametrized": lambda net: parametrizations.weight_norm(net.head),
    "spectral norm": lambda net: parametrizations.spectral_norm(net.head),
    "pruned": lambda net: prune.l1_unstructured(net.head, "weight", 0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_after_the_first_step(wrap, name):
    def run(net):
        yield train_step(net, randn(4, 6))
        CHANGES[name](net)
        for _ in range(2):
            yield train_step(net, randn(4, 6))

    assert_parity(wrap, Mlp(), run)


def test_dtype_changed_after_the_first_step(wrap):
    def run(net):
        yield train_step(net, randn(4, 6))
        assert net.double() is net
        yield train_step(net, randn(4, 6))

    assert_parity(wrap, Program(lambda m, x: m.features(x.to(m.body.weight.dtype)) / 3), run)


def test_parameters_tied_and_untied_later(wrap):
    def run(net):
        own = net[1].weight
        for weight in (net[0].weight, own, net[0].weight):
            net[1].weight = weight
            yield train_step(net, randn(4, 6))

    assert_parity(wrap, nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)), run)


def test_global_hook_added_and_removed(wrap):
    def run(net):
        yield train_step(net, randn(4, 6))
        with nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 2):
            output = train_step(net, randn(4, 6))
        yield output
        yield train_step(net, randn(4, 6))

    assert_parity(wrap, Mlp(), run)


def test_hook_that_collects_activations(wrap):
    def run(net):
        seen = {}
        net.body.register_forward_hook(lambda module, args, output: seen.update(hidden=output))
        for _ in range(2):
            output = net(randn(4, 6))
            probe_loss((output, seen["hidden"])).backward()
            yield seen["hidden"]

    assert_parity(wrap, Mlp(), run)


def test_schedule_does_not_compile_for_each_value(wrap):
    class Scheduled(Mlp):
        def __init__(self):
            super().__init__()
            self.gain, self.steps = 1.0, 0

        def forward(self, x):
            self.steps += 1
            return F.leaky_relu(super().forward(x) * self.gain) / self.steps + (1 - self.gain) ** 2

    def run(net):
        for step in range(12):
            net.gain = 1 / (step + 2)
            yield train_step(net, randn(4, 6)), net.steps
        assert not isinstance(net, ORTModule) or len(explain(net).graphs) <= 4

    assert_parity(wrap, Scheduled(), run)


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm1d(3, momentum=None),
        lambda: nn.BatchNorm1d(3, affine=False, momentum=0.3),
        lambda: nn.BatchNorm1d(3, track_running_stats=False),
        lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    ],
)
def test_kinds_of_running_statistics(wrap, norm):
    def run(net):
        for rows in (4, 5):
            probe_loss([net(randn(rows, 3, 6) + 1), net(randn(rows, 3, 6))]).backward()
            yield None
        yield train_step(net.eval(), randn(4, 3, 6))

    assert_parity(wrap, nn.Sequential(nn.Linear(6, 5), norm()), run)


def test_buffer_replaced_in_forward(wrap):
    class Averaging(Mlp):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(8))

        def forward(self, x):
            hidden = self.features(x)
            self.average = 0.9 * self.average + 0.1 * hidden.detach().mean(0)
            return self.head(hidden - self.average)

    assert_parity(wrap, Averaging(), three_steps(4, 6))


def test_inference_mode_between_steps(wrap):
    def run(net):
        for _ in range(2):
            with torch.inference_mode():
                output = net(randn(4, 6))
            yield output.clone()
            yield train_step(net, randn(4, 6))

    assert_parity(wrap, Mlp(), run)


@pytest.mark.parametrize("model", [lambda: nn.LazyLinear(3), lambda: nn.Sequential(nn.LazyLinear(3), nn.Tanh())])
def test_lazy_modules(wrap, model):
    def two_steps(net):
        torch.manual_seed(1)
        return [train_step(net, torch.ones(4, 6)) for _ in range(2)]

    net = wrap(model())
    torch.testing.assert_close(two_steps(net), two_steps(model()))
    assert isinstance(net, ORTModule) and explain(net).graphs


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reparametrize", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_on_the_wrapper_itself(wrap, reparametrize):
    def run(net):
        yield train_step(net, randn(4, 6))
        reparametrize(net)
        for _ in range(2):
            yield train_step(net, randn(4, 6))

    assert_parity(wrap, nn.Linear(6, 3), run)


def test_forward_of_a_class_patched_after_the_first_step(wrap, monkeypatch):
    class Layer(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    def run(net):
        yield train_step(net, randn(4, 6))
        with monkeypatch.context() as patch:
            patch.setattr(Layer, "forward", lambda self, x: F.linear(x, self.weight) * 2)
            output = train_step(net, randn(4, 6))
        yield output

    assert_parity(wrap, nn.Sequential(Layer(6, 3)), run)


@pytest.mark.may_fall_back
@pytest.mark.filterwarnings("ignore::ortmodule.FallbackWarning")
def test_moving_window_in_a_deque(wrap):
    def forward(m, x):
        m.recent.append(x.mean())
        return m.body(x) * sum(m.recent)

    model = Program(forward)
    model.recent = collections.deque(maxlen=2)
    assert_parity(wrap, model, three_steps(4, 6))
