"""Python inside forward means what it means in eager."""

import collections
import contextlib
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortmodule import ORTModule, explain
from parity import assert_parity, randn, train_step
from small_models import Mlp, Program, three_steps

ARITHMETIC = {
    "round to tens": lambda n: round(n, -1),
    "round by keyword": lambda n: round(n, ndigits=-1),
    "round as a method": lambda n: n.__round__(-1),
    "round to no digits": lambda n: round(n, 0),
    "round a half": lambda n: round(n / 2),
    "round a fraction": lambda n: round(n / 7, 1),
    "round a fraction to tens": lambda n: round(n * 1.5, -1),
    "floor below zero": lambda n: (10 - n) // 4 + (10 - n) % 4 + n % -4,
    "truncate": lambda n: int((10 - n) / 4) + math.trunc(-n / 4),
    "ceil": lambda n: math.ceil(-n / 4) + math.floor(math.sqrt(n)),
    "negative power": lambda n: n**-1 + 2 ** (13 - n),
    "fraction's remainder": lambda n: -n / 3 % 2 + n // 2.5,
    "bits": lambda n: (n >> 1) + (n << 1) + (n & 6) + (n | 1) + (n ^ 5) + ~n,
    "bit length": lambda n: n.bit_length(),
    "truth": lambda n: (n > 13) + (n > 20) + (n and 3),
    "extremes": lambda n: max(n, 14.5) + min(n / 2, 7) + abs(14 - n),
    "logarithm": lambda n: math.log2(n) + math.log(n),
    "text": lambda n: len(f"{n * 7}") + len(str(n * 7)),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_a_size_that_changes(wrap, name):
    def run(net):
        for rows in (12, 20, 15, 27, 25):
            yield train_step(net, randn(rows, 6))

    formula = ARITHMETIC[name]
    assert_parity(wrap, Program(lambda m, x: (m.body(x) * formula(len(x)) / 50, formula(len(x)) > 0)), run)


def folded(x):
    return abs(x)


def scaled(x, by=2.0, *, plus=0.0):
    return x * by + plus


class Patched(Mlp):
    gain = 1.0

    @staticmethod
    def static():
        return 1.0

    @classmethod
    def by_class(cls):
        return 1.0

    @property
    def computed(self):
        return self.static() * self.by_class()

    def forward(self, x):
        return self.head(F.relu(folded(scaled(self.features(x))))) * self.gain * self.computed * max(1, 2)


LATER = {
    "builtin shadowed": lambda patch, net: patch.setitem(globals(), "max", min),
    "builtin shadowed in a callee": lambda patch, net: patch.setitem(globals(), "abs", torch.square),
    "function redefined": lambda patch, net: patch.setitem(globals(), "folded", torch.sin),
    "code reloaded": lambda patch, net: patch.setattr(folded, "__code__", (lambda x: x.cos()).__code__),
    "default changed": lambda patch, net: patch.setattr(scaled, "__defaults__", (3.0,)),
    "keyword default changed": lambda patch, net: patch.setattr(scaled, "__kwdefaults__", {"plus": 1.0}),
    "method overridden": lambda patch, net: patch.setattr(Patched, "features", lambda m, x: m.body(x), raising=False),
    "method replaced": lambda patch, net: patch.setattr(Mlp, "features", lambda m, x: m.body(x)),
    "method shadowed": lambda patch, net: patch.setitem(vars(net), "features", net.body),
    "static method replaced": lambda patch, net: patch.setattr(Patched, "static", staticmethod(lambda: 2.0)),
    "class method replaced": lambda patch, net: patch.setattr(Patched, "by_class", classmethod(lambda cls: 2.0)),
    "property replaced": lambda patch, net: patch.setattr(Patched, "computed", property(lambda m: 2.0)),
    "class attribute changed": lambda patch, net: patch.setattr(Patched, "gain", 2.0),
    "class attribute shadowed": lambda patch, net: patch.setitem(vars(net), "gain", 2.0),
    "torch function replaced": lambda patch, net: patch.setattr(F, "relu", torch.sin),
    "forward reloaded": lambda patch, net: patch.setattr(Patched.forward, "__code__", Mlp.forward.__code__),
}


@pytest.mark.parametrize("name", LATER)
def test_a_name_means_something_else_later(wrap, monkeypatch, name):
    def run(net):
        yield train_step(net, randn(4, 6))
        with monkeypatch.context() as patch:
            LATER[name](patch, net)
            yield train_step(net, randn(4, 6))
        yield train_step(net, randn(4, 6))

    assert_parity(wrap, Patched(), run)


def caught(look_up):
    def read(table):
        try:
            return look_up(table)
        except KeyError:
            return 1

    return read


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict, collections.ChainMap])
@pytest.mark.parametrize("read", [caught(lambda table: table["gain"]), caught(lambda table: table.pop("gain"))])
def test_a_key_that_was_absent_appears(wrap, kind, read):
    table = kind()

    def run(net):
        table.clear()
        yield train_step(net, randn(3, 6))
        table["gain"] = 3
        yield train_step(net, randn(3, 6))

    assert_parity(wrap, Program(lambda m, x: m.features(x) * read(table)), run)


