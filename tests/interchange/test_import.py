"""`from_onnx` against onnxruntime for values, and against eager PyTorch for gradients."""

import copy
import pickle
import warnings

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ortmodule
from onnx_files import run_in_onnxruntime, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def operators_run(model):
    return {node.op_type for graph in ortmodule.explain(model).graphs for node in graph.graph.node}


def gradients(loss, model):
    parameters = dict(model.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values()))))


def export_by_torch(model, path, **inputs):
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": list(inputs), "dynamic_axes": axes, "do_constant_folding": False}
        torch.onnx.export(model, tuple(inputs.values()), path, dynamo=False, opset_version=17, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(16, 48), nn.Linear(16, 16), nn.LayerNorm(16)
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, x, mask):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None].expand(batch, 1, length, length))
        return self.norm(x + nn.functional.gelu(self.out(y.transpose(1, 2).reshape(batch, length, -1))))


def block_inputs(batch, length):
    mask = torch.rand(batch, length) < 0.7
    mask[0] = False
    return {"x": torch.randn(batch, length, 16), "mask": mask}


def test_attention_in_torchs_export_is_fused_and_sizes_stay_symbolic(path):
    source = Block()
    export_by_torch(source, path, **block_inputs(2, 5))
    model = ortmodule.from_onnx(path).train()
    assert model.state_dict().keys() == source.state_dict().keys()
    for sizes in [(2, 5), (3, 7), (4, 6), (5, 9)]:
        inputs = block_inputs(*sizes)
        actual, expected = model(inputs["x"], mask=inputs["mask"]), source(**inputs)
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert_close(
            gradients(actual.sin().sum(), model), gradients(expected.sin().sum(), source), atol=1e-4, rtol=1e-4
        )
    report = ortmodule.explain(model)
    assert len(report.graphs) == report.rewrites.count("attention") == 1


def test_a_file_from_onnxruntimes_optimizer_trains_and_exports_in_standard_operators(path, tmp_path):
    source, inputs = Block(), block_inputs(2, 5)
    export_by_torch(source, tmp_path / "plain.onnx", **inputs)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(str(tmp_path / "plain.onnx"), options)
    assert "com.microsoft" in {node.domain for node in onnx.load(path).graph.node}

    model = ortmodule.from_onnx(path)
    model(**inputs).sin().sum().backward()
    assert_close(model.out.bias.grad, gradients(source(**inputs).sin().sum(), source)["out.bias"], atol=1e-4, rtol=1e-4)
    torch.optim.SGD(model.parameters(), 0.01).step()
    with warnings.catch_warnings(action="ignore"):
        ortmodule.export(model, tuple(inputs.values()), path)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    inputs = block_inputs(3, 4)
    assert_close(
        run_in_onnxruntime(path, inputs), {model.output_names[0]: model.module(**inputs)}, atol=1e-4, rtol=1e-4
    )


X, ROW, IDS = (2, 4, 8), (8,), torch.tensor([[1, 2, 0, 3], [3, 3, 1, 0]], dtype=torch.int32)
KEEP = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]], dtype=torch.int32)
FUSED = [
    ("y = FastGelu(a, b)", X, ROW),
    ("y = BiasGelu(a, b)", X, ROW),
    ("y = QuickGelu <alpha = 1.5> (a)", X),
    ("y = FusedMatMul <alpha = 0.5, transB = 1, transBatchA = 1> (a, b)", (4, 2, 8), X),
    ('y = FusedGemm <activation = "LeakyRelu", activation_alpha = 0.2, transB = 1> (a, b, c)', (2, 8), (8, 8), ROW),
    ('y = FusedConv <activation = "Clip", activation_params = [0.0, 1.0], pads = [1, 0]> (a, b)', X, (3, 4, 2)),
    ("y, , , z = SkipLayerNormalization <epsilon = 0.1> (a, b, c, d, e)", X, X, ROW, ROW, ROW),
    ("y, , , z = SkipSimplifiedLayerNormalization <epsilon = 0.1> (a, b, c)", X, X, ROW),
    ("y, z = EmbedLayerNormalization(a, b, c, d, e, f, g, h)", IDS, KEEP, (5, 8), (6, 8), (2, 8), ROW, ROW, KEEP),
    ("y = Attention <num_heads = 2> (a, b, c, d)", X, (8, 24), (24,), KEEP),
    ("y = Attention <num_heads = 2, unidirectional = 1> (a, b, c, d)", X, (8, 24), (24,), KEEP.sum(1).int()),
    ("y = MultiHeadAttention <num_heads = 2, scale = 0.3> (a, b, c, d, e, f)", X, X, X, (24,), KEEP, (2, 2, 4, 4)),
    ("y = RotaryEmbedding <interleaved = 1> (a, b, c, d)", X, IDS.long(), (5, 2), (5, 2)),
    ("y = RotaryEmbedding(a, b, c, d)", (2, 2, 4, 4), torch.tensor([1]), (5, 2), (5, 2)),
]


