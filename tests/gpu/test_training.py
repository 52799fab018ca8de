"""Whole models train on a GPU as in eager, in each precision, and on a side stream. The CPU rehearses the test."""

import contextlib

import pytest
import torch

from ortmodule import ORTModule, explain
from small_jobs import assert_as_near_as_eager, expectations, small_job, step_of

pytestmark = pytest.mark.filterwarnings("error:ortmodule does not use its kernel")

PRECISIONS = {  # autocast's dtype, and the size of a rounding
    "float32": (None, 2**-20),
    "tf32": (None, 2**-11),
    "bfloat16": (torch.bfloat16, 2**-8),
    "float16": (torch.float16, 2**-11),
}
MODELS = ["bert", "llama", "vit", "resnet"]


@pytest.fixture
def precision(request):
    products, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = products.fp32_precision, cudnn.conv.fp32_precision
    products.fp32_precision = cudnn.conv.fp32_precision = "tf32" if request.param == "tf32" else "ieee"
    yield PRECISIONS[request.param]
    products.fp32_precision, cudnn.conv.fp32_precision = before


@contextlib.contextmanager
def side_stream():
    """It is held up at first, so that work which strays to another stream reads what is not written yet."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        yield
    torch.cuda.current_stream().wait_stream(stream)


def train(name, device, precision, streams, **sizes):
    (autocast, rounding), (model, batch) = precision, small_job(name, **sizes)
    net = ORTModule(model.to(device))
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3 / 256)
    for step, stream in enumerate(streams):
        inputs = {key: x.to(device) for key, x in batch(step).items()}
        expected = expectations(model, inputs, autocast)
        with stream():
            found = step_of(net, inputs, autocast)
        assert_as_near_as_eager(found, *expected, rounding)
        optimizer.step()
    assert explain(net).graphs and not explain(net).graph_breaks


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS, indirect=True)
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu(name, precision, caplog):
    train(name, "cuda", precision, [contextlib.nullcontext, contextlib.nullcontext, side_stream, side_stream])
    assert "disagrees with ATen" not in caplog.text


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "precision"), list(zip(MODELS, ["float16", "bfloat16", "tf32", "float32"])), indirect=["precision"]
)
def test_on_the_cpu(name, precision):
    train(name, "cpu", precision, [contextlib.nullcontext] * 2, head=16, length=12, depth=1)
