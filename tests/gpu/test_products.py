"""The GPU's products against float64, with weights that the core had no part in unpacking."""

import math
from dataclasses import replace
from functools import reduce
from itertools import chain, product

import numpy as np
import pytest
from support.gpu import limited
from support.matrices import affine_matrix, encoded_matrix, grouped_matrix

from nybble import NybbleError, _core
from nybble._core import Layout
from nybble.backends.base import Chunk
from nybble.backends.cpu.layouts import Storage, choose_storage
from nybble.backends.gpu import backend
from nybble.backends.gpu.compiling import compile_plan
from nybble.backends.gpu.memory import BASELINE
from nybble.backends.gpu.products.traits import TRAITS, strip_bytes
from nybble.checkpoints.tensor import BLOCKS, FLOAT_ENCODINGS, Hadamard
from nybble.models.operations import (
    Buffer,
    Embed,
    Expert,
    Experts,
    Gating,
    Linear,
    Norm,
    Projection,
    SharedExpert,
)
from nybble.models.plan import Plan

pytestmark = pytest.mark.slow

FEW, MANY = 3, 21
BARE = {"has_f16": False, "has_subgroups": False, "has_packed_dot": False, "storage_bindings": 8}
EPSILON = 2.0**-24
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


@pytest.fixture
def start(adapter, monkeypatch):
    """Loads some operations, and gives a function from their inputs to `outs`."""
    started = []

    def load(operations, outs, quant="none", activations="float", **limits):
        # Here only the weights are held to the binding limit, so that small matrices are cut.
        monkeypatch.setattr(backend, "_check_bindings", check_limits)
        plan = Plan(tuple(operations), Buffer("unwritten logits", 1000))
        gpu = backend.GpuBackend(
            plan,
            choose_storage(plan, quant, activations),
            limited(adapter, **limits),
            kv="float16",
            activations=activations,
            n_pages=0,
            threads=1,
            exported=outs,
        )
        started.append(gpu)

        def run(inputs, tokens=None, first=0):
            tokens = tokens or [0] * len(next(iter(inputs.values())))
            gpu.begin([Chunk(tokens, 0, [[]], 0)], np.empty((0, 1000), "float32"))
            results = gpu.submit(first, len(operations), inputs, outs).wait()
            return [results[out] for out in outs]

        run.backend = gpu
        return run

    yield load
    for gpu in started:
        gpu.close()


def check_limits(program, adapter):
    limits = adapter.capabilities
    for dispatch in chain(*program.dispatches):
        gpu_buffers = [gpu_buffer for gpu_buffer in dispatch.bindings if not gpu_buffer.is_uniform]
        assert len(gpu_buffers) <= limits.storage_bindings
        assert all(
            each.n_bytes <= limits.binding_bytes for each in gpu_buffers if each.kind == "weights"
        )
        assert max(dispatch.workgroups(min(MANY, dispatch.row_counts[-1]))) <= limits.workgroups


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype="float32")


def multiply(x, dense):
    """The product, and a bound on float32's error: no sum here is 64 roundings deep."""
    return x @ dense.T, 64 * EPSILON * np.abs(x) @ np.abs(dense.T)


def activate(name, x, error):
    """No activation's slope exceeds 1.13, and each is computed to within 1e-6 of its argument."""
    return ACTIVATIONS[name](x), 1.13 * error + 1e-6 * np.abs(x)


def times(a, a_error, b, b_error):
    return a * b, np.abs(a) * b_error + (np.abs(b) + b_error) * a_error


def rounded(x):
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    largest = np.abs(groups).max(axis=2, keepdims=True).astype("float64")
    steps = np.rint(groups * (127 / largest)) * largest / 127
    return steps.reshape(len(x), -1)[:, : x.shape[1]]


def assert_within(result, expected, bound):
    assert result.shape == expected.shape
    assert (np.abs(result - expected) <= bound).all()


def start_product(start, tensor, **settings):
    source, out = Buffer("source", tensor.shape[1]), Buffer("out", tensor.shape[0])
    run = start([Linear(source, (Projection(tensor, out),))], [out], **settings)
    return lambda x: run({source: x})[0]


