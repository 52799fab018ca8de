"""A plain training loop. One line is new."""

import torch
from torch import nn

import ortmodule

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 4))
model = ortmodule.ORTModule(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(201):
    x = torch.randn(64, 32)
    loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

print(ortmodule.explain(model))
