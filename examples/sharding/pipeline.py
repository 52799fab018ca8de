"""A pipeline with one stage on each rank. Usage: torchrun --standalone --nproc-per-node 2 pipeline.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import ortmodule

dist.init_process_group("gloo")
part = ortmodule.ORTModule(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)))
stage = PipelineStage(part, dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.cross_entropy)
optimizer = torch.optim.AdamW(part.parameters(), lr=3e-3)

torch.manual_seed(0)  # the first stage needs the inputs, and the last their labels
for step in range(41):
    x, losses = torch.randn(64, 32), []
    schedule.step(*[x] * stage.is_first, target=x[:, :4].argmax(1), losses=losses)
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0 and stage.is_last:
        print(f"step {step}: loss {torch.stack(losses).mean().item():.3f}")

dist.destroy_process_group()
