"""The kernels themselves, against their plain-torch forms."""

import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ortmodule_kernels import choice, multi_tensor, toolchain
from ortmodule_kernels.multi_tensor import AdamNumbers, cpp, gpu, reference
from ortmodule_kernels.multi_tensor.batch import Batch
from ortmodule_kernels.multi_tensor.describe import SCATTERED

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SIZES = [0, 1, 16, 37, 0, gpu.BLOCK + 16, 2 * gpu.BLOCK + 1, 48]
NUMBERS = AdamNumbers(0.1, 0.1, 0.001, math.log(0.9), math.log(0.999), 1e-3, 1e-2, 0.1, 0.95, 0.9)
UNCORRECTED = NUMBERS._replace(log_beta1=-math.inf, log_beta2=-math.inf, l2=0.0)
FACTOR, GO, SKIP = torch.tensor(0.3), torch.tensor(0.0), torch.tensor(1.0)
CASES = {
    "create": ("scale", [F16, F32], [FACTOR, 0.0]),
    "add": ("scale", [F16, F32], [FACTOR, 1.0]),
    "add bfloat16": ("scale", [BF16, F32], [FACTOR, 1.0]),
    "norm": ("sum_of_squares", [F16], [FACTOR]),
    "adopt": ("adopt", [F32, F16], []),
    "adam": ("adam", [F32] * 5, [FACTOR, GO, *NUMBERS]),
    "adam in float16": ("adam", [F16] * 4 + [F32], [FACTOR, GO, *UNCORRECTED]),
    "adam with masters": ("adam", [F32, F16, F32, F32, F32, F16], [FACTOR, GO, *NUMBERS]),
    "adam skipped": ("adam", [F32, F16, F32, F32, F32, F16], [FACTOR, SKIP, *NUMBERS]),
}


def columns_for(name, dtypes, device="cpu"):
    """Each tensor lies inside a larger one, which shows a write past either end."""
    torch.manual_seed(1)
    buffers = [[(torch.rand(size + 32) + 0.1).to(device, dtype) for size in SIZES] for dtype in dtypes]
    columns = [[buffer[16:-16] for buffer in column] for column in buffers]
    columns[0][-1] = buffers[0][-1][15:-17]  # misaligned
    if name == "adam":
        columns[4] = [torch.tensor(float(3**row), device=device) for row in range(len(SIZES))]
    if name == "adopt" or len(dtypes) == 6:
        for master, copy in zip(columns[0], columns[-1]):
            copy[::2] = master[::2]
    if name == "scale":
        columns[0][6][-1] = math.nan
    return columns, buffers


def check(launch, name, dtypes, scalars, device="cpu"):
    (columns, actual), (copies, expected) = columns_for(name, dtypes, device), columns_for(name, dtypes, device)
    scalars = [scalar.to(device) if torch.is_tensor(scalar) else scalar for scalar in scalars]
    result = launch(name, Batch(columns), scalars)
    results = [getattr(reference, name)(row, *scalars) for row in zip(*copies)]
    tolerance = {"rtol": 0, "atol": 0} if name in ("scale", "adopt") else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    torch.testing.assert_close(result, None if results[0] is None else sum(results))


@pytest.mark.parametrize("case", CASES)
def test_kernels(case, device):
    check(cpp.launch if device == "cpu" else gpu.launch, *CASES[case], device)


@pytest.fixture
def targets():
    pytest.importorskip("ortmodule_kernels.multi_tensor.triton_kernels")
    return pytest.importorskip("triton_targets")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", CASES)
def test_triton_in_the_interpreter(case, targets):
    with targets.interpreting():
        check(gpu.launch, *CASES[case])


@pytest.mark.parametrize("case", ["add bfloat16", "norm", "adopt", "adam with masters"])
def test_triton_compiles_with_vector_loads(case, targets):
    name, dtypes, scalars = CASES[case]
    for target in targets.TARGETS:
        with targets.compiling_for(target) as compiled:
            gpu.launch(name, Batch(columns_for(name, dtypes)[0]), scalars)
        aligned, _ = (kernel.asm.get("ptx") or kernel.asm["amdgcn"] for kernel in compiled)
        assert re.search(r"ld\.global\.v4|_load_dwordx4", aligned)
        assert name != "scale" or not re.search(r"fma\.rn\.f32|v_(pk_)?fmac?_f32", aligned)


def test_what_the_kernels_cannot_take_runs_in_torch():
    twice, double = torch.ones(3), torch.ones(3, dtype=torch.float64)
    with choice.recording() as used:
        multi_tensor.scale([twice, twice, double], [twice, twice, double], torch.tensor(0.5))
    assert [name for _, name in used] == ["aten", "aten"]
    assert twice.eq(0.25).all() and double.eq(0.5).all()


@pytest.mark.parametrize(
    "targets", [[torch.ones(3)], [torch.ones(3), torch.ones(2)], [torch.ones(3, device="meta")] * 2]
)
def test_mismatched_lists_are_refused(targets):
    with pytest.raises(ValueError, match="differ"):
        multi_tensor.scale([torch.zeros(3)] * 2, targets, FACTOR)
    assert targets[0].is_meta or targets[0].eq(1).all()


@given(st.lists(st.integers(1, 3), max_size=4), st.data())
def test_tensors_are_called_dense_only_if_they_are(shape, data):
    strides = [[data.draw(st.sampled_from([0, 1, 2, 3, 4, 6, 9])) for _ in shape] for _ in range(2)]
    memory = torch.arange(100.0)
    views = [memory.as_strided(shape, own, 5) for own in strides]
    facts = multi_tensor.describe([views])
    dense = [view.flatten().sort().values.equal(memory[5 : 5 + view.numel()]) for view in views]
    assert (facts.order[0] != SCATTERED).tolist() == dense
    assert not all(dense) or (facts.order[0, 0] == facts.order[0, 1]) == views[0].equal(views[1])
    assert facts.address[0, 0] == views[0].data_ptr() and facts.size[0, 0] == views[0].numel()


def test_without_a_compiler_torch_runs(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(toolchain, "_state", toolchain._State())
    source, target = torch.randn(3, 4).T, torch.ones(4, 3).bfloat16()  # dtypes for which no kernel was chosen yet
    with pytest.warns(UserWarning, match="no C"), choice.recording() as used:
        multi_tensor.scale([source], [target], FACTOR)
    assert used == [("multi_tensor_scale", "aten")] and target.equal((source * FACTOR).bfloat16())
