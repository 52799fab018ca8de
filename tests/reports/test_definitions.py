"""Another runtime runs a saved training graph by its function bodies alone, and finds eager's gradients."""

import copy

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan

from graph_transformers import builtin_rules
from mixtures import grouped_mm
from ortmodule import ORTModule, explain
from ortmodule.compiler.packing import plan
from ortmodule.operators.table import OPERATORS

PREFIX = "_original_module."


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if isinstance(part, tuple) else part)

    def forward(self, x):
        return self.function(self, x)


def graph_of(model, x, generates=False):
    """The training graph, with a symbolic first axis."""
    net, x = ORTModule(copy.deepcopy(model), use_triton=generates), x.clone()
    torch._dynamo.mark_dynamic(x, 0)
    net(x)
    (saved,) = explain(net).graphs
    return saved


def run(saved, model, x, gradients=None):
    """The results and the parameters' gradients, by name. This is the recipe of docs/reference/wrapper.md."""
    onnx.checker.check_model(saved, full_check=True)
    saved = copy.deepcopy(saved)
    graph, feed = saved.graph, {"x": x} | {PREFIX + name: value for name, value in model.state_dict().items()}
    (pause,) = (node for node in graph.node if node.op_type == "YieldOp")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in pause.input)
    if gradients:
        feed |= zip(pause.output, gradients, strict=True)
        graph.input.extend(value for value in graph.value_info if value.name in pause.output)
        graph.node.remove(pause)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(saved.SerializeToString(), options)
    found = session.run(None, {value.name: feed[value.name].clone().numpy() for value in graph.input})
    return {value.name: torch.from_numpy(array) for value, array in zip(graph.output, found)}


def assert_means_eager(saved, model, x, operators="", feeds_gradients=True, **tolerances):
    assert set(operators.split()) <= {node.op_type for node in saved.graph.node}
    results = (eager := copy.deepcopy(model))(x)
    gradients = [torch.randn_like(y) if feeds_gradients else torch.ones_like(y) for y in results]
    torch.autograd.backward(results, gradients)
    (pause,) = (node for node in saved.graph.node if node.op_type == "YieldOp")
    places = onnx.helper.get_node_attr_value(pause, "full_shape_outputs")  # the others are writes to buffers
    expected = {f"output-{place}": y for place, y in zip(places, results, strict=True)}
    expected |= {f"{PREFIX}{name}_grad": weight.grad for name, weight in eager.named_parameters()}
    found = run(saved, model, x, gradients if feeds_gradients else None)
    tolerances = tolerances or {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close({name: found[name] for name in expected}, expected, **tolerances)


def test_every_operator_has_a_definition():
    of_lowering = "Product RowProduct NonzeroRows FusedGroup Normalization MultiTensorUnscale"
    of_lowering += " CopyAll AddToAll Casts Recorded"
    of_lowering += " StackedAttentionGrad ReshapeEach ConcatStack ShiftWindows"
    of_torch = "ATenGrad Resample ResampleGrad AutogradGrad"
    ours = {name.removeprefix("ortmodule::") for name in OPERATORS if name.startswith("ortmodule::")}
    defined = {head[1] for rule in builtin_rules("definitions") for head in rule.ends[0].heads}
    assert "GeluGrad" in ours and ours - defined <= {*of_lowering.split(), *of_torch.split()}


def transformer(m, ids):
    hidden = m.table(ids)
    q, k, v = (part.unflatten(2, (2, 4)).transpose(1, 2) for part in m.qkv(m.norm(hidden)).chunk(3, 2))
    hidden = hidden + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    logits = F.linear(hidden + m.down(F.gelu(m.up(hidden))), m.table.weight)
    return (F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()),)


def test_a_transformer_runs_as_it_is_saved(tmp_path):
    layers = {"qkv": nn.Linear(8, 24), "up": nn.Linear(8, 16), "down": nn.Linear(16, 8)}
    model = Net(transformer, table=nn.Embedding(11, 8), norm=nn.LayerNorm(8), **layers)
    net = ORTModule(model, use_triton=False, save_onnx=True, onnx_prefix="net", save_onnx_path=tmp_path)
    net(torch.randint(11, (3, 5)))
    operators = "AttentionGrad GeluGrad LayerNormalizationGrad SliceGrad SoftmaxCrossEntropyLossGrad"
    for stage, look_up in ("optimized", "GatherGrad"), ("execution_model", "AddRows"):
        for shape in (3, 5), (2, 9):
            saved = onnx.load(tmp_path / f"net_{stage}_training.onnx")
            assert_means_eager(saved, model, torch.randint(11, shape), f"{operators} {look_up}", feeds_gradients=False)


