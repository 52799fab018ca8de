"""Every candidate against float64, on inputs whose products and sums are exact."""

import itertools
import random

import pytest
import torch

from kernel_trials import AVX2, PORTABLE, SWITCHES, built_for, x86_only
from ortmodule_kernels import choice
from ortmodule_kernels.matmul import libraries, matmul, native, prepare, product

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
CANDIDATES = {candidate.name: candidate for candidate in (*product.candidates, product.reference)}


@pytest.fixture
def force(monkeypatch):
    """Make one candidate run wherever it accepts. Gives the names of those that ran."""

    def force(name):
        def select(*args):
            chosen = CANDIDATES[name] if CANDIDATES[name].accepts(*args) is None else product.reference
            ran.append(chosen.name)
            return chosen

        ran = []
        monkeypatch.setattr(product, "select", select)
        return ran

    return force


def integers(*shape, dtype=F32):
    return torch.randint(-3, 4, shape).to(dtype)


def scrambled(rng, shape, dtype):
    """Small integers in a random layout. NaN lies between and around them, to expose a read out of bounds."""
    order = list(range(len(shape)))
    layout = rng.choice(["dense", "dense", "transposed", "transposed", "padded", "permuted", "stepped", "expanded"])
    if layout == "expanded":
        return integers(*(rng.choice([1, size]) for size in shape), dtype=dtype).expand(shape)
    if layout == "permuted":
        rng.shuffle(order)
    elif layout == "transposed" or (layout == "padded" and rng.random() < 0.5):
        order[-2:] = reversed(order[-2:])
    step, margin = 1 + (layout == "stepped"), 3 * (layout == "padded")
    room = torch.full([shape[axis] * step + margin for axis in order], torch.nan, dtype=dtype)
    view = room.permute([order.index(axis) for axis in range(len(shape))])
    return view[tuple(slice(0, size * step, step) for size in shape)].copy_(integers(*shape))


def assert_exact(actual, expected, dtype):
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected.to(dtype), rtol=0, atol=0, equal_nan=True)


def check_random_products(dtype, count):
    rng = random.Random(0)
    for _ in range(count):
        m, n = (rng.choice([1, 2, 7, 8, 9, 16, 17, 33, 47, 48, 49, 100]) for _ in "mn")
        k = rng.choice([1, 2, 3, 15, 16, 17, 31, 32, 33, 65])
        batch = [rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 0, 1, 2, 3]))]
        a_batch, b_batch = ([rng.choice([1, x, x]) for x in batch[rng.choice([0, 0, 1, 3]) :]] for _ in "ab")
        a, b = (scrambled(rng, shape, rng.choice([dtype, F32])) for shape in ([*a_batch, m, k], [*b_batch, k, n]))
        expected = a.double() @ b.double()
        bias_shape = rng.choice([None, [n], [m, 1], [m, n], expected.shape])
        bias = bias_shape and scrambled(rng, bias_shape, rng.choice([dtype, F32]))
        flip_a, flip_b, out_dtype = rng.random() < 0.5, rng.random() < 0.5, rng.choice([dtype, F32])
        a, b = a.mT if flip_a else a, b.mT if flip_b else b
        actual = matmul(a, b, bias, transpose_a=flip_a, transpose_b=flip_b, dtype=dtype, out_dtype=out_dtype)
        assert_exact(actual, expected if bias is None else expected + bias, out_dtype)


def check_blocks(m, k, n, dtype):
    for flip_a, flip_b in itertools.product([False, True], repeat=2):
        a, b, bias = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype), integers(n, dtype=dtype)
        expected = a.float() @ b.float() + bias
        a, b = a.T.contiguous().T if flip_a else a, b.T.contiguous().T if flip_b else b
        assert_exact(matmul(a, b, bias), expected, dtype)


