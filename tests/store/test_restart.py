"""A later wrapper, or process, loads what an earlier one compiled."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers as hf

import ortmodule
from ortmodule import ORTModule, explain
from ortmodule_kernels import cache
from parity import assert_parity, randn, train_step
from small_models import Mlp, Program, three_steps


def origins(model, run, **settings):
    net = ORTModule(copy.deepcopy(model), **settings)
    torch.manual_seed(0)
    results = run(net), [x.grad for x in net.parameters()]
    return [each.origin for each in explain(net).compilations], results


def test_a_transformer_is_loaded_to_the_same_bits(monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, attention_dropout=0.1, **sizes))

    def run(net):
        found = []
        for shape in [(3, 7), (2, 9)]:
            ids = torch.randint(50, shape)
            output = net(input_ids=ids, attention_mask=(ids > 3).long(), labels=ids)
            output.loss.backward()
            found.append((output.logits, output.past_key_values.layers[1].keys))
        return found

    first, expected = origins(model, run)
    monkeypatch.setattr("torch._dynamo.convert_frame._compile", None)
    monkeypatch.setattr("ortmodule.compiler.pipeline.run_passes", None)
    second, found = origins(model, run)
    assert (first, second) == (["compiled"], ["loaded"])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def step(net):
    return train_step(net, torch.randn(4, 6))


def test_a_loaded_graph_is_guarded_like_any_other():
    def run(net):
        yield step(net)
        net.body.weight.requires_grad_(False)
        yield step(net)
        net.head.register_forward_hook(lambda module, x, y: y * 2)
        yield step(net)
        yield train_step(net, randn(1, 6))

    origins(Mlp(), step)
    wrappers = []
    assert_parity(lambda model: wrappers.append(ORTModule(model)) or wrappers[0], Mlp(), run)
    assert [each.origin for each in explain(wrappers[0]).compilations] == ["loaded", *["compiled"] * 3]


def test_a_setting_that_only_lowering_reads_is_noticed():
    programs = []
    for use_triton in (True, False):
        step(net := ORTModule(Program(lambda m, x: m.body(x).sin().exp()), use_triton=use_triton))
        programs.append("".join(explain(net).programs))
    assert ["fused_" in program for program in programs] == [True, False]


def with_a_break(m, x):
    y = m.features(x)
    return m.head(y * 2 if y.sum() > -100 else y)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * opaque.factor


def test_what_cannot_be_stored_is_traced_and_the_rest_is_loaded():
    opaque.factor = 2
    for model in (Program(with_a_break), Program(lambda m, x: opaque(m.features(x)))):
        first, second = origins(model, step)[0], origins(model, step)[0]
        assert set(first) == {"compiled"} and second[0] == "traced, and the rest loaded" and "compiled" not in second
    opaque.factor = 3
    assert_parity(ORTModule, model, three_steps(4, 6))


class Loud(torch.nn.Module):
    """Much work, and then a graph break in a loop."""

    def __init__(self):
        super().__init__()
        self.layer, self.prints = torch.nn.Linear(6, 6), True

    def forward(self, x):
        x = self.layer(x).sin().cos().sin().cos().sin().cos()
        for _ in range(2):
            x = x * 2
            if self.prints:
                print(end="")
        return x


@pytest.mark.parametrize("make", [Loud, lambda: torch.nn.Sequential(Loud())])
def test_the_way_to_a_graph_break_is_not_traced_again_while_it_holds(monkeypatch, make):
    def traced_and_breaks():
        traced.clear()
        assert_parity(lambda model: wrappers.append(ORTModule(model)) or wrappers[-1], model, lambda net: [step(net)])
        return traced.count("cos"), len(explain(wrappers[-1]).graph_breaks)

    model, traced, wrappers, run_node = make(), [], [], torch._dynamo.utils.run_node
    monkeypatch.setattr("ortmodule.private.dynamo.dead_ends.LONG", 5)
    monkeypatch.setattr(torch._dynamo.utils, "run_node", lambda *a: traced.append(a[1].target) or run_node(*a))
    count, breaks = traced_and_breaks()
    assert count > 3 and breaks and traced_and_breaks() == (0, breaks)
    next(each for each in model.modules() if isinstance(each, Loud)).prints = False
    assert traced_and_breaks() == (3, 0)


def test_an_address_or_a_constant_of_the_process_is_not_taken_over(monkeypatch):
    def keeps_address(m, x):
        m.address = id(m.body)
        return m.features(x)

    for _ in range(2):
        step(net := ORTModule(Program(keeps_address)))
        assert net.address == id(net.body)
    model = Program(lambda m, x: m.features(x) * (2 if torch._C._get_cudnn_enabled() else 3))
    for enabled in (True, False):
        with torch.backends.cudnn.flags(enabled=enabled):
            assert_parity(ORTModule, model, lambda net: [step(net)])


def test_settings_rules_and_registrations_have_their_own_graphs(tmp_path, monkeypatch):
    model, file = Program(lambda m, x: m.body(x).sin()), tmp_path / "rules.toml"
    assert origins(model, step)[0] == origins(model, step, use_triton=False)[0] == ["compiled"]
    x = randn(4, 6)
    for name in ("Cos", "Tanh", "Cos"):
        file.write_text(f'[swap]\ninputs.x = "any"\nmatch.y = "Sin(x)"\nreplace.y = "{name}(x)"\n')
        torch.testing.assert_close(ORTModule(model, rules=[file])(x), getattr(model.body(x), name.lower())())
    monkeypatch.setattr("ortmodule.operators.contests.CANDIDATES", {})
    ortmodule.register_kernel("Sin", "own")(lambda x: x.sin())
    assert origins(model, step)[0] == ["compiled"]
    seen = []
    monkeypatch.setattr("ortmodule.compiler.forward.user_rules._optimizers", [])
    ortmodule.register_graph_optimizer()(seen.append)
    assert origins(model, step)[0] == origins(model, step)[0] == ["compiled"] and len(seen) == 2


@pytest.mark.parametrize("kind", ["frame", "graph", "range"])
def test_a_damaged_entry_is_made_again(monkeypatch, kind):
    written, write = [], cache.write
    monkeypatch.setattr(cache, "write", lambda name, data: written.append(name) or write(name, data))
    model = Mlp()
    _, expected = origins(model, step)
    files = [cache.find(name) for name in written if name.endswith(kind)]
    for file in files:
        file.write_bytes(file.read_bytes()[:-40])
    assert files
    torch.testing.assert_close(origins(model, step)[1], expected, rtol=0, atol=0)
    assert origins(model, step)[0] == ["loaded"]


def test_a_loaded_graph_can_still_run_in_eager_and_lays_gradients_out_as_eager_does():
    def run(net):
        x = randn(6, 4).requires_grad_()
        yield torch.autograd.grad(net(x.t()).sum(), x)[0].stride()

    model = Program(lambda m, x: torch.utils.checkpoint.checkpoint(m.features, x * 2, use_reentrant=False)[:, 1:3].t())
    origins(model, lambda net: list(run(net)))
    wrappers = []
    assert_parity(lambda model: wrappers.append(ORTModule(model)) or wrappers[0], model, run)
    assert explain(wrappers[0]).compilations[0].origin == "loaded"


@pytest.mark.sweep
def test_ranks_that_start_together_compile_once(tmp_path):
    script = f"""if True:
        import torch, ortmodule
        from ortmodule.store import graphs
        graphs._software = lambda: {str(tmp_path) + str(os.getpid())!r}
        torch.manual_seed(0)
        net = ortmodule.ORTModule(torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.GELU(), torch.nn.Dropout()))
        print("ready", flush=True), input()
        net(torch.randn(4, 6)).sum().backward()
        print(ortmodule.explain(net).compilations[0].origin, net[0].weight.grad.tolist())
    """
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [subprocess.Popen([sys.executable, "-c", script], env=environment, **options) for _ in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 2
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    (first, gradient), (second, same) = sorted(rank.communicate()[0].split(" ", 1) for rank in ranks)
    assert (first, second, gradient) == ("compiled", "loaded", same)
