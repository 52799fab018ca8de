"""Scenarios with FSDP2 and pipelines, for two ranks; `on_two_dimensions` takes four."""

import functools
import shutil
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from llama_plans import sequence_plan
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import loss_parallel, parallelize_module
from training import assert_like_eager, bypassing_logits, fit, language_loss, llama, mesh_of_all, whole

from ortmodule import ORTModule, explain


def by_layer(mesh=None, **options):
    def shard(model):
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh or mesh_of_all(), **options)
        return model

    return shard


def own_batches():
    """Each rank has tokens and lengths of its own."""
    return language_loss((8, 9 + dist.get_rank(), 7), seed=dist.get_rank())


def units_share_one_compilation():
    for use_cache in (False, True):
        make = functools.partial(llama, 4, use_cache=use_cache)
        report = assert_like_eager(make, by_layer(), own_batches(), wrap_first=use_cache)
        assert len(report.graphs) <= 4 and all("FSDP" in cause for cause in report.graph_breaks), report


def hooks_on_the_logits_cost_nothing():
    with bypassing_logits():
        assert_like_eager(functools.partial(llama, vocab_size=1024), by_layer(), own_batches())


def policies():
    def prefetching(model):
        layers = by_layer()(model).model.layers
        layers[0].set_modules_to_forward_prefetch([layers[1]])
        layers[1].set_modules_to_backward_prefetch([layers[0]])
        return model

    offloading = by_layer(offload_policy=CPUOffloadPolicy(pin_memory=False))
    for shard in (prefetching, offloading, by_layer(reshard_after_forward=False)):
        assert_like_eager(llama, shard, own_batches())
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    assert_like_eager(llama, by_layer(mp_policy=policy), own_batches(), tolerances=dict(rtol=0.03, atol=0.01))


def no_gathered_weight_outlives_its_unit():
    """Wide layers and a few tokens: all that is kept for backward is smaller than any matrix."""
    model = by_layer(reshard_after_forward=True)(llama(hidden_size=256, intermediate_size=256))
    kept, ids = [], torch.ones(1, 2, dtype=torch.long)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        loss = ORTModule(model)(input_ids=ids, labels=ids).loss
    assert kept and max(x.untyped_storage().nbytes() for x in kept) < 4 * 50 * 256
    loss.backward()


def distributed_checkpoints():
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    fit(trained := ORTModule(by_layer()(llama())), own_batches(), steps=1)
    dcp.save(get_model_state_dict(trained), checkpoint_id=folder[0])
    for net in (by_layer()(llama()), by_layer()(ORTModule(llama()))):
        dcp.load(state := get_model_state_dict(net), checkpoint_id=folder[0])
        set_model_state_dict(net, state)
        torch.testing.assert_close(*({k: whole(x) for k, x in m.state_dict().items()} for m in (net, trained)))
    dist.barrier()
    shutil.rmtree(folder[0], ignore_errors=True)


def on_two_dimensions():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def shard(model):
        return by_layer(mesh["data"])(parallelize_module(model, mesh["tensor"], sequence_plan()))

    row = mesh["data"].get_local_rank()
    with loss_parallel():
        report = assert_like_eager(lambda: llama(3), shard, language_loss((8, 10 + 2 * row, 6), seed=row))
    assert len(report.graphs) <= 7, report  # three take a DTensor, whose length is symbolic once it has changed


def pipeline():
    def train(wrap):
        torch.manual_seed(dist.get_rank())
        part = wrap(nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8)))
        stage = PipelineStage(part, dist.get_rank(), 2, torch.device("cpu"))
        schedule, losses = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss), []
        optimizer = torch.optim.SGD(part.parameters(), 0.1)
        for step in range(3):
            x = torch.randn(12, 8, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            schedule.step(target=x.flip(1), losses=losses) if stage.is_last else schedule.step(x)
            optimizer.step()
        return part, (losses, part.state_dict())

    (_, expected), (net, actual) = train(lambda part: part), train(ORTModule)
    torch.testing.assert_close(actual, expected)
    assert explain(net).share == 1