@pytest.mark.parametrize("layout", TRAITS)
def test_strips_are_as_long_as_the_cores(layout):
    scale_types = (Layout.F16, Layout.BF16, Layout.F32)
    if layout in (Layout.BINARY, Layout.BASE3) or TRAITS[layout].index_bits:
        scale_types = scale_types[:1]
    for shape in product((1, 32, 250, 257, 4096), (1, 2, 4, 8), scale_types):
        storage = Storage(layout, _core.STRIP_ROWS, *shape)
        assert strip_bytes(storage) == storage.n_bytes


@pytest.mark.parametrize("encoding", BLOCKS)
def test_every_encoding_matches_float64(start, rng, encoding):
    is_float = encoding in FLOAT_ENCODINGS
    tensor, dense = encoded_matrix(rng, encoding, 81, 531 if is_float else 768)
    # A reader is the same text for few rows and for many, and the latter is slow to compile.
    counts = (FEW, MANY) if encoding in ("F16", "Q4_0", "Q4_K") else [FEW]
    for activations, n_rows in product(("float", "int8"), counts):
        x = normal(rng, n_rows, tensor.shape[1])
        takes_floats = is_float or encoding == "F8_E4M3" or activations == "float"
        result = start_product(start, tensor, activations=activations)(x)
        assert_within(result, *multiply(x if takes_floats else rounded(x), dense))


@pytest.mark.parametrize("bits", [2, 3, 4, 8, "nf4"])
def test_grouped_matrices_match_float64(start, rng, bits):
    shapes = [(32, "F16", False), (64, "BF16", False), (128, "F32", False), (256, "F16", False)]
    shapes += [(48, "F32", False), (64, "F16", True)]
    for (group, scale_type, order), activations in product(shapes, ("float", "int8")):
        tensor, dense = grouped_matrix(rng, bits, 41, 328, group, scale_type, order=order)
        run = start_product(start, tensor, activations=activations)
        for n_rows in (FEW, MANY) if bits == 4 else [FEW]:
            # Rounding leaves these as they are, in whichever groups it finds them.
            x = rng.choice([-1.5, 0, 1.5], (n_rows, 328)).astype("float32")
            expected, bound = multiply(x, dense)
            if bits == "nf4" and activations == "int8":  # its levels become whole 127ths
                scales = tensor.grouped.read_parameters()[0][tensor.grouped.groups]
                expected = x @ (np.rint(dense.T / scales * 127) / 127 * scales)
            assert_within(run(x), expected, bound)


@pytest.mark.parametrize(
    ("bits", "group", "scale_type", "activations"),
    [
        *[(2, 64, "F16", "int8"), (3, 32, "BF16", "float"), (4, 64, "BF16", "int8")],
        *[(5, 128, "F16", "int8"), (6, 64, "F32", "float"), (8, 64, "BF16", "int8")],
        ("fp8", 128, "F32", "int8"),
    ],
)
def test_affine_and_fp8_groups_match_float64(start, rng, bits, group, scale_type, activations):
    tensor, dense = affine_matrix(rng, bits, 40, 640, group, scale_type)
    x = rng.choice([-1.5, 0, 1.5], (FEW, 640)).astype("float32")
    assert_within(start_product(start, tensor, activations=activations)(x), *multiply(x, dense))


