"""A file that `from_onnx` cannot use gets one clear error at load."""

import random

import onnx
import pytest
import torch

import ortmodule
from onnx_files import write

HEAD = "g (float[2] x) => (float[2] y)"
FUNCTION = (
    '<domain: "local", opset_import: ["": 21, "local": 1]> F{0} (a) => (c) {{ b = local.F{1}(a) c = local.F{1}(b) }}'
)
LAST = '<domain: "local", opset_import: ["": 21]> F40 (a) => (c) { c = Neg(a) }'


def test_all_unsupported_operators_are_listed(tmp_path):
    text = """g (float[2] x, bool c) => (float[2] y) {
        a = Made(x)
        b = local.ATen <operator = "from_file"> (a)
        d = com.microsoft.FusedGemm <activation = "exec"> (b, b)
        y = If(c) <then_branch = t () => (float[2] e) { e = local.PythonOp(d) },
                   else_branch = f () => (float[2] f) { f = Neg(d) }>
    }"""
    listed = r"Made, local::ATen, com.microsoft::FusedGemm \(activation='exec'\), local::PythonOp$"
    with pytest.raises(NotImplementedError, match=listed):
        ortmodule.from_onnx(write(tmp_path / "model.onnx", text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "{ a = Neg(y) y = Add(x, a) }", "not a valid ONNX model.*cycle"),
        (HEAD + "{ y = Add(x, nowhere) }", "not a valid ONNX model.*nowhere"),
        (HEAD + "{ i = Cast <to = 7> (x) y = Add(x, i) }", "not a valid ONNX model.*inconsistent type"),
        (HEAD + "{ y = Concat <axis = 0> (x, x) }", "not a valid ONNX model.*differ"),
        (HEAD + "{ y = local.F0(x) }" + FUNCTION.format(0, 0), "call each other without end"),
        (HEAD + "{ y = local.F0(x) }" + "".join(FUNCTION.format(i, i + 1) for i in range(40)) + LAST, "the limit is"),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", "tensors of STRING"),
    ],
    ids=["cycle", "undefined", "type", "shape", "recursion", "size", "strings"],
)
def test_invalid_graphs(text, message, tmp_path):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        ortmodule.from_onnx(write(tmp_path / "model.onnx", text))


@pytest.mark.parametrize("place", ["inside", "parent", "absolute", "link", "short", "missing"])
def test_external_data_comes_only_from_the_models_folder(place, tmp_path):
    folder, weight = tmp_path / "model", torch.tensor([1.0, 2.0])
    folder.mkdir()
    for file in (folder / "inside", tmp_path / "outside"):
        file.write_bytes(weight.numpy().tobytes())
    (folder / "short").write_bytes(b"123")
    (folder / "link").symlink_to(tmp_path / "outside")
    model = onnx.load(write(folder / "model.onnx", HEAD + "{ y = Add(x, w) }", w=weight))
    (tensor,) = model.graph.initializer
    location = {"parent": "../outside", "absolute": str(tmp_path / "outside")}.get(place, place)
    tensor.external_data.add(key="location", value=location)
    tensor.data_location, tensor.raw_data = onnx.TensorProto.EXTERNAL, b""
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    if place == "inside":
        assert torch.equal(ortmodule.from_onnx(folder / "model.onnx").w, weight)
    else:
        with pytest.raises(ValueError, match="truncated" if place in ("short", "missing") else "outside its folder"):
            ortmodule.from_onnx(folder / "model.onnx")


ALLOWED = ["linked", "shared", "beside the real file"]