def padded(m, ids):
    hidden, keep = m.table(ids), (ids > 0)[:, None, None]
    for bias in None, m.bias[:, None, None] * torch.arange(ids.shape[1]):
        q, k, v = (part.unflatten(2, (2, 4)).transpose(1, 2) for part in m.qkv(hidden).chunk(3, 2))
        mask = keep if bias is None else torch.where(keep, bias, -1e30)
        hidden = hidden + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
    return ((m.last(hidden) * (ids > 3)[..., None]).sum(1),)


def test_packed_rows_run_as_they_are_saved(monkeypatch):
    monkeypatch.setattr(plan, "LEAST_WEIGHTS", 0)
    model = Net(padded, table=nn.Embedding(11, 8), qkv=nn.Linear(8, 24), last=nn.Linear(8, 3), bias=(2,))
    ids = torch.tensor([[4, 2, 9, 0, 0], [0, 7, 0, 5, 0], [0, 0, 0, 0, 6]])
    assert_means_eager(graph_of(model, ids), model, ids, "Reach FindRows AttentionGrad")


def heads(m, x):
    labels = (x[:, 0] * 300).long().clamp(-1, 1023)
    hidden = x * m.gain
    capped = 3 * torch.tanh(m.first(hidden) / 2)
    smooth = F.cross_entropy(capped, labels, m.classes.detach().exp(), ignore_index=-1, label_smoothing=0.2)
    each = F.cross_entropy(m.second(hidden) * 0.5, labels, ignore_index=-1, reduction="none")
    teacher = (x[:, :1] * torch.arange(1024)).detach().cos().relu() / 400
    soft = F.kl_div(m.fourth(hidden).float().log_softmax(1), teacher.float(), reduction="batchmean")
    logits = m.third(hidden)
    return smooth, each, soft, F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum"), logits, m.classes * 2


def images(m, x):
    hidden = F.max_pool2d(m.norm(m.first(x * m.gain)), 3, 2, 1, ceil_mode=True)
    return (m.last(m.frozen(m.second(hidden)).flatten(2)),)


def attention(m, x):
    q, k, v = x * m.q, (x[:, :2] * m.k).repeat_interleave(2, 1), (x[:, 2:] * m.v).repeat_interleave(2, 1)
    scores = (2 * torch.tanh(q @ k.mT / 4) + m.bias).masked_fill(x[:, :1, :, :1] > 0.5, -30.0)
    near = torch.ones(5, 5, dtype=torch.bool).tril().triu(-1)
    grouped = F.scaled_dot_product_attention(q + 1, x[:, :2] * m.k, x[:, 2:] * m.v, near, enable_gqa=True)
    return scores.softmax(-1) @ v, grouped, F.scaled_dot_product_attention(q - 1, k, v, x[:, :1, :, :1] > 0)


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin(), x.cos()

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.saved_tensors[0].detach() / 2 + second


def rows(m, x):
    hidden = x * m.gain
    picked = hidden.index_select(1, torch.arange(5).clamp(1, 2))[:, 1::2]
    each = F.cross_entropy(hidden[:, 0], (x[:, 1, 0] > 0).long(), x[0, 0].exp(), reduction="none")
    custom = torch.mul(*Halve.apply(hidden)).roll((-7, 1, 2), (0, 2, 1))
    return picked.softmax(1), F.gelu(hidden, approximate="tanh").log_softmax(0), each, custom


def norms(m, x):
    return F.layer_norm(x * m.gain, (4, 3), m.weight, m.bias), F.layer_norm(m.weight, (4, 3), m.gain)


def messages(m, x):
    source, target = (torch.arange(9) - 3).clamp(0, 4), (7 - torch.arange(9)).clamp(1, 5)
    hidden = x * m.gain
    summed = torch.zeros_like(hidden).index_add(0, target, hidden[source] * m.weight)
    return summed[source], torch.zeros_like(hidden).index_add(0, target, m.edges)


def experts(m, x):
    ends = torch.arange(3).clamp(1, 2).int() * 2  # an empty group, and rows that belong to none
    return (grouped_mm(grouped_mm(x * m.gain, m.up, ends), m.down.mT, ends),)


def scans(m, x):
    states = [m.gain]
    for step in x.unbind(1):
        states.append(step.tanh() * states[-1] + step * m.gain)
    pairs = x.tanh() * m.gain, x * m.gain
    products = associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), pairs, 1, True, "generic")
    return torch.stack(states[1:]), *products


def convolutions():
    first = nn.Conv2d(4, 6, (3, 2), stride=(2, 3), padding=(1, 0), dilation=(1, 2), groups=2)
    second, last = nn.Conv2d(6, 2, 2, padding=2), nn.Conv1d(2, 3, 3, stride=4)
    norm, frozen = nn.BatchNorm2d(6), nn.BatchNorm2d(2).eval()
    return Net(images, gain=(8, 11), first=first, norm=norm, second=second, frozen=frozen, last=last)