@pytest.mark.parametrize("case", FUSED, ids=lambda case: case[0].split()[case[0].split().index("=") + 1])
def test_fused_operators_compute_what_onnxruntime_does(case, path):
    node, *shapes = case
    inputs = {name: x if isinstance(x, torch.Tensor) else torch.randn(x) for name, x in zip("abcdefgh", shapes)}
    declared = [f"{str(x.dtype)[6:].replace('float32', 'float')}{list(x.shape)} {name}" for name, x in inputs.items()]
    second = (", int32[] z" if "Embed" in node else ", float[] z") * ("z =" in node)
    write(path, f"g ({', '.join(declared)}) => (float[] y{second}) {{ {node.replace('= ', '= com.microsoft.', 1)} }}")
    actual = ortmodule.from_onnx(path).module(**inputs)
    expected = tuple(run_in_onnxruntime(path, inputs).values())
    assert_close(actual if second else (actual,), expected, atol=1e-4, rtol=1e-4)


NORMALIZED = """g (float[N, 2] x) => (float[N, 2] y) {
    variance = Identity(ones)
    normal = BatchNormalization <momentum = 0.5> (x, ones, bias, mean, variance)
    scaled = Mul(normal, half)
    shifted = Add(scaled, fixed)
    y = Dropout(shifted, half)
}"""


def test_roles_of_initializers_and_the_two_modes(path):
    vectors = {"ones": torch.ones(2), "bias": torch.randn(2), "mean": torch.randn(2), "fixed": torch.randn(2)}
    write(path, NORMALIZED, half=torch.tensor(0.5), **vectors)
    model, x = ortmodule.from_onnx(path, frozen=["fixed"]), torch.randn(200, 2) * 3
    assert [name for name, _ in model.named_parameters()] == ["ones", "bias"]
    assert [name for name, _ in model.named_buffers()] == ["mean", "fixed", "variance_1"]
    assert_close(model(x), run_in_onnxruntime(path, {"x": x})["y"])

    y = model.train()(x)
    assert 0.4 < (y == 0).float().mean() < 0.6
    assert_close((model.mean, model.variance_1), ((vectors["mean"] + x.mean(0)) / 2, (1 + x.var(0)) / 2))
    assert_close(model.ones.detach(), torch.ones(2))
    ortmodule.export(model, x, path)
    assert_close(model.eval()(x), run_in_onnxruntime(path, {"x": x})["y"])
    with pytest.raises(ValueError, match="cannot freeze 'nothing'"):
        ortmodule.from_onnx(path, frozen=["nothing"])


CONTROL = """g (float[N, 2] x, int64 trips) => (float[N, 2] y, float[T, N, 2] trail, float[2] total) {
    sum = ReduceSum <keepdims = 0> (x)
    zero = Constant <value = float {0}> ()
    positive = Greater(sum, zero)
    start = If(positive) <
        then_branch = up () => (float[N, 2] a) <float[2] inner = {2, 3}> { a = Mul(x, inner) },
        else_branch = down () => (float[N, 2] b) { b = local.Shifted <by = 0.5> (x, bias) }>
    y, trail = Loop(trips, , start) <
      body = trip (int64 i, bool go, float[N, 2] h) => (bool on, float[] new, float[] seen) {
        product = MatMul(h, weight)
        new = Tanh(product)
        on = Identity(go)
        seen = Add(h, x)
    }>
    total = Scan(bias, y) <num_scan_inputs = 1, body = row (float[2] so_far, float[2] next) => (float[2] more) {
        scaled = Mul(so_far, bias)
        more = Add(scaled, next)
    }>
}
<domain: "local", opset_import: ["": 21]>
Shifted <by> (a, b) => (c) { shift = Constant <value_float: float = @by> ()  c = Sum(a, b, shift) }"""


