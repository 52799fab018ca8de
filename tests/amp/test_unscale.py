import math

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn

import ortmodule
from graph_transformers import apply_rules, attach_functions, builtin_rules
from onnx_text import graph_from, ops
from ortmodule.amp import graph
from ortmodule.amp import unscale_fp16_grads_into_fp32_grads as unscale
from ortmodule.graph.serialization import to_proto
from ortmodule_kernels import choice

HALVES = [torch.float16, torch.bfloat16]


def pair(gradient, total=None):
    half = nn.Parameter(torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device))
    master = nn.Parameter(half.detach().float())
    half.grad, master.grad = gradient, total
    return half, master


def assert_same_bits(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(*(x.masked_fill(x.isnan(), 0).view(torch.int32) for x in (actual, expected)))


def check_against_loop(pairs, scale):
    expected = []
    for half, master in pairs:
        unscaled = half.grad.float() * (1 / scale)
        expected.append(unscaled if master.grad is None else master.grad + unscaled)
    before = [half.grad.clone() for half, _ in pairs]
    found = torch.zeros(1, dtype=torch.int32, device=before[0].device)
    with choice.recording() as used:
        unscale(*zip(*pairs), found, scale)
    for (half, master), total, gradient in zip(pairs, expected, before):
        assert_same_bits(master.grad, total)
        assert_same_bits(half.grad.float(), gradient.float())
    assert found.item() == any(not gradient.isfinite().all() for gradient in before)
    return [name for _, name in used]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("scale", [65536.0, 3.0, 0.1])
def test_every_16_bit_value_equals_the_loop_bit_for_bit(device, kernel_name, dtype, scale):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    finite = values[values.isfinite()]
    for gradient in values, finite:
        near = (gradient.float() / scale) * torch.randn(gradient.shape, device=device)  # a fused add would differ
        assert check_against_loop([pair(gradient), pair(gradient, near)], scale) == [kernel_name] * 2


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_bad_value_is_found_in_any_position(device, bad):
    sizes = [1, 15, 16, 17, 33, 2**15 + 3]
    for row, size in enumerate(sizes):
        for position in {0, size // 2, size - 1}:
            pairs = [pair(torch.ones(n, dtype=HALVES[i % 2], device=device)) for i, n in enumerate(sizes)]
            pairs[row][0].grad[position] = bad
            check_against_loop(pairs, 8.0)


def test_any_layout_and_one_launch_for_each_kind(device, kernel_name):
    def layouts(dtype):
        x = torch.randn(4, 6, 5, 2, device=device).to(dtype)
        last = x.contiguous(memory_format=torch.channels_last)
        return [x, last, x.transpose(0, 1).contiguous().transpose(0, 1), x.repeat(1, 1, 1, 2)[..., ::2]]

    pairs = [pair(layouts(torch.half)[i], layouts(torch.float)[j]) for i in range(4) for j in range(4)]
    odd = [torch.randn(shape, device=device).half() for shape in [(), (0,), (3, 0), (70_001,)]]
    pairs += [pair(x) for x in [*odd, odd[3][1:], odd[0].expand(3, 4), *layouts(torch.half)]]
    assert check_against_loop(pairs, 1000.0) == [kernel_name] * 2


def test_more_than_the_cache_holds_on_several_threads(device):
    gradient = torch.randn(2**16 + 1, device=device).half().repeat(130)
    gradient[2**22] = math.inf
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check_against_loop([pair(gradient), pair(gradient[:50])], 3.0)
    finally:
        torch.set_num_threads(threads)


def test_creates_adds_or_skips_and_never_clears_the_flag():
    halves, masters = zip(*(pair(torch.full((2, 3), 8.0).half()) for _ in range(4)))
    masters[0].data = masters[0].data.T.contiguous().T
    masters[1].grad = kept = torch.full((2, 3), math.inf)
    masters[2].grad = torch.ones(2, 3)
    halves[2].grad = halves[3].grad = None
    for flag in 0, 1:
        found = torch.tensor([flag], dtype=torch.int32)
        unscale(halves, masters, found, 4.0)
        assert found.item() == flag
    assert masters[0].grad.eq(4).all() and masters[0].grad.stride() == masters[0].stride()
    assert masters[1].grad is kept and masters[2].grad.eq(1).all() and masters[3].grad is None
    unscale([], masters, found, 4.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a["masters"].pop(), "2 halves and 1 masters"),
        (lambda a: a["masters"].append(a["masters"].pop().new_zeros(4)), r"pair 1 is torch.float16\[3\]"),
        (lambda a: a["masters"].append(a["masters"].pop().detach().half()), "pair 1"),
        (lambda a: a["masters"].append(a["masters"].pop().detach().to("meta")), "on meta"),
        (lambda a: setattr(a["halves"][1], "grad", a["halves"][1].grad.to_sparse()), "sparse"),
        (lambda a: a.update(masters=a["masters"][:1] * 2), "twice"),
        (lambda a: a.update(found_inf=torch.zeros(1)), "int32"),
        (lambda a: a.update(scale=0.0), "positive"),
    ],
)
def test_mismatches_are_refused_before_anything_is_written(change, message):
    halves, masters = map(list, zip(*(pair(torch.full((3,), math.inf).half(), torch.ones(3)) for _ in range(2))))
    arguments = {"halves": halves, "masters": masters, "found_inf": torch.zeros(1, dtype=torch.int32), "scale": 2.0}
    change(arguments)
    with pytest.raises(RuntimeError, match=message):
        unscale(**arguments)
    assert masters[0].grad.eq(1).all() and not arguments["found_inf"]


