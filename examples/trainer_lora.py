"""LoRA fine-tuning with Transformers' Trainer. Usage: python trainer_lora.py OUTPUT_FOLDER"""

import sys

import peft
import torch
import transformers

from ortmodule import ORTModule

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
model = transformers.LlamaForCausalLM(config)  # or AutoModelForCausalLM.from_pretrained(...)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
model = ORTModule(model)

counting = [torch.arange(start, start + 24) % 64 for start in range(160)]
arguments = transformers.TrainingArguments(
    sys.argv[1], num_train_epochs=2, learning_rate=1e-2, logging_steps=10, disable_tqdm=True, report_to=[]
)
trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in counting])
trainer.train()
trainer.save_model()
