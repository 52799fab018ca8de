"""Seeded random groups, each with the same computation written in eager PyTorch."""

import random
from typing import NamedTuple

import torch

from ortmodule_kernels import rng
from ortmodule_kernels.generated import Builder, Output

SPECIAL = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0])
SEED, P = 2**62 + 12345, 0.25


class Value(NamedTuple):
    index: int
    eager: object  # a function of the input tensors and the whole shape
    wide: bool


class RandomGroup:
    """Comparisons read only inputs, and functions get arguments in a tame range, so rounding cannot flip a result."""

    def __init__(self, seed, dtype=torch.float32):
        self.random, self.builder, self.dtype = random.Random(seed), Builder(), dtype
        self.kinds = ["full", "full", self.random.choice(["column", "row", "some", "scalar"]), "mask"]
        self.pointwise = self.random.random() < 0.3
        self.kinds += ["label"] * (not self.pointwise)
        self.inputs = [self.declare(position, kind) for position, kind in enumerate(self.kinds)]
        self.seed, self.scale = self.builder.number(torch.int64), self.builder.number(torch.float32)
        self.values = self.inputs[:3]
        for _ in range(self.random.randint(4, 9)):
            self.values.append(self.grow())
        outputs = [self.output(value) for value in [self.values[-1], *self.random.sample(self.values[3:], 2)]]
        self.group = self.builder.finish([output for output, _ in outputs])
        self.expected = [eager for _, eager in outputs]

    def declare(self, position, kind):
        wide = kind not in ("row", "scalar", "label")
        dtype = {"mask": torch.bool, "label": torch.int64}.get(kind, self.dtype)
        return Value(self.builder.tensor(dtype, wide), lambda tensors, shape: tensors[position], wide)

    def apply(self, op, function, *operands, wide=None):
        index = self.builder.apply(op, *(operand.index for operand in operands))
        wide = any(operand.wide for operand in operands) if wide is None else wide
        return Value(index, lambda *call: function(*(operand.eager(*call) for operand in operands)), wide)

    def constant(self, value):
        return Value(self.builder.constant(value, self.dtype), lambda *_: torch.tensor(value, dtype=self.dtype), False)

    def grow(self):
        choose, builder = self.random.choice, self.builder
        x, y = choose(self.values[-2:]), choose(self.values)
        kinds = ["binary", "binary", "unary", "positive", "where", "dropout", "scale", "cast"]
        match choose(kinds + ["reduce", "reduce", "reduce", "label"] * (not self.pointwise)):
            case "binary":
                op = choose(["add", "sub", "mul", "maximum", "minimum"])
                return self.apply(op, getattr(torch, op), x, y)
            case "unary":
                op = choose(["neg", "abs", "tanh", "erf", "sigmoid"])
                return self.apply(op, getattr(torch, op), x)
            case "positive":
                tame = self.apply("add", torch.add, self.apply("tanh", torch.tanh, x), self.constant(1.5))
                op = choose(["sqrt", "log", "exp", "div"])
                return self.apply(op, getattr(torch, op), *[y, tame][op != "div" :])
            case "where":
                op, logic = choose(["eq", "ne", "lt", "le"]), choose(["and", "or"])
                compared = self.apply(op, getattr(torch, op), self.inputs[0], self.inputs[2])
                masked = self.apply("not", torch.logical_not, self.inputs[3])
                condition = self.apply(logic, getattr(torch, f"logical_{logic}"), compared, masked)
                return self.apply("where", torch.where, condition, x, y)
            case "dropout":
                keep = builder.apply("keep", self.seed, builder.constant(rng.drop_threshold(P), torch.int64))
                mask = builder.cast(keep, self.dtype)
                drawn = Value(mask, lambda _, shape: rng.keep_mask(SEED, shape, P, "cpu").to(self.dtype), True)
                return self.apply("mul", torch.mul, x, drawn)
            case "scale":
                return self.apply("mul", torch.mul, x, Value(self.scale, lambda *_: 0.3, False))
            case "cast":
                other = choose([torch.float16, torch.bfloat16, torch.float32])
                source = self.inputs[1]
                index = builder.cast(builder.cast(source.index, other), self.dtype)
                cast = Value(index, lambda *call: source.eager(*call).to(other).to(self.dtype), True)
                return self.apply("add", torch.add, x, cast)
            case "reduce":
                op, function = choose([("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax)])
                return self.apply(op, lambda x: function(x, -1, keepdim=True), self.whole(x), wide=False)
        label = self.inputs[4]
        if self.random.random() < 0.5:
            return self.apply("pick", lambda x, label: x.gather(-1, label), self.whole(x), label, wide=False)
        index = builder.apply("is_column", label.index)
        hot = Value(index, lambda tensors, shape: torch.arange(shape[-1]) == tensors[4], True)
        return self.apply("where", torch.where, hot, x, y)

    @staticmethod
    def whole(value, wide=True):
        return value._replace(eager=lambda ts, shape: value.eager(ts, shape).expand(*shape[:-1], shape[-1] ** wide))

    def output(self, value):
        kind = "plain" if self.pointwise else self.random.choice(["plain", "summed", "joined"])
        wide = value.wide or self.pointwise or kind == "joined"
        eager = self.whole(value, wide).eager
        if kind == "joined":
            other = self.whole(self.random.choice(self.values))
            parts = (value.index, other.index)
            return Output(parts, self.dtype), lambda *call: torch.cat([eager(*call), other.eager(*call)], -1)
        if kind == "summed":
            output = Output((value.index,), self.dtype, wide, summed=True)
            return output, lambda ts, shape: eager(ts, shape).reshape(-1, *shape[-1:] * wide).sum(0)
        return Output((value.index,), self.dtype, wide), eager

    def tensors(self, shape, special=False):
        """Inputs that broadcast to `shape`, in odd layouts."""
        narrow = (*shape[:-1], 1)
        some = (*(self.random.choice([1, size]) for size in shape[:-1]), shape[-1])
        shapes = {"column": shape[-1:], "row": narrow, "label": narrow, "some": some, "scalar": ()}
        return [self.strided(self.fill(kind, shapes.get(kind, shape), shape[-1], special)) for kind in self.kinds]

    def fill(self, kind, shape, columns, special):
        if kind in ("mask", "label"):
            return torch.rand(shape) < 0.5 if kind == "mask" else torch.randint(columns, shape)
        x = torch.randn(shape)
        if special and kind == "full":
            x.view(-1)[torch.randint(x.numel(), SPECIAL.shape)] = SPECIAL
        return x.to(self.dtype)

    def strided(self, x):
        if x.ndim == 0:
            return x
        match self.random.choice(["dense", "dense", "permuted", "padded", "stepped", "expanded"]):
            case "permuted":
                order = self.random.sample(range(x.ndim), x.ndim)
                return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])
            case "padded":
                return torch.cat([x[..., :1], x], -1)[..., 1:]
            case "stepped":
                return torch.stack([x, x], -1)[..., 0]
            case "expanded" if x.ndim > 1:
                return x[:1].expand(x.shape)
        return x

    def check(self, kernel, shape, special=False, device="cpu"):
        tensors = self.tensors(shape, special)
        results = kernel(*(tensor.to(device) for tensor in tensors), SEED, 0.3)
        assert kernel.is_generated
        tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[self.dtype]
        for found, eager in zip(results, self.expected, strict=True):
            expected = eager(tensors, shape)
            scale = max(1.0, expected.nan_to_num(0, 0, 0).abs().max().item())
            torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=tolerance * scale, equal_nan=True)
