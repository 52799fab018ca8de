"""Scenarios for two ranks, of which one goes another way."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from fully_sharded import by_layer
from llama_plans import sequence_plan
from tensor_parallel import by, classes_loss, layers, layers_plan
from torch import nn
from torch.distributed.tensor.parallel import loss_parallel
from training import assert_like_eager, fit, language_loss, llama

from ortmodule import FallbackWarning, ORTModule, explain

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


def arrivals(net, loss_of):
    order = []
    for name, weight in net.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    loss_of(net, 0).backward()
    return order


def gradients_come_in_eagers_order():
    for model, loss_of in (layers(), classes_loss), (llama(tie_word_embeddings=True), language_loss()):
        expected, actual = arrivals(copy.deepcopy(model), loss_of), arrivals(ORTModule(model), loss_of)
        assert actual == expected, (actual, expected)
