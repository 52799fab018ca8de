"""Trains a sharded model in eager and wrapped, on every rank, and compares results and communication."""

import contextlib
import difflib
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile

from ortmodule import ORTModule, explain
from ortmodule.operators.shortcuts import Watch

VOCABULARY = 50


class Run(NamedTuple):
    losses: list
    gradients: dict
    weights: dict
    collectives: list  # of the last step, in order


def llama(layers=2, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    config = LlamaConfig(num_hidden_layers=layers, **sizes | {"vocab_size": VOCABULARY} | options)
    return LlamaForCausalLM(config)


def language_loss(lengths=(8, 8, 8), seed=0):
    """Ranks with one `seed` get the same batches."""

    def loss_of(net, step):
        ids = torch.randint(VOCABULARY, (3, lengths[step]), generator=torch.Generator().manual_seed(100 * seed + step))
        return net(input_ids=ids, labels=ids.masked_fill(ids < 10, -100)).loss

    return loss_of


def whole(x):
    return (x.detach().full_tensor() if isinstance(x, DTensor) else x.detach()).clone()


@contextlib.contextmanager
def collectives():
    """Each call that reaches the process group, with the sizes that it is given."""
    found = []
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        yield found
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    for event in (event for event in events if event.name().startswith(("c10d::", "_c10d_functional::"))):
        if not any(word in event.name() for word in ("wait", "wrap")):
            shapes = [torch.Size(shape).numel() for shape in event.shapes()[:1]]
            found.append(f"{event.name()} {shapes} {event.dtypes()[:1]}")


def fit(net, loss_of, steps=3, clips=False):
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.1, foreach=False), []
    torch.manual_seed(1)
    for step in range(steps):
        optimizer.zero_grad()
        with collectives() if step == steps - 1 else contextlib.nullcontext() as calls:
            (loss := loss_of(net, step)).backward()
        gradients = {name: whole(x.grad) for name, x in net.named_parameters() if x.grad is not None}
        if clips:  # the norm of sharded gradients takes collectives too
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        losses.append(whole(loss))
    return Run(losses, gradients, {name: whole(x) for name, x in net.state_dict().items()}, calls)


def assert_like_eager(
    make, shard, loss_of, wrap_first=False, same_calls=True, share=0.9, clips=False, tolerances=None, **settings
):
    """Gives the wrapper's report."""
    expected = fit(shard(make()), loss_of, clips=clips)
    net = shard(ORTModule(make(), **settings)) if wrap_first else ORTModule(shard(make()), **settings)
    actual, report = fit(net, loss_of, clips=clips), explain(net)
    torch.testing.assert_close(actual[:3], expected[:3], **tolerances or dict(rtol=1e-4, atol=1e-5))
    assert_same_on_all_ranks([call for call in actual.collectives if call.startswith("c10d::")])
    if same_calls:
        changes = list(difflib.unified_diff(expected.collectives, actual.collectives, n=2, lineterm=""))
        assert not changes, "\n".join(changes)
    assert (report.share or 0) >= share, report
    return report


@contextlib.contextmanager
def bypassing_logits():
    """Each backward must send the loss's gradient straight to the projection, and make none for the logits."""
    answers, ask = [], Watch.goes_direct
    with mock.patch.object(Watch, "goes_direct", lambda watch: answers.append(ask(watch)) or answers[-1]):
        yield
    assert answers and all(answers), answers


def assert_same_on_all_ranks(items):
    dist.all_gather_object(found := [None] * dist.get_world_size(), items)
    assert all(each == items for each in found), found


def mesh_of_all():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))
