"""Seeded random programs must train as they do in eager. One that does not is printed as a script."""

import ctypes
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch

from random_programs.child import MOST_BYTES, Child, run_script
from random_programs.generator import Program, generate
from random_programs.judge import Trial, check
from random_programs.steps import STEPS

IN_CI, IN_SWEEP = 6, 300


@pytest.fixture(scope="module")
def child():
    child = Child()
    yield child
    child.close()


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.sweep] * (seed >= IN_CI)) for seed in range(IN_SWEEP)]
)
def test_random_program(child, tmp_path, seed):
    script = tmp_path / "program.py"
    script.write_text(child.call(generate, seed))
    print(f"# PYTHONPATH=tests python {script}\n{script.read_text()}")
    child.call(run_script, script)


@pytest.mark.parametrize("kind", STEPS)
def test_eager_takes_every_step(kind):
    """A step with a mistake in it would otherwise be drawn again for ever, and test nothing."""
    for step in STEPS[kind]:
        assert any(Program(seed).extend(step) for seed in range(200)), f"line {step.__code__.co_firstlineno}"


@pytest.mark.parametrize(
    ("wrong", "name"), [(lambda x: x * 1.001, "result 0"), (lambda x: x.detach(), "gradient of x")]
)
def test_a_difference_is_noticed(wrong, name):
    def forward(self, x, y):
        return [(wrong(x) if torch.compiler.is_compiling() else x) + y]

    with pytest.raises(AssertionError, match=name):
        check(forward, Trial([(3, 5)], [("padded", "reversed")]))


@pytest.mark.sweep
def test_a_crash_or_too_much_memory_fails_one_program_only(child):
    with pytest.raises(BrokenProcessPool):
        child.call(ctypes.string_at, 0)
    with pytest.raises(MemoryError):
        child.call(bytearray, MOST_BYTES)
    assert child.call(generate, 0) == generate(0)