def test_a_builtin_is_shadowed_in_another_module(wrap):
    names = {}
    exec("def fold(x): return abs(x)", names)
    fold = names["fold"]

    def run(net):
        yield train_step(net, randn(4, 6))
        names["abs"] = torch.square
        yield train_step(net, randn(4, 6))
        del names["abs"]

    assert_parity(wrap, Program(lambda m, x: fold(m.body(x))), run)


class Cache(collections.OrderedDict):
    pass


def ordered():
    return collections.OrderedDict(a=1.0, b=2.0, c=3.0)


CONTAINERS = {
    "move to end": (ordered, lambda c, key: c.move_to_end(key)),
    "move to front": (ordered, lambda c, key: c.move_to_end(key, last=False)),
    "unbound move": (ordered, lambda c, key: collections.OrderedDict.move_to_end(c, key)),
    "move in a subclass": (lambda: Cache(ordered()), lambda c, key: c.move_to_end(key)),
    "oldest out": (ordered, lambda c, key: c.update([c.popitem(last=False)])),
    "pop and put back": (ordered, lambda c, key: c.update({key: c.pop(key)})),
    "pop and put back in a dict": (lambda: dict(ordered()), lambda c, key: c.update({key: c.pop(key)})),
    "setdefault": (dict, lambda c, key: c.setdefault(key, 1.0)),
    "default made": (lambda: collections.defaultdict(list), lambda c, key: c[key].append(1)),
    "counter": (collections.Counter, lambda c, key: c.update([key])),
    "rotate": (lambda: collections.deque("abc"), lambda c, key: c.rotate(1)),
    "reverse a deque": (lambda: collections.deque("abc"), lambda c, key: c.reverse()),
    "reverse": (lambda: list("abc"), lambda c, key: c.reverse()),
    "sort": (lambda: list("abc"), lambda c, key: c.sort(key=lambda item: item != key)),
    "remove and insert": (lambda: list("abc"), lambda c, key: c.insert(0, c.pop(c.index(key)))),
    "toggle in a set": (set, lambda c, key: c.symmetric_difference_update({key})),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_changed_in_forward(wrap, name):
    make, change = CONTAINERS[name]

    def forward(m, x, key):
        change(m.table, key)
        return m.body(x), [] if isinstance(m.table, set) else list(m.table)

    def run(net):
        net.table = table = make()
        for key in "abaacb":
            yield train_step(net, randn(4, 6), key), repr(sorted(table) if isinstance(table, set) else table)

    assert_parity(wrap, Program(forward), run)


def recording(m, x):
    y = m.body(x)
    m.history.append(y.detach().sum())
    m.history.append({"mean": y.mean().item()})
    return y


def test_a_list_that_grows_with_each_step_is_compiled_for_once(wrap, monkeypatch):
    monkeypatch.setattr("ortmodule.private.dynamo.frames.MAX_COMPILATIONS", 3)

    def run(net):
        net.history = []
        for _ in range(6):
            yield train_step(net, randn(4, 6)), net.history[-2], len(net.history), list(net.history[-1])

    assert_parity(wrap, Program(recording), run)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: (m.history.append(x), m.body(sum(m.history)))[1],
        lambda m, x: (m.history.append(x), m.body(sum(m.alias)))[1],
        lambda m, x: (len(m.alias), m.history.append(x), m.body(sum(m.alias)))[2],
        lambda m, x: (m.history.append(x), setattr(m, "history", []), m.body(x))[2],
    ],
)
def test_a_list_is_read_after_it_has_grown(wrap, forward):
    def run(net):
        net.history = net.alias = []
        for _ in range(3):
            yield train_step(net, randn(4, 6)), list(net.history), list(net.alias)

    assert_parity(wrap, Program(forward), run)


def test_a_list_that_is_added_to_becomes_the_one_that_is_read(wrap):
    def run(net):
        net.history, net.alias = [], []
        yield train_step(net, randn(4, 6))
        net.history = net.alias
        yield train_step(net, randn(4, 6))

    assert_parity(wrap, Program(lambda m, x: (m.history.append(x), m.body(x) * (1 + len(m.alias)))[1]), run)


