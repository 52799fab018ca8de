"""Writes a program as Python, line by line. Eager tries each line, and one that it refuses is drawn again."""

import ast
import dataclasses
import pprint
import random
import textwrap
import warnings

import torch

from random_programs.judge import LAYOUTS, Trial, is_well_conditioned
from random_programs.steps import STEPS

_IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch.utils.checkpoint import checkpoint\n"
_SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 16, 17, 18, 33]
_MOST_ELEMENTS = 40_000
_ATTEMPTS = 12  # at one kind of step


@dataclasses.dataclass
class Value:
    """A variable of the program. In an f-string it is its name."""

    name: str
    shapes: list[torch.Size]  # in each call

    def __str__(self):
        return self.name

    @property
    def shape(self):
        return tuple(self.shapes[0])


class Draw:
    """What a step draws its operands and options from."""

    def __init__(self, rng, values, trial):
        self.rng, self.values = rng, values
        self.trial = dataclasses.replace(trial, parameters=dict(trial.parameters), buffers=dict(trial.buffers))

    def one(self, *options):
        return self.rng.choice(options)

    def size(self):
        return self.one(*_SIZES)

    def axis(self, x):
        return self.rng.randrange(-len(x.shape), len(x.shape))

    def axes(self, x):
        return tuple(self.rng.sample(range(len(x.shape)), self.rng.randint(1, len(x.shape))))

    def index(self, x):
        """What stands between the brackets of a view."""
        parts = [":", ":", "1:", ":-1", "::2", "1::3", ":1", "-2:", "1:4", "0", "-1", "2:2"]
        chosen = self.rng.choices(parts, k=self.rng.randint(1, len(x.shape)))
        return ", ".join(self.one(chosen, ["...", *chosen]))

    def other(self, x):
        """A value that broadcasts with `x`."""

        def fits(a, b):
            return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1]))

        return self.one(*(y for y in self.values if all(map(fits, x.shapes, y.shapes))))

    def weight(self, *shape):
        """A parameter: a new one, or at times one that is in use."""
        shared = [name for name, own in self.trial.parameters.items() if own == shape]
        name = self.one(*shared, *[f"w{len(self.trial.parameters)}"] * 2)
        self.trial.parameters[name] = shape
        return f"self.{name}"

    def maybe_weight(self, *shape):
        return self.weight(*shape) if self.rng.random() < 0.7 else None

    def buffer(self, *shape):
        """A buffer of positive numbers."""
        name = f"b{len(self.trial.buffers)}"
        self.trial.buffers[name] = shape
        return f"self.{name}"

    def step(self, kind, x):
        return self.one(*STEPS[kind])(self, x)


class Program:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.trial = _draw_trial(self.rng)
        self.values = [Value(name, list(map(torch.Size, self.trial.shapes))) for name in "yx"]
        self.lines = []

    def extend(self, step):
        """Adds a line by `step`, and says whether eager took it."""
        draw = Draw(self.rng, self.values, self.trial)
        x = draw.one(*self.values[-1:] * 3, draw.one(*self.values))
        try:
            line, name = step(draw, x), f"v{len(self.lines)}"
            is_expression = isinstance(ast.parse(line).body[0], ast.Expr)
            lines = [*self.lines, f"{name} = {line}" if is_expression else line]
            shapes = _try(lines, [*map(str, self.values), *[name] * is_expression], draw.trial)
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError):
            return False
        self.lines, self.trial = lines, draw.trial
        self.values += [Value(name, shapes)] * is_expression
        return True

    def source(self):
        """A script that checks the program. It returns each value that no line reads, and one more."""
        names = [node for node in ast.walk(ast.parse("\n".join(self.lines))) if isinstance(node, ast.Name)]
        read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
        shown = self.values[-1], self.rng.choice(self.values)
        results = [x.name for x in self.values[:1:-1] if x.name not in read or x in shown] or ["x * y"]
        imports = f"{_IMPORTS}\nfrom random_programs.judge import Trial, check\n"
        trial = pprint.pformat(self.trial, width=110, sort_dicts=False)
        return f"{imports}\n\n{_forward(self.lines, results)}\n\ntrial = {trial}\ncheck(forward, trial)\n"


def generate(seed):
    program = Program(seed)
    for _ in range(program.rng.randint(4, 10)):
        steps = STEPS[program.rng.choice(list(STEPS))]
        any(program.extend(program.rng.choice(steps)) for _ in range(_ATTEMPTS))
    return program.source()


def _draw_trial(rng):
    rank = rng.choice([2, 3, 3, 4, 4, 4])
    shape = [rng.choice(_SIZES) for _ in range(rank)]
    while torch.Size(shape).numel() > _MOST_ELEMENTS // 8:
        shape[rng.randrange(rank)] = rng.choice([2, 3, 5])
    changing = rng.sample(range(rank), rng.choice([1, 1, 2]))
    shapes = [tuple(shape)]
    for _ in range(rng.choice([0, 1, 1, 2])):
        sizes = {axis: rng.choice([0, 1, 2, 3, 4, 9, shape[axis], shape[axis] + 1]) for axis in changing}
        shapes.append(tuple(sizes.get(axis, size) for axis, size in enumerate(shape)))
    layouts = [tuple(rng.choices([*LAYOUTS, "contiguous", "contiguous"], k=2)) for _ in range(2)]
    return Trial(
        shapes,
        layouts=[layouts[rng.random() < 0.2] for _ in shapes],
        trained=rng.choice([(True, True), (True, True), (True, False), (False, True), (False, False)]),
        schedule=rng.choice(["in turn", "together", "twice"]),
        settings={"memory_opt_level": rng.choice([0, 0, 1])},
    )


def _forward(lines, results):
    body = "\n".join([*lines, f"return [{', '.join(results)}]"])
    return f"def forward(self, x, y):\n{textwrap.indent(body, '    ')}\n"


def _try(lines, names, trial):
    """The last name's shape in each call, if eager can train on all of the named values."""
    scope, shapes = {}, []
    exec(_IMPORTS + _forward(lines, names), scope)

    def forward(self, x, y):
        results = scope["forward"](self, x, y)
        shapes.append(results[-1].shape)
        if results[-1].numel() > _MOST_ELEMENTS or not results[-1].is_floating_point():
            raise ValueError("not a value to go on with")
        return results

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not is_well_conditioned(forward, trial):
            raise ValueError("rounding decides the result")
    if not shapes[0].numel() or not shapes[0]:  # later lines would have nothing to work on
        raise ValueError("empty or a scalar in the first call")
    return shapes[: len(trial.shapes)]
