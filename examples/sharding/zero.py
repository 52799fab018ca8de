"""DeepSpeed's ZeRO through Trainer. Usage: torchrun --standalone --nproc-per-node 2 zero.py FOLDER [STAGE]"""

import sys

import torch
import transformers

import ortmodule

folder, stage = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 3
config = dict(zero_optimization=dict(stage=stage), train_micro_batch_size_per_gpu="auto", gradient_clipping="auto")
arguments = transformers.TrainingArguments(
    folder, deepspeed=config, max_steps=20, logging_steps=5, learning_rate=3e-3, save_strategy="no", report_to=[]
)
sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4)
model = ortmodule.ORTModule(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False)))

counting = [(start + torch.arange(16)) % 64 for start in range(64)]
transformers.Trainer(model, arguments, train_dataset=[dict(input_ids=ids, labels=ids) for ids in counting]).train()