@pytest.mark.parametrize("data", [*ALLOWED, "linked elsewhere", "linked twice", "by its path"])
def test_external_data_in_a_hugging_face_cache(data, tmp_path):
    """Model and data are links to the repository's blobs, and those may be links to blobs that repositories share."""
    blobs, snapshot, shared = (
        tmp_path / name for name in ("repository/blobs", "repository/snapshots/main", "blobs/7d")
    )
    weight = torch.tensor([1.0, 2.0])
    for folder in blobs, snapshot, shared:
        folder.mkdir(parents=True)
    for file in blobs / "9c4b", shared / "7d21", tmp_path / "outside":
        file.write_bytes(weight.numpy().tobytes())
    (blobs / "link").symlink_to(tmp_path / "outside")
    (blobs / "55aa").symlink_to("../../blobs/7d/7d21")
    targets = {"linked": "9c4b", "shared": "55aa", "linked elsewhere": "../../outside", "linked twice": "link"}
    for name, target in (targets | {"model.onnx": "1f0e"}).items():
        (snapshot / name).symlink_to(f"../../blobs/{target}")
    model = onnx.load(write(tmp_path / "plain.onnx", HEAD + "{ y = Add(x, w) }", w=weight))
    (tensor,) = model.graph.initializer
    location = {"beside the real file": "9c4b", "by its path": "../../blobs/9c4b"}.get(data, data)
    tensor.external_data.add(key="location", value=location)
    tensor.data_location, tensor.raw_data = onnx.TensorProto.EXTERNAL, b""
    (blobs / "1f0e").write_bytes(model.SerializeToString())
    if data in ALLOWED:
        assert torch.equal(ortmodule.from_onnx(snapshot / "model.onnx").w, weight)
    else:
        with pytest.raises(ValueError, match="outside its folder"):
            ortmodule.from_onnx(snapshot / "model.onnx")


@pytest.mark.parametrize("opsets", ['"": 11', '"ai.onnx": 11', '"com.microsoft": 1, "": 11'])
def test_a_file_is_refused_wherever_it_was_cut(opsets, tmp_path):
    """Without its opset, which comes last, the rest still parses and Softmax means something else."""
    graph = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax <axis = 1> (x) }"
    whole = onnx.parser.parse_model(f"<ir_version: 6, opset_import: [{opsets}]> {graph}").SerializeToString()
    path, x = tmp_path / "model.onnx", torch.randn(2, 3, 4)
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="not a valid ONNX model"):
            ortmodule.from_onnx(path)
    path.write_bytes(whole)
    torch.testing.assert_close(ortmodule.from_onnx(path).module(x), x.flatten(1).softmax(1).view_as(x))


SEED = """g (float[N, 2, 4, 4] x, bool c) => (float[] y, float[] z) <int64[2] shape = {0, -1}> {
    a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)
    b = BatchNormalization(a, v, v, v, v)
    d = MaxPool <kernel_shape = [2, 2]> (b)
    e = Reshape(d, shape)
    f, z = Split <axis = 1, num_outputs = 2> (e)
    y = If(c) <then_branch = t () => (float[] p) { p = local.Twice(f) },
               else_branch = e () => (float[] q) { q = Mish(f) }>
}
<domain: "local", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }"""


@pytest.mark.parametrize("trials", [200, pytest.param(5000, marks=pytest.mark.sweep)])
def test_damaged_files_load_or_get_a_clear_error(trials, tmp_path):
    path, rng = tmp_path / "model.onnx", random.Random(trials)
    whole = write(path, SEED, w=torch.ones(2, 2, 3, 3), v=torch.ones(2)).read_bytes()
    ortmodule.from_onnx(path)
    refused = 0
    for trial in range(trials):
        data = bytearray(whole[: rng.randrange(len(whole))] if trial % 10 == 0 else whole)
        for _ in range(rng.randint(1, 2) if trial % 10 else 0):
            data[rng.randrange(len(data))] = rng.choice(
                [0, 1, 2, 3, 7, 127, 255, rng.randrange(256), rng.choice(whole)]
            )
        path.write_bytes(data)
        try:
            ortmodule.from_onnx(path)
        except (ValueError, NotImplementedError) as error:
            assert str(path) in str(error)
            refused += 1
    assert trials / 2 < refused < trials
