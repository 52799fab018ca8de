"""300 steps of fine-tuning a pretrained model on real text stay on eager's loss curve."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from ortmodule import ORTModule, explain

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, ROWS, WINDOW = 300, 8, 20


def batches(tokenizer):
    """Padded paragraphs of Python's help, each labelled with its topic."""
    texts = [text.split("\n\n") for text in topics.values()]
    texts = [paragraphs for paragraphs in texts if len(paragraphs) > 60]
    rng = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        labels = torch.randint(len(texts), (ROWS,), generator=rng)
        rows = [texts[label][torch.randint(len(texts[label]), (), generator=rng)] for label in labels]
        yield {**tokenizer(rows, padding=True, truncation=True, max_length=48, return_tensors="pt"), "labels": labels}


def loss_curve(model, batches, bf16):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), []
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.sweep
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 2e-2)], ids=["float32", "bfloat16"])
def test_the_loss_follows_eagers(bf16, tolerance):
    data = list(batches(transformers.AutoTokenizer.from_pretrained(MODEL)))
    classes = 1 + max(int(batch["labels"].max()) for batch in data)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=classes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    ).train()
    wrapped = ORTModule(copy.deepcopy(model))
    found, expected = (loss_curve(net, data, bf16) for net in (wrapped, model))
    print(f"loss {expected[:WINDOW].mean():.3f} to {expected[-WINDOW:].mean():.3f}; {(found - expected).abs().max()=}")
    assert explain(wrapped).graphs and expected[-WINDOW:].mean() < 0.8 * expected[:WINDOW].mean()
    torch.testing.assert_close(*(x.view(-1, WINDOW).mean(1) for x in (found, expected)), rtol=tolerance, atol=0)