def control_in_torch(model, x, trips):
    h, trail, total = x * model.inner if x.sum() > 0 else x + model.bias + 0.5, [], model.bias
    for _ in range(trips):
        trail.append(h + x)
        h = (h @ model.weight).tanh()
    for row in h:
        total = total * model.bias + row
    return h, torch.stack(trail), total


def test_gradients_flow_through_control_flow_and_functions(path):
    model = ortmodule.from_onnx(write(path, CONTROL, weight=torch.randn(2, 2), bias=torch.randn(2)))
    for x, trips in [(torch.rand(3, 2), 2), (-torch.rand(3, 2), 70)]:
        results = []
        for run in (model, lambda *inputs: control_in_torch(model, *inputs)):
            model.zero_grad()
            outputs = run(x, torch.tensor(trips))
            sum(y.sin().sum() for y in outputs).backward()
            results.append((outputs, {name: p.grad for name, p in model.named_parameters()}))
        assert_close(*results, atol=1e-4, rtol=1e-4)
    assert {"Tanh", "MatMul", "Mul"} <= operators_run(model)

    torch.optim.SGD(model.parameters(), 0.001).step()
    ortmodule.export(model, (x, torch.tensor(1)), path)
    inputs = {"x": x, "trips": torch.tensor(3)}
    assert_close(tuple(run_in_onnxruntime(path, inputs).values()), model(**inputs), atol=1e-4, rtol=1e-4)


SIZED_BY_VALUES = """g (float[N] x) => (float[K] y) {
    zero = Constant <value = float {0}> ()
    first = Constant <value = int64 {0}> ()
    scaled = Mul(x, weight)
    positive = Greater(scaled, zero)
    kept = Compress(scaled, positive)
    pair = SequenceConstruct(kept, x)
    longer = SequenceInsert(pair, weight, first)
    joined = ConcatFromSequence <axis = 0> (longer)
    y = Sin(joined)
}"""


def test_sequences_and_sizes_that_depend_on_values_inside_a_larger_model(path, wrap):
    imported = ortmodule.from_onnx(write(path, SIZED_BY_VALUES, weight=torch.tensor([2.0])))

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = imported

        def forward(self, x):
            return self.body(x.neg()).sum()

    model, weight = wrap(Outer()), imported.weight
    for x in torch.randn(3, 9):
        expected = torch.cat([weight, (-x * weight)[x < 0], -x]).sin().sum()
        assert_close(torch.autograd.grad(model(x), weight), torch.autograd.grad(expected, weight))
    assert "Neg" in operators_run(model) and {"Greater", "Sin"} <= operators_run(imported)


def test_an_imported_module_copies_pickles_and_joins_an_outer_graph(path, wrap):
    weights = {"a.b": torch.randn(2), "a": torch.randn(2), "training": torch.randn(2), 'x"\n.é': torch.randn(2)}
    model = onnx.load(write(path, "g (float[N, 2] x) => (float[N, 2] y) { y = Sum(x) }", **weights))
    model.graph.node[0].input.extend(weights)
    onnx.save(model, path)
    model, x = ortmodule.from_onnx(path), torch.randn(3, 2)
    expected = x + sum(weights.values())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(x), expected)
        assert "Add" in operators_run(twin) and twin.a.b is not model.a.b
    outer = wrap(nn.Sequential(model, nn.Tanh()))
    assert_close(outer(x), expected.tanh())
    assert len(ortmodule.explain(outer).graphs) == 1


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "takes the inputs"),
        ((torch.ones(1, 2),), {"x": torch.ones(1, 2)}, "takes the inputs"),
        ((), {"z": torch.ones(1, 2)}, "takes the inputs"),
        (([1, 2],), {}, "must be a tensor"),
        ((torch.ones(1, 2).long(),), {}, "must be of torch.float32"),
        ((torch.ones(1, 3),), {}, r"must have the shape \['N', 2\]"),
    ],
)
def test_bad_inputs(args, kwargs, message, path):
    model = ortmodule.from_onnx(write(path, "g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }"))
    with pytest.raises((TypeError, ValueError), match=message):
        model(*args, **kwargs)
