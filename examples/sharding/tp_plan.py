"""Transformers' own plan for tensor parallelism. Usage: torchrun --standalone --nproc-per-node 2 tp_plan.py FOLDER"""

import sys

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import ortmodule

dist.init_process_group("gloo")
if dist.get_rank() == 0:  # in place of a pretrained model
    sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False)).save_pretrained(sys.argv[1])
dist.barrier()

sharding = DistributedConfig(tp_size=dist.get_world_size(), tp_plan="auto")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=sharding)
model = ortmodule.ORTModule(model).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)

torch.manual_seed(0)  # all ranks see one batch
for step in range(21):
    ids = (torch.randint(64, (8, 1)) + torch.arange(16)) % 64  # counting
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
