"""Fine-tunes SmolLM2-135M on Python's own manual with TRL's SFTTrainer. Usage: python trl_sft.py OUTPUT_FOLDER"""

import sys
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl

from ortmodule import ORTModule

NAME = "HuggingFaceTB/SmolLM2-135M"


def load_model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def make_trainer(model, folder, **options):
    paragraphs = {" ".join(paragraph.split()) for page in topics.values() for paragraph in page.split("\n\n")}
    text = datasets.Dataset.from_dict({"text": sorted(each for each in paragraphs if 300 < len(each) < 600)})
    options = {"per_device_train_batch_size": 4, "max_steps": 40, "logging_steps": 5, "report_to": []} | options
    config = trl.SFTConfig(folder, use_cpu=not torch.cuda.is_available(), **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return trl.SFTTrainer(model, config, train_dataset=text, processing_class=tokenizer)


if __name__ == "__main__":
    model = load_model()
    model = ORTModule(model)  # the one line
    trainer = make_trainer(model, sys.argv[1])
    trainer.train()
    trainer.save_model()
