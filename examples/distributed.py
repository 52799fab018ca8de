"""Data-parallel training. Usage: torchrun --standalone --nproc-per-node 2 distributed.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ortmodule import ORTModule

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 4))
model = DistributedDataParallel(ORTModule(model))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(101):
    x = torch.randn(64, 32)
    loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