def hadamard(rng, size, width, order=None):
    """A transform, and the matrix that multiplies a row to the same effect."""
    factors = normal(rng, width)
    mixes = reduce(np.kron, [np.eye(width // size), *[[[1, 1], [1, -1]]] * (size.bit_length() - 1)])
    picks = np.eye(width)[:, slice(None) if order is None else order]
    return Hadamard(size, factors, order), picks @ (factors[:, None] * mixes)


@pytest.mark.parametrize(("size", "width"), [(32, 288), (1024, 2048)])
def test_inputs_take_a_hadamard_transform_and_a_tables_rows_its_inverse(start, rng, size, width):
    tensor, dense = encoded_matrix(rng, "Q4_0", 40, width)
    transform, matrix = hadamard(rng, size, width, rng.permutation(width).astype("int32"))
    x = normal(rng, FEW, width)
    result = start_product(start, replace(tensor, hadamard=transform))(x)
    assert_within(result, x @ matrix @ dense.T, multiply(np.abs(x) @ np.abs(matrix), dense)[1])

    (transform, matrix), out = hadamard(rng, size, width), Buffer("out", width)
    result = start([Embed(replace(tensor, hadamard=transform), out)], [out])({}, [39, 0])[0]
    assert_within(result, *multiply(dense[[39, 0]], matrix))


def test_picked_rows_keep_their_scales_and_codebook_when_cut(start, rng):
    tensor, dense = encoded_matrix(rng, "IQ2_XXS", 100, 256)
    scales, picked = normal(rng, 100), rng.permutation(100)[:70]
    tensor, dense = replace(tensor, row_scales=scales).pick_rows(picked), dense * scales[:, None]
    x, out = normal(rng, MANY, 256), Buffer("out", 256)
    assert_within(start_product(start, tensor, binding_bytes=5000)(x), *multiply(x, dense[picked]))
    result = start([Embed(tensor, out)], [out], binding_bytes=5000)({}, [69, 0, 33])[0]
    np.testing.assert_allclose(result, dense[picked[[69, 0, 33]]], rtol=4 * EPSILON)


def test_six_bit_quantizing_on_load_matches_the_cpus_levels(start, rng):
    tensor, dense = encoded_matrix(rng, "F32", 32, 70)
    workers, storage = _core.Workers("portable", 1), Storage(Layout.FLAT6, 32, 70)
    memory = _core.allocate(storage.n_bytes)
    matrix = _core.Matrix(*storage.shape, memory)
    assert workers.repack(matrix, 0, "F32", tensor.read_rows(0, 32))
    levels = workers.read_strip(matrix, 0).T.astype("float64")
    assert np.abs(levels - dense).max() < np.abs(dense).max() / 31
    x = normal(rng, MANY, 70)
    for activations, seen in (("float", x), ("int8", rounded(x))):
        run = start_product(start, tensor, quant="int6", activations=activations)
        for n_rows in (FEW, MANY):
            assert_within(run(x[:n_rows]), *multiply(seen[:n_rows], levels))


def test_a_gate_and_a_weight_may_each_have_their_own_order(start, rng):
    (up, up_dense), (gate, gate_dense) = (
        grouped_matrix(rng, 4, 41, 96, 32, order=True) for _ in range(2)
    )
    source, out, bias = Buffer("source", 96), Buffer("out", 41), np.zeros(41, "float32")
    op = Linear(source, (Projection(up, out, bias, "relu", gate),))
    x = normal(rng, FEW, 96)
    expected = times(*multiply(x, up_dense), *activate("relu", *multiply(x, gate_dense)))
    assert_within(start([op], [out], **BARE)({source: x})[0], *expected)


def test_rounded_experts_stay_within_half_a_step(start, rng):
    (gate, gate_dense), (up, up_dense), (down, down_dense) = (
        encoded_matrix(rng, "Q4_0", 64, 64) for _ in range(3)
    )
    source, scores, out = Buffer("source", 64), Buffer("scores", 3), Buffer("out", 64)
    op = Experts(source, scores, out, (Expert(gate, up, down),) * 3, 2, True, "relu")
    run = start([op], [out], activations="int8")
    for n_rows in (FEW, MANY):
        x = normal(rng, n_rows, 64)
        gated = activate("relu", *multiply(rounded(x), gate_dense))
        hidden, hidden_error = times(*multiply(rounded(x), up_dense), *gated)
        hidden_error += np.abs(hidden).max(axis=1, keepdims=True) / 254
        y, error = multiply(hidden, down_dense)
        result = run({source: x, scores: normal(rng, n_rows, 3), out: np.zeros_like(x)})[0]
        assert_within(result, y, error + hidden_error @ np.abs(down_dense.T))


@pytest.mark.parametrize("encoding", ["F16", "Q4_0"])
def test_no_feature_is_needed_and_matrices_are_cut_to_fit(start, rng, encoding):
    tensor, dense = encoded_matrix(rng, encoding, 300, 64)
    limits = BARE | {"binding_bytes": 5000, "workgroups": 7, "workgroup_threads": 128}
    run = start_product(start, tensor, activations="int8", **limits)
    for n_rows in (1, 4, 5, 16, 17):
        x = normal(rng, n_rows, 64)
        assert_within(run(x), *multiply(x, dense))


def test_long_rows_are_read_several_groups_at_a_time(start, rng):
    tensor, dense = encoded_matrix(rng, "Q4_0", 70, 32 * 83)  # The last turn is not full.
    run = start_product(start, tensor, activations="int8")
    for n_rows in (1, MANY):
        x = normal(rng, n_rows, 32 * 83)
        assert_within(run(x), *multiply(rounded(x), dense))


@pytest.mark.parametrize(("width", "limits"), [(64, {}), (1056, {"binding_bytes": 60_000})])
def test_norms_and_products_round_what_the_next_product_reads(start, rng, width, limits):
    (up, up_dense), (down, down_dense) = (
        encoded_matrix(rng, "Q4_0", *shape) for shape in ((160, width), (40, 160))
    )
    stream, normed = Buffer("stream", width), Buffer("normed", width)
    hidden, out, (weight, bias) = Buffer("hidden", 160), Buffer("out", 40), normal(rng, 2, width)
    operations = [
        Norm(stream, normed, "layer", weight, bias, 1e-5),
        Linear(normed, (Projection(up, hidden),)),
        Linear(hidden, (Projection(down, out),)),
    ]
    run = start(operations, [normed, hidden, out], activations="int8", **limits)
    n_products = 3 if limits else 2  # The limit cuts `up` in two.
    for n_rows, n_roundings in ((FEW, 0), (MANY, 1)):
        x, n_before = normal(rng, n_rows, width), run.backend.n_dispatches
        first, second, third = run({stream: x})
        assert run.backend.n_dispatches - n_before == 1 + n_products + n_roundings
        centred = x - x.mean(axis=1, keepdims=True, dtype="float64")
        scaled = centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-5) * weight
        assert_within(first, scaled + bias, 64 * EPSILON * (np.abs(weight * 5) + np.abs(bias)))
        assert_within(second, *multiply(rounded(first), up_dense))
        assert_within(third, *multiply(rounded(second), down_dense))
        # A piece that begins after the writer must use the rows that it is given.
        assert_within(run({normed: x}, first=1)[1], *multiply(rounded(x), up_dense))
        x = normal(rng, n_rows, 160)
        assert_within(run({hidden: x}, first=2)[2], *multiply(rounded(x), down_dense))


def test_a_strip_beyond_the_binding_limit_is_refused(start, rng):
    with pytest.raises(NybbleError, match="binds at most 1,000"):
        start_product(start, encoded_matrix(rng, "F32", 8, 64)[0], binding_bytes=1000)


def test_buffers_of_one_name_and_two_widths_are_apart(start, rng):
    tensor, dense = encoded_matrix(rng, "Q4_0", 32, 64)
    source, out, x = Buffer("normed", 64), Buffer("normed", 32), normal(rng, FEW, 64)
    run = start([Linear(source, (Projection(tensor, out),))], [out])
    assert_within(run({source: x})[0], *multiply(x, dense))


def test_a_float_input_is_not_rounded(start, rng):
    tensor, dense = encoded_matrix(rng, "Q4_0", 40, 64)
    source, out, x = Buffer("source", 64), Buffer("out", 40), normal(rng, 256, 64)
    op = Linear(source, (Projection(tensor, out),), float_input=True)
    assert_within(start([op], [out], activations="int8")({source: x})[0], *multiply(x, dense))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("size", [1, 1e4])
def test_the_whole_epilogue(start, rng, activation, size):
    (up, up_dense), (gate, gate_dense) = (encoded_matrix(rng, e, 75, 64) for e in ("F32", "Q8_0"))
    source, out = Buffer("source", 64), Buffer("out", 75)
    bias, gate_bias, factors = normal(rng, 3, 75)
    for rectified, clip, cap in ((False, None, None), (True, 0.5, None), (False, None, 0.7)):
        projection = Projection(
            up, out, bias, activation, gate, gate_bias, True, clip, cap, factors, "", rectified
        )
        # The limit cuts the two matrices at different rows.
        run = start([Linear(source, (projection,))], [out], binding_bytes=9000)
        for n_rows in (FEW, MANY):
            x, before = normal(rng, n_rows, 64) * np.float32(size), normal(rng, n_rows, 75)
            (y, error), (g, g_error) = multiply(x, up_dense), multiply(x, gate_dense)
            y = np.maximum(y + bias, 0) if rectified else y + bias
            y, error = times(y, error, *activate(activation, g + gate_bias, g_error))
            y = np.clip(y, -clip, clip) if clip else y
            y = cap * np.tanh(y / cap) if cap else y
            expected = before + y * factors
            bound = (error + 1e-6) * np.abs(factors) + 4 * EPSILON * np.abs(expected)
            assert_within(run({source: x, out: before})[0], expected, bound)


@pytest.mark.parametrize("storage_bindings", [8, 16])
def test_projections_of_one_source_keep_their_own_settings(start, rng, storage_bindings):
    source, outs = (
        Buffer("source", 64),
        [Buffer(*each) for each in (("q", 70), ("k", 9), ("v", 33))],
    )
    encodings, biases = ("Q4_0", "Q4_0", "F32"), (normal(rng, 70), None, normal(rng, 33))
    matrices = [
        encoded_matrix(rng, e, out.width, 64) for e, out in zip(encodings, outs, strict=True)
    ]
    names = ("relu", None, "gelu")
    projections = tuple(map(Projection, [each[0] for each in matrices], outs, biases, names))
    run = start(
        [Linear(source, projections)], outs, activations="int8", storage_bindings=storage_bindings
    )
    for n_rows in (FEW, MANY):
        x = normal(rng, n_rows, 64)
        for i, result in enumerate(run({source: x})):
            y, error = multiply(rounded(x) if i < 2 else x, matrices[i][1])
            y += 0 if biases[i] is None else biases[i]
            assert_within(result, *activate(names[i], y, error))


def test_outputs_below_the_threshold_are_zero(start, rng):
    tensor, dense = encoded_matrix(rng, "Q4_0", 75, 64)
    source, scores, out = Buffer("source", 64), Buffer("scores", 75), Buffer("out", 75)
    bias = normal(rng, 75)
    op = Linear(source, (Projection(tensor, out, bias),), gating=Gating(scores, 1.0))
    run = start([op], [out], binding_bytes=2400)
    for n_rows in (FEW, MANY):
        x, marks = normal(rng, n_rows, 64), np.rint(normal(rng, n_rows, 75))
        y, error = multiply(x, dense)
        bound = error + EPSILON * np.abs(y + bias)
        result = run({source: x, scores: marks, out: np.ones_like(marks)})[0]
        assert_within(result, (y + bias) * (marks >= 1), bound * (marks >= 1))


@pytest.mark.parametrize(
    ("encoding", "limits"),
    [("F16", {}), ("Q4_0", BARE), ("Q8_0", {"binding_bytes": 10000}), ("F32", BARE)],
)
def test_a_transposed_matrix_takes_unrounded_inputs(start, rng, encoding, limits):
    width = 75 if encoding in FLOAT_ENCODINGS else 96
    tensor, dense = encoded_matrix(rng, encoding, 301, width)
    source, out, bias = Buffer("source", 301), Buffer("out", width), normal(rng, width)
    projection = Projection(tensor, out, bias, accumulate=True, transposed=True)
    run = start([Linear(source, (projection,))], [out], activations="int8", **limits)
    for n_rows in (1, MANY):
        x, before = np.maximum(normal(rng, n_rows, 301), 0), normal(rng, n_rows, width)
        y, error = multiply(x, dense.T)
        bound = error + 4 * EPSILON * (np.abs(bias) + np.abs(before))
        assert_within(run({source: x, out: before})[0], y + bias + before, bound)


@pytest.mark.parametrize(("encoding", "width"), [("BF16", 75), ("Q6_K", 256), ("Q4_1", 96)])
def test_embedding_tokens_and_positions_from_cut_tables(start, rng, encoding, width):
    (table, dense), (places, places_dense) = (
        encoded_matrix(rng, each, 200, width) for each in (encoding, "F16")
    )
    out, tokens = Buffer("out", width), [0, 199, *rng.integers(0, 200, 68).tolist()]
    operations = [Embed(table, out, factor=3), Embed(places, out, "position")]
    result = start(operations, [out], binding_bytes=17000)({}, tokens)[0]
    first, second = 3 * dense[tokens], places_dense[:70]
    assert_within(result, first + second, 4 * EPSILON * (np.abs(first) + np.abs(second)))


@pytest.mark.parametrize(
    ("n_experts", "n_chosen", "renormalize", "limit"),
    [(5, 2, True, 1 << 20), (70, 3, False, 100_000), (3, 3, False, 13000)],
)
def test_experts_are_chosen_weighted_and_summed(
    start, rng, n_experts, n_chosen, renormalize, limit
):
    shapes = ((70, 40), (70, 40), (40, 70))
    drawn = [[encoded_matrix(rng, "F32", *shape) for shape in shapes] for _ in range(n_experts)]
    source, scores, out = Buffer("source", 40), Buffer("scores", n_experts), Buffer("out", 40)
    experts = tuple(Expert(*(tensor for tensor, _ in each)) for each in drawn)
    op = Experts(source, scores, out, experts, n_chosen, renormalize, "silu")
    run = start([op], [out], binding_bytes=limit)
    for n_rows in (37, FEW):
        x, before = normal(rng, 2, n_rows, 40)
        marks = np.rint(normal(rng, n_rows, n_experts))  # with ties, and zeros of both signs
        marks[0] += 500
        expected, bound = before.astype("float64"), 4 * EPSILON * np.abs(before)
        for row in range(n_rows):
            chosen = np.argsort(-marks[row], kind="stable")[:n_chosen]
            shares = np.exp(marks[row].astype("float64") - marks[row].max())
            shares /= shares[chosen].sum() if renormalize else shares.sum()
            for index in chosen:
                gate, up, down = (dense for _, dense in drawn[index])
                gated = activate("silu", *multiply(x[row], gate))
                hidden, hidden_error = times(*multiply(x[row], up), *gated)
                y, error = multiply(hidden, down)
                expected[row] += shares[index] * y
                bound[row] += shares[index] * (2 * error + np.abs(down) @ hidden_error)
        inputs = {source: x, scores: marks, out: before}
        result = run(inputs)[0]
        assert_within(result, expected, bound)
        np.testing.assert_array_equal(run(inputs)[0], result)


@pytest.mark.parametrize("n_experts", [3, 0])
def test_experts_that_the_host_has_chosen_skip_the_absent(start, rng, n_experts):
    drawn = [[encoded_matrix(rng, "NVFP4", 64, 64) for _ in range(2)] for _ in range(n_experts + 1)]
    biases = normal(rng, n_experts + 1, 64)
    source, scores, out = Buffer("source", 64), Buffer("scores", 4), Buffer("out", 64)
    *routed, shared = (
        Expert(None, up, down, down_bias=bias)
        for ((up, _), (down, _)), bias in zip(drawn, biases, strict=True)
    )
    shared = SharedExpert(None, shared.up, shared.down, down_bias=shared.down_bias)
    op = Experts(
        source, scores, out, tuple(routed), 2, False, "relu", shared, False, is_routed=True
    )
    x, weights = normal(rng, FEW, 64), normal(rng, FEW, 2)
    chosen = np.array([[2, 0], [-1, 1], [-1, -1]]) if n_experts else np.full((FEW, 2), -1)
    expected, bound = np.zeros((2, FEW, 64))
    for index, ((_, up), (_, down)) in enumerate(drawn):
        share = (weights * (chosen == index)).sum(1, keepdims=True) + (index == n_experts)
        hidden, hidden_error = activate("relu", *multiply(x, up))
        y, error = multiply(hidden, down)
        expected += share * (y + biases[index])
        error += hidden_error @ np.abs(down.T) + 4 * EPSILON * np.abs(biases[index])
        bound += np.abs(share) * error
    inputs = {source: x, out: np.full_like(x, np.nan)}
    inputs |= {scores: np.hstack([chosen, weights], dtype="float32")} if n_experts else {}
    assert_within(start([op], [out])(inputs)[0], expected, bound)


def test_more_experts_take_no_more_dispatches(rng):
    def count(n_experts):
        drawn = [encoded_matrix(rng, "Q4_0", 32, 32)[0] for _ in range(3 * n_experts)]
        experts = tuple(map(Expert, drawn[::3], drawn[1::3], drawn[2::3]))
        buffers = Buffer("source", 32), Buffer("scores", n_experts), Buffer("out", 32)
        plan = Plan((Experts(*buffers, experts, 2, True, "silu"),), Buffer("logits", 1))
        settings = {"kv": "float16", "activations": "float", "n_pages": 0, "capabilities": BASELINE}
        return len(compile_plan(plan, choose_storage(plan, "none"), **settings).dispatches[0])

    assert count(64) == count(2)