@pytest.mark.parametrize(
    ("name", "dtype"), [("cpp", F32), ("cpp", BF16), ("cpp", F16), ("onednn", F32), ("aten", F32), ("aten", BF16)]
)
def test_layouts_batches_and_tails(force, name, dtype):
    ran = force(name)
    check_random_products(dtype, 400 if name == "cpp" else 100)
    assert ran.count(name) > len(ran) / 3


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("m", "k", "n"), [(3200, 40, 19), (19, 2101, 3300), (70, 3073, 500), (1700, 1100, 33)])
def test_products_of_several_blocks(force, m, k, n, dtype):
    ran = force("cpp")
    check_blocks(m, k, n, dtype)
    assert set(ran) == {"cpp"}


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads_gives_the_same_bits(force, threads):
    force("cpp")
    problems = [(torch.randn(*batch, 130, 90), torch.randn(*batch, 90, 210)) for batch in ([], [2], [5, 3])]
    expected, before = [matmul(a, b) for a, b in problems], torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert all(torch.equal(matmul(a, b), result) for (a, b), result in zip(problems, expected))
    finally:
        torch.set_num_threads(before)


@x86_only
@pytest.mark.parametrize(("target", "dtype"), [(AVX2, F32), (AVX2, BF16), (PORTABLE, BF16)])
def test_narrower_vectors(force, target, dtype):
    force("cpp")
    with built_for(target, native._kernel):
        check_random_products(dtype, 150)
        check_blocks(21, 1100, 400, dtype)


@pytest.mark.parametrize("name", CANDIDATES)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_long_sums_are_kept_in_float32(force, name, dtype):
    force(name)
    ones = torch.ones(5, 8192, dtype=dtype)  # a 16-bit sum would stop growing at 256 or 2,048
    assert_exact(matmul(ones, ones.T), torch.full((5, 5), 8192), dtype)


@pytest.mark.parametrize("flip", [False, True])
def test_float32_operands_are_rounded_as_a_cast_would(force, flip):
    force("cpp")
    values, identity = torch.randn(70, 70), torch.eye(70)
    values = values.T if flip else values
    for a, b in (values, identity), (identity, values):
        assert_exact(matmul(a, b, dtype=BF16, out_dtype=F32), values.bfloat16(), F32)


@pytest.mark.parametrize("name", CANDIDATES)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_nan_and_infinity_reach_their_own_rows_and_columns(force, name, dtype):
    """Torch is held to itself: without bfloat16 instructions, its product gives NaN for some infinities."""
    ran = force(name)
    a, b = integers(21, 35, dtype=dtype), integers(35, 53, dtype=dtype)
    a[3, 34], a[9, 0], b[34, 52], b[5, 7] = torch.inf, torch.nan, -torch.inf, torch.nan
    for x, y in itertools.product([a, a.T.contiguous().T], [b, b.T.contiguous().T]):
        actual = matmul(x, y)
        assert_exact(actual, a.double() @ b.double() if ran[-1] == "cpp" else x @ y, dtype)


@pytest.mark.parametrize("name", CANDIDATES)
def test_accumulates_in_place_into_part_of_a_tensor(force, name):
    force(name)
    a, b, whole = integers(30, 600), integers(600, 50), integers(30, 90)
    expected = whole.clone()
    expected[:, 20:70] += a @ b
    matmul(a, b, whole[:, 20:70], out=whole[:, 20:70])
    assert torch.equal(whole, expected)


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [((5,), (5,), F32), ((5,), (2, 5, 3), F32), ((4, 5), (5,), F32), ((0, 5), (5, 3), F32), ((4, 0), (0, 3), F32)]
    + [((4, 5), (5, 3), dtype) for dtype in (torch.float64, torch.int64)],
)
def test_what_only_aten_takes(a, b, dtype):
    a, b = integers(*a, dtype=dtype), integers(*b, dtype=dtype)
    assert_exact(matmul(a, b), a @ b, dtype)


@pytest.mark.parametrize(("a", "b"), [((4, 5), (6, 3)), ((2, 4, 5), (3, 5, 3))])
def test_shapes_that_do_not_fit_raise_as_in_eager(a, b):
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|must match"):
        matmul(integers(*a), integers(*b))


