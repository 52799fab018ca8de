"""FSDP2. Usage: torchrun --standalone --nproc-per-node 2 fully_sharded.py"""

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import ortmodule

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
for unit in (*model.model.layers, model):
    fully_shard(unit, mesh=mesh)
model = ortmodule.ORTModule(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

torch.manual_seed(dist.get_rank())
for step in range(21):
    ids = (torch.randint(64, (8, 1)) + torch.arange(16)) % 64  # counting
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
