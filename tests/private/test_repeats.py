"""A repeated block is traced once, and blocks that only look alike stay right."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from ortmodule import ORTModule, explain
from ortmodule.capture.interpreter import Interpreter
from parity import assert_parity, randn, train_step

SEEN, CHOSEN = [], None


class Block(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.layer, self.norm, self.gain, self.act, self.body = nn.Linear(6, 6), nn.LayerNorm(6), 2, torch.tanh, body
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, *more, **options):
        if self.body:
            return self.body(self, x, *more, **options)
        return x + self.act(self.layer(self.norm(x))) * self.gain


class Stack(nn.Module):
    def __init__(self, body=None, call=lambda m, block, x, index: block(x), depth=4):
        super().__init__()
        self.blocks, self.call, self.factor = nn.ModuleList(Block(body) for _ in range(depth)), call, 1
        self.start = nn.Parameter(torch.ones(()))
        for block in self.blocks:
            vars(block)["parent"] = self

    def forward(self, x):
        x = x * self.start
        for index, block in enumerate(self.blocks):
            x = self.call(self, block, x, index)
        return x


def one_step(net):
    yield train_step(net, randn(1, 6)), list(SEEN)
    SEEN.clear()


def checkpointed(function, *args, **options):
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **options)


STACKS = {
    "plain": {},
    "a checkpoint around each": {"call": lambda m, block, x, index: checkpointed(block, x)},
    "a checkpoint in each": {"body": lambda m, x: x + checkpointed(lambda y: m.act(m.layer(m.norm(y))), x)},
}


@pytest.mark.parametrize("name", STACKS)
def test_deeper_models_run_no_more_operators_on_fake_tensors(monkeypatch, name):
    def counts(depth):
        traced.clear(), exported.clear()
        assert_parity(ORTModule, Stack(depth=depth, **STACKS[name]), one_step)
        return len(traced), len(exported)

    traced, exported = [], []
    ORTModule(Stack())  # the proofs trace too
    run_node, run_call = torch._dynamo.utils.run_node, Interpreter._run_call
    monkeypatch.setattr(torch._dynamo.utils, "run_node", lambda *given: traced.append(1) or run_node(*given))
    monkeypatch.setattr(Interpreter, "_run_call", lambda *given: exported.append(1) or run_call(*given))
    assert counts(2) == counts(6) > (5, 5)


def test_each_copy_of_a_checkpoint_is_a_region_of_its_own():
    train_step(net := ORTModule(Stack(**STACKS["a checkpoint around each"])), randn(1, 6))
    forward = itertools.takewhile(lambda node: node.op_type != "YieldOp", explain(net).graphs[0].graph.node)
    assert len({note.value for node in forward for note in node.metadata_props if note.key == "recompute"}) == 4


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_deeper_transformer_is_traced_no_further(monkeypatch, checkpoints):
    def count(layers):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
        model, before = hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)), len(traced)
        if checkpoints:
            model.gradient_checkpointing_enable()
        ORTModule(model)(torch.randint(9, (1, 3)))
        return len(traced) - before

    traced, run_node = [], torch._dynamo.utils.run_node
    ORTModule(Stack())  # the proofs trace too
    monkeypatch.setattr(torch._dynamo.utils, "run_node", lambda *given: traced.append(1) or run_node(*given))
    assert count(2) == count(4) > 50


DIFFERENCES = {
    "a number": lambda m: setattr(m.blocks[2], "gain", 3),
    "its type": lambda m: setattr(m.blocks[2], "gain", True),
    "a function": lambda m: setattr(m.blocks[2], "act", F.gelu),
    "a closure": lambda m: [setattr(block, "act", (lambda n: lambda x: x * n)(i)) for i, block in enumerate(m.blocks)],
    "a frozen weight": lambda m: m.blocks[2].layer.requires_grad_(False),
    "no bias": lambda m: setattr(m.blocks[2].layer, "bias", None),
    "a tied weight": lambda m: setattr(m.blocks[2].layer, "weight", m.blocks[0].layer.weight),
    "a shared layer": lambda m: setattr(m.blocks[1], "layer", m.blocks[0].layer),
    "a shared block": lambda m: m.blocks.__setitem__(2, m.blocks[1]),
    "an epsilon": lambda m: setattr(m.blocks[2].norm, "eps", 0.5),
    "a hook": lambda m: m.blocks[2].layer.register_forward_hook(lambda module, x, y: -y),
    "a forward": lambda m: setattr(m.blocks[2].norm, "forward", torch.sin),
}


@pytest.mark.parametrize("stack", ["plain", pytest.param("a checkpoint around each", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_block_differs_from_the_start_or_from_a_later_call(name, stack):
    def run(net):
        yield from one_step(net)
        DIFFERENCES[name](net)
        yield from one_step(net)

    assert_parity(ORTModule, Stack(**STACKS[stack]), run)


def counts_in_parent(m, x):
    m.parent.factor = m.parent.factor + 1
    return m.layer(x) * m.parent.factor


def sets_before(m, block, x, index):
    if not index:
        for number, each in enumerate(m.blocks):
            each.gain = number
    return block(x)


def sets_between(m, block, x, index):
    m.factor = index
    return block(x)


def collects(m, block, x, index):
    found = []
    y = block(x, found)
    return y + found[0]


def detaches_some(m, block, x, index):
    with torch.set_grad_enabled(index != 2):
        y = block(x)
    return x + y


PROGRAMS = {
    "an index as argument": (lambda m, x, i: m.layer(x) * i, lambda m, block, x, index: block(x, index // 2)),
    "a keyword": (lambda m, x, i: m.layer(x) + i, lambda m, block, x, index: block(x, i=x if index % 2 else 1)),
    "one tensor twice": (lambda m, x, y: m.layer(x) * (y is x) + y, lambda m, b, x, i: b(x, x if i < 2 else -x)),
    "a write to the argument": (lambda m, x: m.layer(x.mul_(2).clone()), lambda m, b, x, i: b(x := x + 1) + x),
    "a write to a buffer": (lambda m, x: m.layer(x) + m.count.add_(1), lambda m, block, x, index: block(x)),
    "a view of the argument": (lambda m, x: x.view(1, 6), lambda m, b, x, i: (b(y := x + 1).mul_(2), y)[1]),
    "results that share": (lambda m, x: (y := m.layer(x), y[:]), lambda m, b, x, i: ((r := b(x))[0].mul_(2), r[1])[1]),
    "the argument itself": (lambda m, x: (m.layer(x), x, None), lambda m, b, x, i: sum(b(x)[:2])),
    "state in the parent": (counts_in_parent, lambda m, block, x, index: block(x)),
    "state set before": (None, sets_before),
    "state set between": (lambda m, x: m.layer(x) * m.parent.factor, sets_between),
    "a list of the caller's": (lambda m, x, found: found.append(m.layer(x)) or x * 2, collects),
    "a global list": (lambda m, x: SEEN.append(1) or m.layer(x), lambda m, block, x, index: block(x)),
    "the first block by name": (lambda m, x: m.layer(x) + m.parent.blocks[0].layer.bias, lambda m, b, x, i: b(x)),
    "a block's weight as argument": (lambda m, x, b: m.layer(x) + b, lambda m, b, x, i: b(x, m.blocks[1].layer.bias)),
    "the gradient mode": (None, detaches_some),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_a_call_reads_and_changes_outside_its_block(name):
    assert_parity(ORTModule, Stack(*PROGRAMS[name]), one_step)


@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize("body", [lambda m, x: m.layer(x) + CHOSEN.layer.bias, lambda m, x: m.layer(x) + (m is CHOSEN)])
def test_a_global_names_one_block(monkeypatch, body, index):
    def run(net):
        monkeypatch.setitem(globals(), "CHOSEN", net.blocks[index])
        yield from one_step(net)

    assert_parity(ORTModule, Stack(body), run)


def scaled_by(read):
    return Stack(lambda m, x: m.layer(x) * read(m))


@pytest.mark.parametrize("read", [lambda m: len(list(range(m.gain))), lambda m: "abcde".find("abcde"[m.gain])])
def test_a_number_that_has_changed_and_is_only_branched_on(read):
    def run(net):
        for gains in (2, 2, 2, 2), (3, 4, 2, 3):
            for block, gain in zip(net.blocks, gains):
                block.gain = gain
            yield from one_step(net)

    assert_parity(ORTModule, scaled_by(read), run)


def extra_if_any(m):
    try:
        return m.extra
    except AttributeError:
        return 1


@pytest.mark.parametrize(
    "read", [extra_if_any, lambda m: m.__dict__.get("extra", 1), lambda m: 1 + ("extra" in vars(m))]
)
def test_an_attribute_that_one_block_has_or_gets(read):
    def run(net):
        for index in (2, 0, 1):
            net.blocks[index].extra = 3
            yield from one_step(net)

    assert_parity(ORTModule, scaled_by(read), run)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda blocks: {block: index + 1 for index, block in enumerate(blocks)}, lambda m: CHOSEN[m]),
        (lambda blocks: [blocks[2]], lambda m: 1 + (m in CHOSEN)),
        (lambda blocks: blocks[0].dims, lambda m: CHOSEN[0] + m.dims[0]),
    ],
)
def test_a_global_container_tells_blocks_apart(monkeypatch, make, read):
    def run(net):
        for block, dims in zip(net.blocks, [default := [2], default, [7], default]):
            block.dims = dims
        monkeypatch.setitem(globals(), "CHOSEN", make(net.blocks))
        yield from one_step(net)

    assert_parity(ORTModule, scaled_by(read), run)


def test_dropout_draws_anew_in_each_block_and_rates_may_differ():
    model = nn.Sequential(nn.Identity(), *(nn.Dropout(rate) for rate in (0.5, 0.5, 0.5, 0.2)))
    y = ORTModule(model)(torch.ones(1, 20_000) + 0)
    assert abs((y > 0).float().mean().item() - 0.1) < 0.01 and y.max().item() == 10


@pytest.mark.may_fall_back
def test_a_write_to_what_a_copied_block_saved_fails_as_in_eager():
    model = Stack(
        lambda m, x: m.layer(x).exp(), lambda m, block, x, index: block(x).add_(1) if index == 3 else block(x)
    )
    with pytest.raises(RuntimeError, match="inplace operation"):
        ORTModule(model)(randn(1, 6)).sum().backward()


def test_a_copy_has_its_own_line():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

        def forward(self, x):
            y = self.first(x := x + 1)
            return y * self.second(x)

    (net := ORTModule(Two()))(randn(1, 6))
    products = [node for node in explain(net).graphs[0].graph.node if node.op_type == "MatMul"]
    lines = {note.value for node in products for note in node.metadata_props if note.key == "source"}
    assert lines == {f"{__file__}:{Two.forward.__code__.co_firstlineno + line}" for line in (1, 2)}
