"""Column, row, sequence and loss parallelism. With four processes or more, FSDP2 shards along a second dimension.

Usage: torchrun --standalone --nproc-per-node 2 tensor_parallel.py
       torchrun --standalone --nproc-per-node 4 tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel

import ortmodule

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
torch.manual_seed(0)
feed_forward = nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)
model = nn.Sequential(nn.Embedding(64, 32), nn.LayerNorm(32), *feed_forward, nn.Linear(32, 64))
plan = {
    "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "1": parallel.SequenceParallel(),
    "2": parallel.ColwiseParallel(input_layouts=Shard(1)),
    "4": parallel.RowwiseParallel(),
    "5": parallel.ColwiseParallel(use_local_output=False),
}
parallel.parallelize_module(model, mesh["tensor"], plan)
if mesh["data"].size() > 1:
    fully_shard(model, mesh=mesh["data"])
model = ortmodule.ORTModule(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

torch.manual_seed(mesh["data"].get_local_rank())  # ranks that share a layer see one batch
for step in range(21):
    ids = torch.randint(64, (8, 16))
    with parallel.loss_parallel():
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), (ids.flatten() + 1) % 64)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

if dist.get_rank() == 0:
    print(ortmodule.explain(model))
dist.destroy_process_group()
