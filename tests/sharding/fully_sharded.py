"""Scenarios with FSDP2, for two ranks; `on_two_dimensions` takes four."""

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from training import assert_like_eager, language_loss, llama, mesh_of_all


def by_layer(mesh=None, **options):
    def shard(model):
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh or mesh_of_all(), **options)
        return model

    return shard


def units_share_one_compilation():
    report = assert_like_eager(lambda: llama(4), by_layer(), language_loss((8, 11, 6), dist.get_rank()))
    print(report, report.compilations, report.graph_breaks)
