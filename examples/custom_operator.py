"""An operator of your own, with its gradient: in an ONNX file that names it, and in a PyTorch model."""

import tempfile
from pathlib import Path

import onnx
import torch

import ortmodule


def snake(x, frequency, *, gain=1.0):
    return x + gain * torch.sin(frequency * x) ** 2


def snake_gradient(dy, x, frequency, *, gain=1.0):
    slope = dy * gain * torch.sin(2 * frequency * x)
    return dy + slope * frequency, (slope * x).sum(0)


call_snake = ortmodule.register_operator("example::Snake", snake, snake_gradient)

TEXT = """
<ir_version: 10, opset_import: ["": 21, "example": 1]>
model (float[N, 3] x) => (float[N, 3] y) <float[3] frequency = {1, 1, 1}> {
    y = example.Snake <gain = 0.5> (x, frequency)
}
"""

with tempfile.TemporaryDirectory() as folder:
    onnx.save(onnx.parser.parse_model(TEXT), Path(folder, "snake.onnx"))
    model = ortmodule.from_onnx(Path(folder, "snake.onnx")).train()

x, truth = torch.linspace(-1, 1, 96).reshape(32, 3), torch.tensor([0.6, 1.2, 1.5])
target = call_snake(x, truth, gain=0.5)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(150):
    optimizer.zero_grad()
    (model(x) - target).square().mean().backward()
    optimizer.step()
print(f"learned {model.frequency.detach()}, where the truth is {truth}")
assert torch.allclose(model.frequency, truth, atol=0.01)
