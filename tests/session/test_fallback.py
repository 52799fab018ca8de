"""Graph breaks, fallbacks and errors."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import ortmodule
from ortmodule import ORTModule, explain
from parity import assert_parity, randn, train_step
from small_models import Mlp, Program, three_steps


def test_branch_on_tensor_value(wrap):
    """The model picks a branch with a Python `if` on the value of its input."""

    class Branching(Mlp):
        def forward(self, x):
            hidden = self.features(x)
            return self.head(hidden) if x.mean() > 0 else hidden[:, :3]

    def run(net):
        for shift in (2, -2, 2):
            yield train_step(net, randn(4, 6) + shift)

    assert_parity(wrap, Branching(), run)


@pytest.mark.may_fall_back
def test_lstm_over_packed_sequences(wrap):
    """The model packs sentences whose lengths differ from batch to batch."""

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 5, batch_first=True, bidirectional=True)

        def forward(self, x, lengths):
            packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            states, (last, _) = self.lstm(packed)
            return rnn.pad_packed_sequence(states, batch_first=True)[0], last

    def run(net):
        for lengths in ([6, 4, 2], [1, 3, 5]):
            yield train_step(net, randn(3, 6, 4), torch.tensor(lengths))

    assert_parity(wrap, Tagger(), run)


def printing(m, x):
    hidden = m.features(x)
    print(end="")
    return m.head(hidden)


BREAKS = {
    "print": printing,
    "item": lambda m, x: m.head(m.features(x) * x.max().item()),
    "mask": lambda m, x: m.head(m.features(x)[x[:, 0] > 0]),
    "nonzero": lambda m, x: m.head(m.features(x)[(x[:, 0] > 0).nonzero()[:, 0]]),
    "tolist": lambda m, x: m.head(m.features(x)[: (x[0] > 0).sum().tolist()]),
}


@pytest.mark.parametrize("name", BREAKS)
def test_graph_break_is_no_fallback(wrap, name):
    def run(net):
        for _ in range(5):
            yield train_step(net, randn(6, 6))
        if isinstance(net, ORTModule):
            report = explain(net)
            assert len(report.graphs) >= 2 and __file__ in report.graph_breaks[0] and not report.fallbacks

    assert_parity(wrap, Program(BREAKS[name]), run)


LOG = logging.getLogger(__name__)


def test_log_message_is_sent_on_each_call(caplog):
    def forward(m, x):
        hidden = m.features(x)
        LOG.warning("%s rows", 4)
        return m.head(hidden)

    net = ORTModule(Program(forward))
    for _ in range(2):
        net(torch.randn(4, 6))
    assert caplog.messages.count("4 rows") == 2
    assert len(explain(net).graphs) == 1 or torch.__version__ < "2.14"


class Chatty(nn.Linear):
    def forward(self, x):
        print(end="")
        return super().forward(x).tanh()


def test_break_in_a_loop_that_only_calls_modules():
    net = ORTModule(nn.Sequential(nn.Linear(6, 7), Chatty(7, 5), nn.GELU()))
    x = torch.randn(4, 6)
    for _ in range(2):
        torch.testing.assert_close(net(x), net.module(x))
    operators = {node.op_type for model in explain(net).graphs for node in model.graph.node}
    assert {"Gelu", "Tanh", "MatMul"} <= operators and explain(net).graph_breaks
    assert len(explain(net).graphs) == 3


def computes_in_a_broken_loop(m, x):
    for _ in range(2):
        print(end="")
        x = x * 2
    return m.body(x)


# Without its source, a function cannot be split.
computes_in_a_broken_loop.__code__ = computes_in_a_broken_loop.__code__.replace(co_firstlineno=1)


def unsupported_operator(m, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.body(x),))


@pytest.mark.may_fall_back
@pytest.mark.parametrize("forward", [computes_in_a_broken_loop, unsupported_operator])
def test_fallback_warns_once_with_the_users_line(wrap, forward):
    with pytest.warns(ortmodule.FallbackWarning, match=r"test_fallback\.py:\d+") as caught:
        assert_parity(wrap, Program(forward), three_steps(4, 6))
    assert sum(warning.category is ortmodule.FallbackWarning for warning in caught) == 1


@pytest.mark.parametrize("forward", [computes_in_a_broken_loop, unsupported_operator])
def test_fallback_is_an_error_on_every_call_when_disabled(forward):
    net = ORTModule(Program(forward))
    for _ in range(2):
        with pytest.raises(ortmodule.ORTModuleFallbackException, match=r"test_fallback\.py:\d+"):
            net(torch.randn(4, 6))
    assert len(explain(net).fallbacks) == 1


@pytest.mark.may_fall_back
def test_function_that_keeps_changing_falls_back_between_calls(wrap, monkeypatch):
    monkeypatch.setattr("ortmodule.private.dynamo.frames.MAX_COMPILATIONS", 2)

    def run(net):
        for name in ("sin", "cos", "tanh", "sin"):
            yield train_step(net, randn(4, 6), name)

    with pytest.warns(ortmodule.FallbackWarning, match="keeps changing"):
        assert_parity(wrap, Program(lambda m, x, name: getattr(m.body(x), name)()), run)


@pytest.mark.may_fall_back
def test_functional_transforms_run_in_eager():
    net, x = ORTModule(Mlp()), torch.randn(6)
    with pytest.warns(ortmodule.FallbackWarning, match=r"torch\.func"):
        torch.testing.assert_close(torch.func.jacrev(net)(x), torch.func.jacrev(net.module)(x))


def checked(m, x, labels):
    if x.dim() != 2:
        raise KeyError("a matrix, please")
    return F.cross_entropy(m.head(m.features(x)), labels)


@pytest.mark.parametrize(("shape", "label"), [((4, 5), 0), ((4,), 0), ((4, 6), 7)])
def test_eagers_error_reaches_the_user_and_the_wrapper_goes_on(shape, label):
    net = ORTModule(Program(checked))
    bad, good = (torch.randn(shape), torch.full((4,), label)), (torch.randn(4, 6), torch.arange(4) % 3)
    with pytest.raises(Exception) as expected:
        net.module(*bad)
    for _ in range(2):
        with pytest.raises(expected.type) as found:
            net(*bad)
        assert str(found.value) == str(expected.value)
        torch.testing.assert_close(net(*good), net.module(*good))
    assert explain(net).graphs and not explain(net).fallbacks


def test_assertion_on_a_tensor(wrap):
    def forward(m, x):
        assert x.isfinite().all(), "not finite"
        return m.body(x)

    with pytest.raises(AssertionError, match="not finite"):
        wrap(Program(forward))(torch.full((4, 6), torch.nan))


def test_printing_a_tensor_in_an_uncompiled_function_leaves_no_mode_behind(wrap):
    def forward(m, x):
        if x.sum() > 0:
            raise ValueError(f"bad {x!r}")

    with pytest.raises(ValueError, match="bad tensor"):
        wrap(Program(forward))(torch.ones(4, 6))
    assert torch._C._len_torch_dispatch_stack() == 0


def test_call_without_a_graph_form_becomes_a_graph_break(wrap):
    def run(net):
        yield train_step(net, randn(4, 6))
        assert not isinstance(net, ORTModule) or "as_strided" in explain(net).graph_breaks[0]

    assert_parity(wrap, Program(lambda m, x: m.body(x)[1:].as_strided((2, 2), (3, 1)).sin()), run)


@pytest.mark.may_fall_back
def test_transform_inside_forward(wrap):
    with pytest.warns(ortmodule.FallbackWarning):
        assert_parity(wrap, Program(lambda m, x: torch.vmap(torch.func.jacrev(m.features))(x)), three_steps(4, 6))


def test_a_graph_ends_at_the_limit_of_its_size(monkeypatch):
    def chain(m, x):
        return m.head(m.features(x).sin().cos().tanh().exp().neg().sigmoid().square().sqrt().sin().cos())

    monkeypatch.setattr("ortmodule.private.dynamo.corrections.MAX_OPERATIONS", 12)
    wrappers = []
    assert_parity(lambda model: wrappers.append(ORTModule(model)) or wrappers[0], Program(chain), three_steps(4, 6))
    assert "over 12 operations" in str(explain(wrappers[0]).graph_breaks[0])
