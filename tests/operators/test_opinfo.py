"""PyTorch's own operator samples against eager: each operator is right or is refused, and few are refused."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ortmodule import ORTModule, ORTModuleFallbackException, explain
from parity import probe_loss

SAMPLES = 6  # of each operator, all in one graph
UNDEFINED = {"empty", "empty_like", "new_empty", "new_empty_strided", "empty_strided", "empty_permuted"}
# For some arguments, autograd gives these no gradient at run time, where a graph gives zeros: a documented limit.
ZEROS_FOR_NONE = {"linalg.householder_product", "linalg.vector_norm", "norm"}


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if op.name not in UNDEFINED and op.supports_autograd]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, calls):
        """No loop, in which a graph break would be a fallback."""
        (args, kwargs), *others = calls
        return [self.function(*args, **kwargs), self.forward(others) if others else None]


def results(model, calls):
    def fresh(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    calls = tree_map_only(torch.Tensor, fresh, calls)
    outputs = [y for y in tree_leaves(model(calls)) if isinstance(y, torch.Tensor)]
    trained = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y.to_dense() for y in outputs]
    if any(y.requires_grad for y in trained):
        probe_loss(trained).backward()
    inputs = [x for x in tree_leaves(calls) if isinstance(x, torch.Tensor)]
    return outputs, [y.requires_grad for y in outputs], inputs, [x.grad for x in inputs if x.numel()]


def outcome(op, dtype):
    """'right', 'refused' or 'skipped'. A wrong result raises."""
    if dtype not in op.supported_dtypes("cpu"):
        return "skipped"
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=dtype in op.supported_backward_dtypes("cpu")))
    samples = random.Random(0).sample(samples, min(SAMPLES, len(samples)))
    calls, model = [((s.input, *s.args), s.kwargs) for s in samples], Calls(op.op)
    state = torch.get_rng_state()
    try:
        expected = results(model, calls)
    except Exception:  # eager cannot train on these samples either
        return "skipped"
    seeds_itself = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    if not calls or seeds_itself or not torch.equal(state, torch.get_rng_state()):
        return "skipped"
    net = ORTModule(model)
    try:
        found = results(net, calls)
    except ORTModuleFallbackException as error:
        return f"refused: {error}"
    if op.name in ZEROS_FOR_NONE:
        expected[3][:] = [
            torch.zeros_like(a) if b is None and a is not None else b for a, b in zip(found[3], expected[3])
        ]
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4, equal_nan=True)
    return "right" if explain(net).graphs or explain(net).graph_breaks else "skipped"


def survey(chosen, dtype):
    outcomes = {}
    for op in chosen:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                outcomes[op.full_name] = outcome(op, dtype)
            except Exception as error:
                outcomes[op.full_name] = f"wrong: {type(error).__name__}: {error}"
        print(op.full_name, " ".join(outcomes[op.full_name].split())[:400], flush=True)
    assert not {name: text for name, text in outcomes.items() if text.startswith("wrong")}
    return [text for text in outcomes.values() if text != "skipped"]


def test_seeded_sample():
    tried = survey(random.Random(0).sample(operators(), 30), torch.float32)
    assert tried.count("right") >= 0.9 * len(tried) > 0


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_every_operator(dtype):
    tried = survey(operators(), dtype)
    assert tried.count("right") >= 0.98 * len(tried) > 0
