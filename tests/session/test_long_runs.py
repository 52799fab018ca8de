"""Ctrl-C, bad batches, other threads and dropped wrappers."""

import collections
import gc
import random
import signal
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

from ortmodule import ORTModule, explain
from ortmodule.wrapper import session_of
from parity import assert_parity, randn, train_step
from small_models import Mlp, Program


class Options:
    """Like the configuration of a Transformers model, which guards read through Python."""

    def __init__(self):
        self.gains = collections.OrderedDict(a=2.0, b=1.0)  # in torch 2.11, only their order is read that way

    def __getattribute__(self, name):
        return super().__getattribute__(name)


def stop(*_):
    raise SystemExit


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_in_any_function_on_the_way_to_the_graph_reaches_the_caller(number, error):
    net = ORTModule(Program(lambda m, x, options: m.body(x) * sum(options.gains.values())))
    options, handler = Options(), stop if error is SystemExit else signal.default_int_handler
    for rows in (2, 3, 4):
        net(randn(rows, 6), options)
    graphs, before, x, callers = len(explain(net).graphs), signal.signal(number, handler), randn(2, 6), []

    def send(frame, event, _):
        if event == "call" and len(callers) <= moment:
            callers.append(f"{frame.f_code.co_filename}:{frame.f_code.co_name}")
            if len(callers) > moment:
                signal.raise_signal(number)

    try:
        for moment in range(1000):  # noqa: B007
            callers.clear()
            with pytest.raises(error):
                try:
                    sys.setprofile(send)
                    net(x, options)
                finally:
                    sys.setprofile(None)
            assert signal.getsignal(number) is handler and torch._C._dynamo.eval_frame.get_eval_frame_callback() is None
            if "executor" in callers[-1]:
                break
    finally:
        signal.signal(number, before)
    assert any(name.endswith((":__getattribute__", ":guard")) for name in callers), (
        "no guard of Dynamo's was interrupted"
    )
    torch.testing.assert_close(net(x, options), net.module(x, options))
    assert len(explain(net).graphs) == graphs


def checked(m, x, name):
    hidden = m.features(x)
    print(end="")
    return {"good": hidden}[name]


def test_calls_that_raise_do_not_use_up_the_compilations(wrap, monkeypatch):
    monkeypatch.setattr("ortmodule.private.dynamo.frames.MAX_COMPILATIONS", 3)

    def run(net):
        for index in range(4):
            with pytest.raises(RuntimeError, match="cannot be multiplied"):
                net(randn(3, 9), "good")
            with pytest.raises(KeyError):
                net(randn(*[2] * index, 6), f"bad {index}")
        for rows in (3, 5):
            yield train_step(net, randn(rows, 6), "good")

    assert_parity(wrap, Program(checked), run)


def test_compiling_rewinds_no_generator_under_another_thread(monkeypatch):
    draws, net = [], ORTModule(Mlp())

    def draw():
        draws.extend([int(torch.randint(2**62, ())), random.random()])

    def show(activity):
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()

    monkeypatch.setattr(session_of(net), "_show", show)
    set_state = random.setstate
    train_step(net, torch.ones(3, 6))
    for _ in range(len(draws)):
        draw()
    assert len(draws) > 8 and len(set(draws)) == len(draws) and random.setstate is set_state


def test_compiling_draws_nothing():
    net = ORTModule(Program(checked))
    before = torch.get_rng_state(), random.getstate()
    train_step(net, torch.ones(3, 6), "good")
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_forward_can_set_pythons_generator(wrap):
    def forward(m, x, state):
        random.setstate(state)
        return m.body(x) * random.random()

    state = random.Random(5).getstate()
    assert_parity(wrap, Program(forward), lambda net: [train_step(net, randn(3, 6), state) for _ in range(2)])


@pytest.mark.parametrize(
    "make", [Mlp, lambda: nn.Sequential(Mlp()), lambda: Program(lambda m, x: checked(m, x, "good"))]
)
def test_a_dropped_wrapper_takes_its_graphs_with_it(make):
    net = ORTModule(make())
    train_step(net, randn(3, 6))
    plans = [weakref.ref(plan) for plan in session_of(net).record.plans]
    del net
    for _ in range(3):
        gc.collect()
    assert plans and not any(plan() for plan in plans)


@pytest.mark.parametrize("name", ["ortmodule_models.py", "ortmodule2/models.py", "graph_transformers_extra.py"])
def test_a_users_file_beside_the_package_is_captured(name):
    names, folder = {"nn": nn}, sys.modules["ortmodule"].__path__[0].removesuffix("ortmodule")
    source = "class Net(nn.Linear):\n    def forward(self, x): return (x @ self.weight.T).tanh()"
    exec(compile(source, folder + name, "exec"), names)
    net = ORTModule(names["Net"](4, 3))
    train_step(net, randn(2, 4))
    assert explain(net).graphs