def test_the_rule_fires_for_each_gradient_and_one_node_runs():
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    plain = graph.plain_graph(dtypes)
    assert not any(node.domain for node in plain)
    assert apply_rules(plain, builtin_rules("unscale")).fired == ["unscale"] * 3
    program, _, _ = graph.program_for(dtypes)
    assert ops(program.graph) == ["MultiTensorUnscale"]


@pytest.mark.parametrize("fused", [False, True])
def test_the_graph_means_the_same_to_onnxruntime(fused):
    model = ir.from_proto(to_proto(graph.plain_graph([torch.float16] * 2)))
    if fused:
        assert apply_rules(model, builtin_rules("unscale")).fired and not attach_functions(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    inputs = [torch.tensor(0, dtype=torch.int32), torch.tensor(0.25), torch.tensor([1, math.inf]).half()]
    inputs += [torch.randn(5).half(), torch.randn(2), torch.randn(5)]
    feed = {value.name: tensor.numpy() for value, tensor in zip(model.graph.inputs, inputs)}
    expected = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feed)
    for ours, theirs in zip(graph.run((torch.float16,) * 2, inputs), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_nodes_that_depend_on_each_other_or_differ_in_factor_stay_apart():
    chain = graph_from(
        "(int32 f, float s, float t, float16[2] g, float[2] a) => (int32 f4, float[2] b2, float[2] b3, float[2] b4)"
        "<int32 f1, int32 f2, int32 f3, float[2] b1>",
        """f1, b1 = ortmodule.Unscale(f, s, g, a)   f2, b2 = ortmodule.Unscale(f1, s, g, b1)
           f3, b3 = ortmodule.Unscale(f2, s, g, a)  f4, b4 = ortmodule.Unscale(f3, t, g, a)""",
    )
    graph.merge_unscales(chain)
    assert [(node.op_type, len(node.outputs)) for node in chain] == [("MultiTensorUnscale", n) for n in (2, 3, 2)]


def test_the_packages_are_attributes_of_ortmodule():
    assert ortmodule.__getattr__("optim").FusedAdam and ortmodule.__getattr__("amp").GradScaler
    assert not hasattr(ortmodule, "optimiser")
