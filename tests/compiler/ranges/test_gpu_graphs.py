"""What only a GPU's graphs have: one draw for all seeds, gathered casts, merged products and cuBLAS's epilogues."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from ortmodule import ORTModule, explain
from ortmodule.compiler.ranges import weights
from ortmodule.session.aside import eager, referee
from ortmodule.wrapper import session_of
from parity import probe_loss
from small_models import Program

pytestmark = pytest.mark.usefixtures("cpu_as_gpu")


class Siblings(nn.Module):
    def __init__(self, function, widths=(32, 16, 16), bias=False):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(nn.Linear(32, width, bias) for width in widths)

    def forward(self, x):
        return self.function(x, *self.layers)


def mix(x, q, k, v):
    return q(x).tanh() * torch.cat([k(x).sigmoid(), v(x)], -1)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.__name__] += 1
        return op(*args, **kwargs or {})


def operators(net):
    plans = session_of(net).record.plans
    return collections.Counter(node.op_type for plan in plans for program in plan.programs for node in program.graph)


def train_under_autocast(model, x, edit=lambda y: None):
    """Beside eager. Gives the wrapper, and the ATen calls of its backward."""
    found = []
    for net in (copy.deepcopy(model), ORTModule(model)):
        with torch.autocast("cpu", torch.bfloat16):
            y = net(x)
        edit(y)
        loss = probe_loss(y)
        with Calls() as calls:
            found.append((y, torch.autograd.grad(loss, list(net.parameters()))))
    torch.testing.assert_close(found[1], found[0], rtol=2e-2, atol=1e-2)
    return net, calls.counts


def test_siblings_are_one_product_and_their_weights_one_cast():
    net, backward = train_under_autocast(Siblings(mix), torch.randn(2, 5, 32))
    forward = explain(net).programs[0]
    assert forward.count("= matmul") == forward.count("= cast_weights") == 1
    assert backward["mm.dtype"] == 3


def test_a_layer_that_runs_twice_is_stacked_once_and_sums_its_gradient_in_place():
    net, backward = train_under_autocast(Siblings(lambda x, *ls: mix(mix(x, *ls), *ls)), torch.randn(2, 5, 32))
    assert explain(net).programs[0].count("= matmul") == 2 and operators(net)["Casts"] == 1
    assert backward["mm.dtype"] == backward["addmm.dtype_out"] == 3


def test_widths_that_would_spoil_alignment_stay_apart_and_casts_are_bounded(monkeypatch):
    monkeypatch.setattr(weights, "MOST_CAST_AT_ONCE", 1100)
    net, _ = train_under_autocast(Siblings(mix, (32, 20, 12)), torch.randn(2, 5, 32))
    assert explain(net).programs[0].count("= matmul") == 3 and "stacked=[1, 1]," in explain(net).programs[0]


def test_a_result_that_the_user_edits_shares_no_memory_with_its_siblings():
    model = Siblings(lambda x, q, k, v: (q(x), k(x) * v(x)))
    net, _ = train_under_autocast(model, torch.randn(1, 32), edit=lambda y: y[0].mul_(2))
    assert explain(net).programs[0].count("= matmul") == 2


def test_biases_are_stacked_too_and_their_gradients_share_a_kernel():
    def attend(x, *layers):
        return F.scaled_dot_product_attention(*(layer(x).view(2, -1, 2, 16).transpose(1, 2) for layer in layers))

    net, _ = train_under_autocast(Siblings(attend, (32, 32, 32), bias=True), torch.randn(2, 5, 32))
    assert explain(net).programs[0].count("= matmul") == 1
    backward = "".join(explain(net).programs[1:])
    assert backward.count("= fused_") == 2 and "reduce_sum" not in backward  # attention's, and the sums


def dropping(m, x):
    return F.dropout(m.head(F.dropout(m.features(x), 0.5)), 0.25) * torch.rand(3)


def run_seeded(net, x, **options):
    torch.manual_seed(3)
    y = net(x)
    return y, torch.autograd.grad(probe_loss(y), list(net.parameters()), **options), torch.rand(1)


def test_seeds_are_one_draw_that_the_host_never_reads(monkeypatch):
    twins, x = [], torch.randn(16, 6)
    monkeypatch.setattr(
        "ortmodule.session.session.refereed",
        lambda ours, count, traced, boundary, step, *_: (
            twins.append(eager.eager_twin(traced.module, step.plan)) or switch(ours)
        ),
    )
    in_eager = []

    def switch(ours):
        return lambda *arguments: (twins[0] if in_eager else ours)(*arguments)

    net = ORTModule(Program(dropping))
    expected = run_seeded(net, x)
    assert operators(net)["Seeds"] == 1 and operators(net)["Seed"] == 2
    assert "tolist" not in "".join(explain(net).programs) and not torch.equal(net(x), net(x))
    torch.testing.assert_close(run_seeded(net, x), expected, rtol=0, atol=0)
    torch.testing.assert_close(run_seeded(net, x, create_graph=True), expected)
    assert [node.op_type for node in explain(net).graphs[0].graph.node].count("Seeds") == 1
    assert {"Seed", "Seeds"} <= {function.name.partition("_")[0] for function in explain(net).graphs[0].functions}
    in_eager.append(True)
    torch.testing.assert_close(run_seeded(net, x), expected)


def test_a_checkpoint_drops_the_same_elements_again():
    model, x = Program(dropping), torch.randn(16, 6)
    expected = run_seeded(ORTModule(model), x)
    model.function = lambda m, x: checkpoint(dropping, m, x, use_reentrant=False)
    torch.testing.assert_close(run_seeded(ORTModule(model), x), expected)


@pytest.mark.may_fall_back
def test_eager_is_not_timed_while_the_user_records_a_cuda_graph(monkeypatch):
    rounds, net, x = [], ORTModule(Program(dropping)), torch.randn(4, 6)
    monkeypatch.setattr(referee.Referee, "_play_round", lambda *_: rounds.append(1))
    for _ in range(referee.CALLS_BEFORE_CONTEST):
        net(x)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for is_recording in (True, False):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_recording)  # noqa: B023
        net(x)
        assert len(rounds) == (not is_recording)
