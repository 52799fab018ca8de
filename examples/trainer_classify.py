"""Teaches DistilBERT which page of Python's manual a paragraph is from. Usage: python trainer_classify.py FOLDER"""

import sys
from pydoc_data.topics import topics

import transformers

from ortmodule import ORTModule

NAME = "distilbert/distilbert-base-uncased"
PAGES = ("compound", "debugger", "formatstrings", "string-methods")


def load_model():
    return transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(PAGES))


def make_trainer(model, folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    paragraphs = [(text, label) for label, page in enumerate(PAGES) for text in topics[page].split("\n\n")]
    rows = [{**tokenizer(text, truncation=True, max_length=128), "label": label} for text, label in paragraphs]
    options = {"per_device_train_batch_size": 8, "max_steps": 100, "logging_steps": 10, "report_to": []} | options
    arguments = transformers.TrainingArguments(folder, **options)
    return transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


if __name__ == "__main__":
    model = load_model()
    model = ORTModule(model)  # the one line
    trainer = make_trainer(model, sys.argv[1])
    trainer.train()
    trainer.save_model()
