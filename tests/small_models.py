"""Models and scenarios that many tests share."""

import torch
from torch import nn

from parity import randn, train_step


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 8)
        self.head = nn.Linear(8, 3)

    def features(self, x):
        return torch.tanh(self.body(x))

    def forward(self, x):
        return self.head(self.features(x))


def conv_net():
    return nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3))


def three_steps(*shape):
    def run(net):
        for _ in range(3):
            yield train_step(net, randn(*shape))

    return run


class Program(Mlp):
    """An Mlp whose forward is `function(self, *arguments)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
