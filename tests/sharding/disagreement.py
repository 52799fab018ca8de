"""Scenarios for two ranks, of which one goes another way."""

import contextlib
import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fully_sharded import by_layer
from llama_plans import sequence_plan
from tensor_parallel import Program, by, classes_loss, layers, layers_plan, program_loss
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel
from torch.utils.checkpoint import checkpoint
from training import assert_like_eager, assert_same_on_all_ranks, fit, language_loss, llama

from ortmodule import FallbackWarning, ORTModule, explain
from ortmodule.fallback import ORTModuleFallbackException

MAY_FALL_BACK = dict(fallback_policy="FALLBACK_UNSUPPORTED_DEVICE|FALLBACK_UNSUPPORTED_ONNX_MODEL")


@contextlib.contextmanager
def failing_on_last_rank(target="ortmodule.compiler.pipeline.compile_graph"):
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", FallbackWarning)
        if dist.get_rank():
            stack.enter_context(mock.patch(target, side_effect=RuntimeError("a fault of this rank")))
        yield


def assert_only_last_rank_fell_back(report):
    assert bool(report.fallbacks) == bool(dist.get_rank()), report


def one_rank_fails():
    for target in ("compile_graph", "lower"):
        with failing_on_last_rank(f"ortmodule.compiler.pipeline.{target}"), loss_parallel():
            report = assert_like_eager(layers, by(layers_plan()), classes_loss, share=0, clips=True, **MAY_FALL_BACK)
        assert_only_last_rank_fell_back(report)


def one_rank_fails_on_llama():
    with failing_on_last_rank(), loss_parallel():
        report = assert_like_eager(llama, by(sequence_plan()), language_loss(), share=0, **MAY_FALL_BACK)
    assert_only_last_rank_fell_back(report)
    with failing_on_last_rank():
        report = assert_like_eager(llama, by_layer(), language_loss(seed=dist.get_rank()), share=0, **MAY_FALL_BACK)
    assert_only_last_rank_fell_back(report)


def dropout_on_replicas():
    """The rank in eager and the rank in a graph drop the same elements."""

    def make():
        model = layers()
        model[4] = nn.Sequential(model[4], nn.Dropout(0.5))
        return model

    plan = layers_plan()
    plan["4.0"] = plan.pop("4")
    with failing_on_last_rank(), loss_parallel():
        assert_only_last_rank_fell_back(assert_like_eager(make, by(plan), classes_loss, share=0, **MAY_FALL_BACK))


def one_rank_ends_a_graph():
    def note(module, inputs, output):
        if dist.get_rank():
            torch._dynamo.graph_break()

    def make():
        (model := layers())[3].register_forward_hook(note)
        return model

    with loss_parallel():
        report = assert_like_eager(make, by(layers_plan()), classes_loss)
    assert bool(report.graph_breaks) == bool(dist.get_rank())


def no_rank_goes_by_its_own_clock():
    net = ORTModule(by(layers_plan())(layers()), **MAY_FALL_BACK)
    with mock.patch("ortmodule_kernels.choice._Trial.fastest_first", side_effect=AssertionError), loss_parallel():
        fit(net, classes_loss)
    with mock.patch("ortmodule.session.aside.referee.Contest", side_effect=AssertionError):
        fit(plain := ORTModule(layers(), **MAY_FALL_BACK), classes_loss, steps=12)
    assert not explain(net).fallbacks + explain(plain).fallbacks


def _sum_before_an_operator(m, x):
    """Eager alone would put both sums off, and take them as one."""
    return (torch.cat([(x * m.scale) @ m.columns, x.cos() @ m.columns]).cos().t(),)


def _replicated_result(m, x):
    """Its gradient arrives as a partial sum, and other collectives lie between the end and the operator."""
    early = x.tanh()
    return early, (((x @ m.columns).relu() @ m.rows).redistribute(placements=[Replicate()]).sin() @ m.columns).cos()


def _gathered_result(m, x):
    """Eager scatters the sum."""
    return ((x @ m.columns).tanh().redistribute(placements=[Replicate()]),)


def pending_sums():
    def loss_of(net, step):
        first, *others = net(torch.randn(5, 6, generator=torch.Generator().manual_seed(step)))
        sharded = distribute_tensor(torch.ones(first.shape[1], 4), net.mesh, [Shard(1)], src_data_rank=None)
        return sum(y.full_tensor().cos().mean() for y in (first @ sharded, *others))

    for body in (_sum_before_an_operator, _replicated_result, _gathered_result):
        with failing_on_last_rank():
            make = functools.partial(Program, body)
            report = assert_like_eager(make, lambda net: net, loss_of, same_calls=False, share=0, **MAY_FALL_BACK)
        assert_only_last_rank_fell_back(report)


def operator_that_redistributes():
    net = ORTModule(Program(lambda m, x: (x @ m.columns).softmax(1)), **MAY_FALL_BACK)
    failing = mock.patch("ortmodule.compiler.pipeline.compile_graph", side_effect=RuntimeError("a fault"))
    with failing, pytest.raises(ORTModuleFallbackException, match=r"disagreement.py:\d+ redistributes a DTensor"):
        program_loss(net, 0)


class Block(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return x + super().forward(x)


def checkpoint_around_a_graph():
    """Eager does not repeat the last sum, and gathers the gradient before it repeats anything."""

    def make(count):
        torch.manual_seed(0)
        return nn.Sequential(*(Block(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6)) for _ in range(count)))

    def loss_of(net, step):
        x = torch.randn(2, 6, generator=torch.Generator().manual_seed(step + dist.get_rank()), requires_grad=True)
        return checkpoint(net, x, use_reentrant=False).cos().mean()

    shard = by({"*.0": ColwiseParallel(input_layouts=Shard(0)), "*.2": RowwiseParallel(output_layouts=Shard(0))})
    assert_like_eager(functools.partial(make, 4), shard, loss_of)
    with failing_on_last_rank():
        report = assert_like_eager(functools.partial(make, 1), shard, loss_of, share=0, **MAY_FALL_BACK)
    assert_only_last_rank_fell_back(report)


class Tangled(nn.Module):
    """Weights that are read together, out of their order, twice, and for a result that the loss leaves out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.parts = nn.Linear(8, 3), nn.ParameterList(torch.randn(2, 8) for _ in range(4))
        self.norm, self.convolution, self.twice = nn.BatchNorm1d(8), nn.Conv1d(8, 8, 1), nn.Linear(8, 8)
        self.recurrent = nn.LSTM(8, 8, num_layers=2)

    def forward(self, x):
        unused = self.head(x)
        x = self.norm(self.convolution(self.twice(x).mT)).relu().mT
        x = self.twice(self.recurrent(x @ torch.cat([*self.parts]))[0])
        return F.cross_entropy(self.head(x).flatten(0, 1), torch.arange(8) % 3), unused


def arrivals(net, loss_of):
    order = []
    for name, weight in net.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    loss_of(net, 0).backward()
    return order


def tangled_gradients():
    net = ORTModule(Tangled(), **MAY_FALL_BACK)
    with failing_on_last_rank():
        assert_same_on_all_ranks(arrivals(net, lambda net, _: net(torch.randn(2, 4, 8))[0]))
    assert_only_last_rank_fell_back(explain(net))


def gradients_come_in_eagers_order():
    for model, loss_of in (layers(), classes_loss), (llama(tie_word_embeddings=True), language_loss()):
        expected, actual = arrivals(copy.deepcopy(model), loss_of), arrivals(ORTModule(model), loss_of)
        assert actual == expected, (actual, expected)
