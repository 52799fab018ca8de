"""Fine-tune an ONNX file that `torch.onnx.export` wrote, with no model source, and ship the result."""

import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import ortmodule


def someone_elses_export(path):
    """Stands for a file that you were given. Nothing below sees this model."""

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(32, 32)
            self.encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
            self.head = nn.Linear(32, 2)

        def forward(self, tokens):
            return self.head(self.encoder(self.embedding(tokens)).mean(1))

    names = {"input_names": ["tokens"], "output_names": ["logits"], "dynamic_axes": {"tokens": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):  # the newer exporter works as well, but needs onnxscript
        torch.onnx.export(Classifier().eval(), (batch()[0],), path, dynamo=False, **names)


def batch():
    """The task: is the token 7 there?"""
    tokens = torch.randint(32, (64, 16))
    return tokens, (tokens == 7).any(1).long()


def accuracy(model):
    tokens, labels = batch()
    with torch.no_grad():
        return (model.eval()(tokens=tokens).argmax(1) == labels).float().mean().item()


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    given, tuned = Path(folder, "given.onnx"), Path(folder, "tuned.onnx")
    someone_elses_export(given)

    model = ortmodule.from_onnx(given, frozen=["embedding.weight"])
    print(f"accuracy before: {accuracy(model):.0%}")
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=3e-3)
    for _ in range(150):
        tokens, labels = batch()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), labels).backward()
        optimizer.step()
    print(ortmodule.explain(model))

    ortmodule.export(model, (tokens,), tuned)
    after = accuracy(ortmodule.from_onnx(tuned))
    print(f"accuracy of the new file: {after:.0%}")
    assert after > 0.9
