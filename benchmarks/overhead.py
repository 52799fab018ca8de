#!/usr/bin/env python3
"""What wrapping costs on models too small to gain from it, and whether memory stays flat over many steps."""

import statistics
import time
from pathlib import Path

import torch
from torch import nn

from ortmodule import ORTModule

MODELS = {
    "one layer": lambda: nn.Linear(16, 16),
    "three layers": lambda: nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)),
}
X = torch.randn(8, 16)


def forward(model):
    model(X)


def inference(model):
    with torch.no_grad():
        model(X)


def step(model):
    model(X).sum().backward()


def microseconds(action, model, calls=200):
    start = time.perf_counter()
    for _ in range(calls):
        action(model)
    return 1e6 * (time.perf_counter() - start) / calls


def resident_kib():
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith("RssAnon")).split()[1])


def main():
    for name, build in MODELS.items():
        model = build()
        net = ORTModule(model)
        for action in (inference, forward, step):
            rounds = [[microseconds(action, own) for own in (model, net)] for _ in range(15)]
            eager, wrapped = map(statistics.median, zip(*rounds))
            print(
                f"{name}, {action.__name__}: eager {eager:.0f} µs, wrapped {wrapped:.0f} µs, {wrapped - eager:+.0f} µs"
            )
    before = resident_kib()
    microseconds(step, net, 10_000)
    print(f"resident memory after 10,000 more steps: {resident_kib() - before:+} KiB")


if __name__ == "__main__":
    main()
