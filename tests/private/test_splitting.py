"""A graph break inside a loop, a `with` or a `try` leaves the code around it in graphs."""

import contextlib
import importlib.util
import random

import pytest
import torch
import torch.nn.functional as F

import ortmodule
from ortmodule import ORTModule, explain
from parity import assert_parity, heavy_nodes, randn, train_step
from small_models import Mlp, Program

CALLS = 0


def routed(m, x):
    hidden = m.features(x)
    total, choice = torch.zeros(len(x), 3), x.argmax(1) % 3
    for expert in choice.unique():
        (rows,) = torch.where(choice == expert)
        total.index_add_(0, rows, F.linear(hidden[rows], m.head.weight) * (1 + expert))
    return total


def dropped(m, x):
    for index in range(4):
        if random.random() < 0.3:
            continue
        x = F.linear(x, m.body.weight[:6]).tanh()
        if x.sum() > 3 + index:
            break
    else:
        x = x * 2
    return m.body(x)


def until_small(m, x):
    steps: int = 0
    while x.abs().max() > 0.5:
        x = x @ m.body.weight[:6].T / 2
        steps += 1
        if steps > 5:
            return m.body(x), -1
    return m.body(x), steps


def under_flags(m, x):
    scale = x.max().item()
    with torch.backends.cudnn.flags(enabled=False), contextlib.ExitStack():
        hidden = F.linear(x[x[:, 0] < 9], m.body.weight) * scale
    return m.head(hidden)


def with_cleanup(m, x):
    global CALLS
    try:
        hidden = F.linear(x, m.body.weight)
        if hidden.sum() > 0:
            raise KeyError(len(x))
    except KeyError as error:
        hidden = hidden * error.args[0]
    finally:
        CALLS += 1
    del x
    return m.head(hidden)


def carried(m, x):
    """`last` is known to the loop alone, and lives from one turn to the next."""
    results = []
    for index, row in enumerate(x):
        print(end="")
        if index:
            results.append(F.linear(row, m.body.weight) * last)  # noqa: F821
        last = row.sum()  # noqa: F841
    return torch.stack(results)


def comprehended(m, x):
    parts = [F.linear(x[x[:, column] > -9], m.body.weight) for column in range(3) if x[:, column].sum() < 99]
    return {index: part[part[:, 0] < 9] @ m.head.weight.T for index, part in enumerate(parts)}


def closed_over(m, x):
    def project():
        return F.linear(x, m.body.weight)

    for _ in range(2):
        for _ in range(2):
            x = x * x.max().item() / 3
        result = project()
    return result


def clean_loop_after_a_break(m, x):
    print(end="")
    for _ in range(3):
        x = F.linear(x, m.body.weight[:6])
    return m.body(x)


FORWARDS = [routed, dropped, until_small, under_flags, with_cleanup, carried, comprehended, closed_over]


@pytest.mark.parametrize("forward", FORWARDS)
def test_the_work_stays_in_graphs(wrap, forward):
    def run(net):
        for _ in range(4):
            result = train_step(net, randn(5, 6))
            assert bool(heavy_nodes(result)) != isinstance(net, ORTModule)
            yield result

    assert_parity(wrap, Program(forward), run)


def test_a_loop_without_a_break_stays_one_graph():
    net = ORTModule(Program(clean_loop_after_a_break))
    net(randn(5, 6))
    assert len(explain(net).graphs) == 1


class Derived(Mlp):
    def forward(self, x, *more, gain=2, **others):
        for each in (x, *more):
            if each.sum() > 0:
                x = super().forward(each).repeat(1, 2) * gain + len(others)
        return self.body(x)


def test_a_method_keeps_super_and_its_arguments(wrap):
    assert_parity(wrap, Derived(), lambda net: [train_step(net, randn(5, 6), randn(5, 6).abs(), other=1)])


def test_a_call_that_needs_no_split_keeps_its_whole_graph():
    class Talking(Mlp):
        def forward(self, x, talks):
            for _ in range(2):
                x = F.linear(x, self.body.weight[:6])
                if talks:
                    print(end="")
            return x

    net, x = ORTModule(Talking()), randn(5, 6)
    for talks in (False, True):
        net(x, talks)
    y = net(x, False)
    assert not any(node and node.name() == "BackwardBackward" for node, _ in y.grad_fn.next_functions)


def test_an_error_names_the_users_line():
    def forward(m, x):
        for _ in range(2):
            if x.sum() > 0:
                raise KeyError("positive")
        return m.body(x)

    with pytest.raises(KeyError) as caught:
        ORTModule(Program(forward))(torch.ones(5, 6))
    assert "positive" in str(caught.traceback[-1].statement)


@pytest.mark.may_fall_back
def test_a_file_that_was_edited_after_its_import_is_not_believed(wrap, tmp_path):
    source = "def forward(m, x):\n    for _ in range(2):\n        x = x * x.max().item() + 1\n    return m.body(x)\n"
    (file := tmp_path / "edited.py").write_text(source)
    specification = importlib.util.spec_from_file_location("edited", file)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    file.write_text(source.replace("+ 1", "- 1"))
    with pytest.warns(ortmodule.FallbackWarning, match="edited.py"):
        assert_parity(wrap, Program(module.forward), lambda net: [train_step(net, randn(5, 6))])