@pytest.mark.parametrize("combine", [lambda y, n: y.sum() * n, lambda y, n: n + y.sum(), lambda y, n: y / n])
def test_a_numpy_scalar_leaves_the_dtype_alone(wrap, combine):
    assert_parity(wrap, Program(lambda m, x: combine(m.body(x), np.exp(-0.5))), three_steps(4, 6))


def test_a_lazy_module_draws_its_weights_in_eagers_turn():
    def weight(wrap):
        model = Program(lambda m, x: m.lazy(x + torch.rand(6)))
        model.lazy = nn.LazyLinear(3)
        torch.manual_seed(1)
        wrap(model)(torch.ones(4, 6))
        return model.lazy.weight

    torch.testing.assert_close(weight(ORTModule), weight(lambda model: model))


def closures():
    found, total = [], 0

    class Collector:
        def add(self, value):
            found.append(value)

        def __call__(self, value):
            found.append(value)

        def count(self, value):
            nonlocal total
            total = total + value

        @staticmethod
        def static(value):
            found.append(value)

        @classmethod
        def by_class(cls, value):
            found.append(value)

        @property
        def into(self):
            return found

    class Made:
        def __init__(self, value):
            found.append(value)

    return Collector, Made, lambda: (list(found), total)


WRITERS = {
    "method": lambda collector, made, value: collector().add(value),
    "call": lambda collector, made, value: collector()(value),
    "nonlocal": lambda collector, made, value: collector().count(value),
    "static": lambda collector, made, value: collector().static(value),
    "class method": lambda collector, made, value: collector().by_class(value),
    "property": lambda collector, made, value: collector().into.append(value),
    "constructor": lambda collector, made, value: made(value),
}


@pytest.mark.parametrize("name", WRITERS)
def test_object_made_in_forward_writes_to_its_closure(wrap, name):
    write = WRITERS[name]

    def forward(m, x, collector, made):
        write(collector, made, m.features(x).square().mean())
        return m.body(x)

    def run(net):
        collector, made, state = closures()
        with torch.no_grad():
            for _ in range(3):
                yield net(randn(4, 6), collector, made), state()

    assert_parity(wrap, Program(forward), run)


def test_object_made_in_forward_reads_a_closure_that_changes(wrap):
    gain = [1.0]

    class Scaler:
        def apply(self, x):
            return x * gain[0]

    def run(net):
        for gain[0] in (1.0, 2.0, 3.0):
            yield train_step(net, randn(4, 6))

    assert_parity(wrap, Program(lambda m, x: Scaler().apply(m.body(x))), run)


def factorise(m, x, matrix):
    try:
        factor = torch.linalg.cholesky(matrix)
    except torch.linalg.LinAlgError:
        factor = torch.linalg.cholesky(matrix + torch.eye(6))
    return m.body(x @ factor)


def look_up(m, x, matrix):
    try:
        return m.body(x)[(9 - 9 * matrix.diagonal()).long()]
    except (KeyError, IndexError):
        return m.body(x)


def in_a_callee(m, x, matrix):
    try:
        x = x @ nn.Identity()(matrix).inverse()
    except Exception:
        x = x * 2
    return m.body(x)


def suppressed(m, x, matrix):
    with contextlib.suppress(RuntimeError):
        x = x @ matrix.inverse()
    return m.body(x)


@contextlib.contextmanager
def forgiving():
    try:
        yield
    except RuntimeError:
        random.random()


def forgiven(m, x, matrix):
    with forgiving():
        x = x @ matrix.inverse()
    return m.body(x)


class Ignoring:
    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        return kind is not None


def ignored(m, x, matrix):
    with Ignoring():
        x = x @ matrix.inverse()
    return m.body(x)


def nested(m, x, matrix):
    try:
        try:
            x = x @ matrix.inverse()
        finally:
            x = x + 1
    except:  # noqa: E722
        x = x * 2
    return m.body(x)


@pytest.mark.parametrize("forward", [factorise, look_up, in_a_callee, suppressed, forgiven, ignored, nested])
def test_an_operators_error_is_caught(wrap, forward):
    def run(net):
        for matrix in (torch.eye(6), torch.zeros(6, 6), torch.eye(6)):
            yield train_step(net, randn(4, 6), matrix)

    assert_parity(wrap, Program(forward), run)


def test_a_handler_of_other_errors_keeps_the_graph_whole():
    def forward(m, x):
        try:
            with torch.autocast("cpu", enabled=False), contextlib.nullcontext():
                return m.head(m.features(x))
        except (KeyError, TypeError):
            return None
        finally:
            m.calls = 1

    net = ORTModule(Program(forward))
    net(randn(4, 6))
    assert len(explain(net).graphs) == 1 and not explain(net).graph_breaks
