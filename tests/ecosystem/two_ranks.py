"""Run by torchrun for test_scripts.py. Each scenario trains in eager and wrapped, on every rank."""

import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ortmodule import ORTModule, explain


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Tied(nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.blocks = nn.Embedding(11, 16), nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(16, 11, bias=False)
        self.head.weight = self.table.weight
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids.roll(1, 1).flatten())


def fit(model):
    generator = torch.Generator().manual_seed(dist.get_rank())
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for step in range(4):
        optimizer.zero_grad()
        losses.append(model(torch.randint(11, (2, 4 + step), generator=generator)))
        losses[-1].backward()
        optimizer.step()
    return losses, [getattr(x, "full_tensor", x.detach)() for x in model.state_dict().values()]


def assert_same_graphs_on_all_ranks(model):
    report = explain(model)
    digests = [None, None]
    dist.all_gather_object(digests, hashlib.sha256(repr(report.programs).encode()).hexdigest())
    assert report.graphs and not report.fallbacks and digests[0] == digests[1]


def data_parallel(**options):
    def build(model):
        return DistributedDataParallel(model, bucket_cap_mb=0.002, **options)

    spare = options.get("find_unused_parameters", False)
    net, events = build(ORTModule(Tied(spare))), []
    net.register_comm_hook(None, lambda _, bucket: events.append("reduce") or allreduce_hook(None, bucket))
    net.module.blocks[0].up.weight.register_hook(lambda _: events.append("first layer"))
    torch.testing.assert_close(fit(net), fit(build(Tied(spare))))
    assert_same_graphs_on_all_ranks(net)
    last_step = events[-events[::-1].index("first layer") - 2 :]
    assert spare or last_step[:2] == ["reduce", "first layer"], events
    assert sum("def backward" in program for program in explain(net).programs) > 2 * len(explain(net).graphs)


def sharded(wrap_first, by_block):
    mesh = init_device_mesh("cpu", (2,))

    def shard(model):
        for block in model.blocks if by_block else ():
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    net = shard(ORTModule(Tied())) if wrap_first else ORTModule(shard(Tied()))
    torch.testing.assert_close(fit(net), fit(shard(Tied())))
    assert_same_graphs_on_all_ranks(net)
    net.unshard()
    net.reshard()
    assert all("FSDP" in cause for cause in explain(net).graph_breaks)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    data_parallel()
    data_parallel(find_unused_parameters=True, gradient_as_bucket_view=True)
    for wrap_first in (True, False):
        for by_block in (False, True):
            sharded(wrap_first, by_block)
    print(f"rank {dist.get_rank()} agrees with eager", flush=True)
    dist.destroy_process_group()