def projections():
    layers = {name: nn.Linear(4, 1024) for name in ("first", "second", "third", "fourth")}
    return Net(heads, gain=(4,), classes=(1024,), **layers)


# A model, the shape of one example, and the operators that its graph must hold.
CASES = {
    "heads": (projections, (4,), "ProjectedCrossEntropy ProjectedCrossEntropyGrad Borrow Watch Route"),
    "images": (convolutions, (4, 8, 11), "ConvInputGrad ConvWeightGrad BatchNormalizationGrad Unpool"),
    "attention": (lambda: Net(attention, q=(5, 8), k=(5, 8), v=(5, 8), bias=(4, 1, 5)), (4, 5, 8), "AttentionGrad"),
    "rows": (lambda: Net(rows, gain=(4, 3)), (4, 3), "SoftmaxGrad LogSoftmaxGrad GeluGrad AddRows CustomGradient Roll"),
    "norms": (lambda: Net(norms, gain=(4, 3), weight=(4, 3), bias=(4, 3)), (4, 3), "LayerNormalizationGrad"),
    "experts": (lambda: Net(experts, gain=(8,), up=(3, 8, 16), down=(3, 8, 16)), (8,), "GroupedProduct GroupedOuter"),
    "scans": (lambda: Net(scans, gain=(3,)), (9, 3), "LinearScan LinearScanGrad"),
    "messages": (lambda: Net(messages, gain=(2, 3), weight=(9, 2, 1), edges=(9, 2, 3)), (2, 3), "Propagate EdgeDots"),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_eagers(name):
    build, shape, operators = CASES[name]
    model = build()
    saved = graph_of(model, torch.randn(6, *shape))
    assert_means_eager(saved, model, torch.randn(7, *shape), operators)
    assert name != "attention" or [node.op_type for node in saved.graph.node].count("AttentionGrad") == 3


def test_norms_in_parts_and_transposed_convolutions():
    layers = nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, bias=False), nn.BatchNorm2d(6), nn.SiLU(), nn.GroupNorm(2, 6)
    model = Net(lambda m, x: (m.body(x),), body=nn.Sequential(*layers))
    saved = graph_of(model, torch.randn(6, 4, 3, 5), generates=True)
    assert_means_eager(saved, model, torch.randn(7, 4, 3, 5), "ConvTranspose NormStatistics NormCoefficients PixelSum")


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_other_dtypes(name, dtype):
    build, shape, _ = CASES[name]
    model, x = build().to(dtype), torch.randn(6, *shape, dtype=dtype)
    saved = graph_of(model, x)
    onnx.checker.check_model(saved, full_check=True)
    assert all(node.overload for node in saved.graph.node if node.domain == "ortmodule" and node.op_type != "ATenGrad")
    # The other graphs hold an ATen node, or a standard operator that onnxruntime lacks in that dtype.
    if dtype == torch.float16 and name != "messages":
        assert_means_eager(saved, model, x, rtol=0.03, atol=0.05)
    elif dtype == torch.float64 and name in ("attention", "rows", "norms"):
        bound = 1e-7 if name == "rows" else 1e-11  # ONNX's own Gelu has float32 constants
        assert_means_eager(saved, model, x, rtol=bound, atol=bound)


def dropping(m, x):
    """Each result is linear in a parameter of its own."""
    attended = F.scaled_dot_product_attention(x, x, x * m.values, dropout_p=0.3)
    return F.dropout(x * m.first, 0.4), F.dropout(x * m.second, 0.4), attended


def test_forward_and_backward_drop_the_same_elements():
    model, x = Net(dropping, first=(5, 8), second=(5, 8), values=(5, 8)), torch.randn(3, 2, 5, 8)
    saved = graph_of(model, x)
    assert [node.op_type for node in saved.graph.node].count("KeepMask") == 4  # backward draws each again
    found = run(saved, model, x)
    for index, (name, weight) in enumerate(model.named_parameters()):
        torch.testing.assert_close((found[f"{PREFIX}{name}_grad"] * weight).sum(), found[f"output-{index}"].sum())
    assert not torch.equal(found["output-0"] == 0, found["output-1"] == 0)

    net = ORTModule(model)
    torch.manual_seed(1)
    expected = net(x)
    torch.manual_seed(1)
    for node in saved.graph.node:
        if node.op_type == "Seed":
            node.CopyFrom(
                onnx.helper.make_node("Constant", [], node.output, value_int=int(torch.randint(2**63 - 1, ())))
            )
    found = run(saved, model, x)
    torch.testing.assert_close([found[f"output-{index}"] for index in range(3)], list(expected))