def test_a_prepared_product_notices_new_strides_and_recordings():
    multiply, a, b = prepare(False, True, F32, F32), integers(40, 40), integers(40, 40)
    for x, bias in (a, None), (a, None), (a.T, None), (a.T, b), (a.T, b.T), (a[:9], b[0]):
        assert_exact(multiply(x, b, bias), x @ b.T + (0 if bias is None else bias), F32)
    with choice.recording() as used:
        for _ in range(2):
            multiply(a[:9], b, b[0])
    assert len(used) == 2


def test_new_rows_need_no_new_trial(monkeypatch):
    places, weight = [prepare(False, True, F32, F32) for _ in range(2)], integers(24, 40)
    places[0](integers(1, 130, 40), weight, None)
    monkeypatch.setattr(product, "_rank", None)
    for rows in range(131, 3000, 401):
        x = integers(1, rows, 40)
        for place in places:
            assert_exact(place(x, weight, None), x @ weight.T, F32)


@pytest.mark.parametrize(("name", "dtype"), [("onednn", F32), ("aten", BF16)])
def test_onednn_meets_few_shapes_however_the_rows_change(force, name, dtype, monkeypatch):
    def watched(multiply, a, b):
        return at_few_sizes(lambda a, b: sizes.update(a.shape[-2:]) or multiply(a, b), a, b)

    force(name)
    sizes, at_few_sizes = set(), libraries._at_few_sizes
    monkeypatch.setattr(libraries, "_at_few_sizes", watched)
    libraries._exact_sizes.clear()
    weight, bias = integers(7, 9, dtype=dtype), integers(7, dtype=dtype)
    for rows in range(65, 129, 3):
        x, dy = integers(1, rows, 9, dtype=dtype), integers(rows, 7, dtype=dtype)
        assert_exact(matmul(x, weight, bias, transpose_b=True), x.double() @ weight.double().T + bias, dtype)
        assert_exact(matmul(dy, x[0], transpose_a=True), dy.double().T @ x[0].double(), dtype)
    assert sizes == {7, 9, 65, 68, 71, 74, 80, 96, 112, 128}


def test_a_prepared_product_notices_torchs_switches(force):
    ran, multiply, a = force("cpp"), prepare(False, False, F32, F32), integers(8, 8)

    def chooses_again():
        ran.clear()
        multiply(a, a.clone(), None)
        return bool(ran)

    assert chooses_again() and not chooses_again()
    for switch in SWITCHES["medium precision"], SWITCHES["oneDNN off"]:
        with switch():
            assert chooses_again() and not chooses_again()
        assert chooses_again()


def test_the_own_kernel_passes_its_trial_against_a_reference_in_fewer_bits(own_cache, monkeypatch):
    def rounding(problem, a, b, *others):
        return product.reference.run(problem, a.bfloat16().float(), b.bfloat16().float(), *others)

    flawed = choice.Choice("flawed", rounding, product.size_class, product.sample, timed=False, exact=product.exact)
    flawed.candidates = product.candidates
    monkeypatch.setattr(product, "select", flawed.select)
    with choice.recording() as used:
        matmul(torch.randn(40, 40), torch.randn(40, 40))
    assert used == [("matmul", "cpp")]


def test_amx_comes_first_in_bfloat16_where_there_is_one(own_cache, monkeypatch):
    monkeypatch.setattr(libraries, "_has_amx", lambda: True)
    monkeypatch.setattr(product, "_rankings", {})
    monkeypatch.setattr(product, "timed", False)
    with choice.recording() as used:
        for dtype in BF16, F32:
            a, b = integers(20, 30, dtype=dtype), integers(30, 10)
            assert_exact(matmul(a, b, dtype=dtype), a.double() @ b.double(), dtype)
    assert used == [("matmul", "amx"), ("matmul", "cpp")]


def test_the_own_kernel_passes_its_trial_even_on_zeros(monkeypatch):
    monkeypatch.setattr(libraries, "_has_amx", lambda: False)
    torch.use_deterministic_algorithms(True)
    try:
        with choice.recording() as used:
            for dtype in F32, BF16:
                matmul(torch.zeros(2, 40, 30, dtype=dtype), torch.zeros(20, 30), transpose_b=True, dtype=dtype)
    finally:
        torch.use_deterministic_algorithms(False)
    assert used == [("matmul", "cpp")] * 2
