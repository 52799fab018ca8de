"""Scenarios for two ranks, with DTensors."""

import functools
import re
import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from llama_plans import column_and_row_plan, sequence_plan
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from training import (
    assert_like_eager,
    language_loss,
    llama,
    mesh_of_all,
)

from ortmodule import ORTModule


def by(plan):
    return lambda model: parallelize_module(model, mesh_of_all(), plan)


def layers(width=8, hidden=16, classes=11):
    torch.manual_seed(0)
    table = nn.Embedding(classes, width, padding_idx=1)
    feed = nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
    return nn.Sequential(table, nn.LayerNorm(width), *feed, nn.Linear(width, classes))


def layers_plan():
    return {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1)),
        "4": RowwiseParallel(),
        "5": ColwiseParallel(use_local_output=False),
    }


def classes_loss(net, step):
    ids = torch.randint(11, (3, 6), generator=torch.Generator().manual_seed(step))
    return F.cross_entropy(net(ids).flatten(0, 1), ids.roll(1).flatten())


def every_style():
    """The table and the head have an odd number of rows, and the loss is outside the wrapper."""
    with loss_parallel():
        report = assert_like_eager(layers, by(layers_plan()), classes_loss)
    assert len(report.graphs) == 1 and not report.graph_breaks


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.own = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 11, bias=False)

    def forward(self, ids):
        x = self.table(ids)
        return self.down(self.up(x).tanh()) * self.own(x)


def work_beside_a_collective():
    report = assert_like_eager(TwoBranches, by({"up": ColwiseParallel(), "down": RowwiseParallel()}), classes_loss)
    assert re.search(r"(?s)functional__all_reduce.*= matmul.*wait_tensor", report.programs[0]), report.programs[0]


def columns_and_rows():
    for wrap_first in (False, True):
        report = assert_like_eager(llama, by(column_and_row_plan()), language_loss((8, 11, 6)), wrap_first)
        assert len(report.graphs) == 1 and not report.graph_breaks, report


def one_layer_with_another_plan():
    """Its neighbours are copies of the first one's trace."""
    plan = {name.replace("*", str(n)): style for name, style in column_and_row_plan().items() for n in range(4)}
    plan |= {f"model.layers.2.mlp.{name}_proj": ColwiseParallel(output_layouts=Replicate()) for name in ("gate", "up")}
    plan["model.layers.2.mlp.down_proj"] = RowwiseParallel(input_layouts=Replicate())
    (collectives,) = assert_like_eager(lambda: llama(4), by(plan), language_loss()).collectives
    assert collectives["forward"].count("all_gather_into_tensor") == 2


def sequence_and_loss():
    with loss_parallel():
        make = functools.partial(llama, 3, attention_bias=True, mlp_bias=True, pad_token_id=3)
        report = assert_like_eager(make, by(sequence_plan()), language_loss((8, 12, 6)))
    assert not report.graph_breaks, report


def checkpoints():
    """Backward repeats the collectives of each block, as far as eager does."""

    def make():
        (model := llama()).gradient_checkpointing_enable()
        return model.train()

    with loss_parallel():
        report = assert_like_eager(make, by(sequence_plan()), language_loss())
    assert not report.graph_breaks, report


def transformers_plan():
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    llama().save_pretrained(folder[0])
    dist.barrier()

    def load():
        config = DistributedConfig(tp_size=dist.get_world_size(), tp_plan="auto")
        return AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=config).train()

    report = assert_like_eager(load, lambda model: model, language_loss((8, 11, 6)))
    shutil.rmtree(folder[0], ignore_errors=True)
    assert report.collectives[0]["backward"] and not report.graph_breaks, report


class ReducesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        dist.all_reduce(dy := dy.clone(), group=ctx.group)
        return dy, None


class Program(nn.Module):
    """`body` on two sharded weights and a replicated one."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.mesh, self.body, self.first = mesh_of_all(), body, nn.Linear(6, 6)
        kinds = {"columns": ((6, 8), Shard(1)), "rows": ((8, 6), Shard(0)), "scale": ((6,), Replicate())}
        for name, (shape, placement) in kinds.items():
            setattr(self, name, nn.Parameter(distribute_tensor(torch.randn(shape) / 3, self.mesh, [placement])))

    def forward(self, x):
        return self.body(self, DTensor.from_local(self.first(x), self.mesh, [Replicate()]))


def _replicated_and_sharded_readers(m, x):
    hidden = x.tanh() * m.scale
    return ((hidden @ m.columns).relu() @ m.rows + hidden.sin()).full_tensor()


def _weight_read_without_gradient(m, x):
    with torch.no_grad():
        kept = m.scale.to_local()
    return ((x * m.scale) @ m.columns).full_tensor() * kept.sum()


def _local_work(m, x):
    hidden = x.to_local(grad_placements=[Partial()]) @ m.columns.to_local()
    return DTensor.from_local(hidden.relu() @ m.rows.to_local(), m.mesh, [Partial()]).full_tensor()


def _own_function(m, x):
    hidden = ReducesGradient.apply(x.to_local(), m.mesh.get_group()) @ m.columns.to_local()
    return DTensor.from_local(hidden, m.mesh, [Shard(1)]).full_tensor()


def _graph_break(m, x):
    hidden = x.tanh()
    torch._dynamo.graph_break()
    hidden = (hidden @ m.columns @ m.rows).redistribute(placements=[Replicate()], async_op=True).to_local()
    torch._dynamo.graph_break()
    return m.first(hidden)


BODIES = [
    _replicated_and_sharded_readers,
    _weight_read_without_gradient,
    _local_work,
    _own_function,
    _graph_break,
    lambda m, x: (x @ m.columns).softmax(1),  # which gathers
    lambda m, x: (x @ m.columns).square().mean(),
    lambda m, x: (x @ m.columns).sum(1),
    lambda m, x: (x @ m.columns).mul_(2).relu_() @ m.rows,
    lambda m, x: (x @ m.columns).redistribute(placements=[Shard(0)]),  # of an odd number of rows
    lambda m, x: (x.redistribute(placements=[Shard(0)]) * m.scale, m.scale),
    lambda m, x: F.dropout(x, 0.5) @ m.columns,
    lambda m, x: torch.cat([x @ m.columns, x.cos() @ m.columns]).t(),
]


def program_loss(net, step):
    result = net(torch.randn(5, 6, generator=torch.Generator().manual_seed(step)))
    leaves = result if isinstance(result, tuple) else [result]
    return sum((y.full_tensor() if isinstance(y, DTensor) else y).cos().mean() for y in leaves)


def programs():
    for body in BODIES:
        report = assert_like_eager(functools.partial(Program, body), lambda net: net, program_loss, same_calls=False)
        assert body is _graph_break or not report.graph_breaks, report


def misuse():
    net = ORTModule(Program(_replicated_and_sharded_readers))
    loss = net(torch.ones(5, 6)).sum()
    with torch.no_grad():
        net.columns.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(NotImplementedError, match="create_graph"):
        net(torch.ones(5, 6)).sum().backward(create_graph=True)
