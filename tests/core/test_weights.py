"""The core's reading of each encoding, against the gguf package."""

import numpy as np
import pytest
from support.matrices import affine_matrix, dequantize_blocks, encoded_matrix
from support.products import identity, product, tensor

from nybble import NybbleError, reporting
from nybble.backends.cpu import available_isas, weights
from nybble.backends.cpu.layouts import choose_storage
from nybble.checkpoints.tensor import BLOCKS, FLOAT_ENCODINGS
from nybble.models.operations import Buffer, Embed
from nybble.models.plan import Plan

pytestmark = pytest.mark.slow

QUANTIZED = [encoding for encoding in BLOCKS if encoding not in FLOAT_ENCODINGS]


def random_floats(n_out, n_in):
    return np.random.default_rng(0).standard_normal((n_out, n_in), dtype=np.float32)


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("encoding", BLOCKS)
def test_repacking_loses_nothing(encoding, isa, monkeypatch):
    monkeypatch.setenv("NYBBLE_ISA", isa)
    monkeypatch.setattr(weights, "_SLICE_BYTES", 1)  # a strip at a time
    matrix, dense = encoded_matrix(np.random.default_rng(0), encoding, 81, 256)
    if encoding == "MXFP4":  # Exponents above these would overflow float32.
        matrix.blocks[..., 0] = np.arange(81 * 8).reshape(81, 8) % 128
        dense = dequantize_blocks(encoding, matrix.blocks)
    expected = dense.astype("float32")
    np.testing.assert_array_equal(product(matrix, identity(256)), expected)
    np.testing.assert_array_equal(product(identity(256), matrix), expected.T)


def assert_int8_products_match(matrix, dense):
    n_in = dense.shape[1]
    x = np.random.default_rng(1).integers(-127, 128, (19, n_in)).astype("float32")
    x[:, ::32] = 127  # so that rounding to int8 changes nothing
    many, few = (product(tensor("F32", x[:n], n_in), matrix, activations="int8") for n in (19, 3))
    assert (np.abs(many - x @ dense.T) <= 1e-6 * np.abs(x) @ np.abs(dense.T)).all()
    np.testing.assert_array_equal(few, many[:3])


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("encoding", QUANTIZED)
def test_int8_products_match_float64_for_few_tokens_and_many(encoding, isa, monkeypatch):
    monkeypatch.setenv("NYBBLE_ISA", isa)
    n_in = 768 - BLOCKS[encoding].n_weights % 256
    assert_int8_products_match(*encoded_matrix(np.random.default_rng(0), encoding, 40, n_in))


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize(
    ("bits", "group", "scale_encoding"),
    [
        *[(2, 64, "F16"), (3, 32, "BF16"), (4, 64, "BF16"), (5, 128, "F16"), (6, 64, "F32")],
        *[(8, 64, "BF16"), ("fp8", 128, "F32"), ("fp8", 32, "BF16")],
    ],
)
def test_affine_and_fp8_groups_lose_nothing(bits, group, scale_encoding, isa, monkeypatch):
    monkeypatch.setenv("NYBBLE_ISA", isa)
    n_out, n_in = 40, 640
    matrix, dense = affine_matrix(
        np.random.default_rng(0), bits, n_out, n_in, group, scale_encoding
    )
    np.testing.assert_array_equal(product(matrix, identity(n_in)), dense)
    assert_int8_products_match(matrix.rows(2, n_out), dense[2:])


@pytest.mark.parametrize("encoding", BLOCKS)
def test_a_matrix_takes_at_most_a_tenth_more_than_in_its_file(encoding):
    n_in = 768 if BLOCKS[encoding].n_weights > 64 else 704
    matrix, _ = encoded_matrix(np.random.default_rng(0), encoding, 32, n_in)
    out = Buffer("out", n_in)
    storage = choose_storage(Plan((Embed(matrix, out),), out), "none")[matrix]
    n_scale_bytes = 0 if matrix.row_scales is None else matrix.row_scales.nbytes
    assert storage.n_bytes + n_scale_bytes <= 1.1 * matrix.n_bytes


@pytest.mark.parametrize(
    ("encoding", "place"),
    [("IQ3_S", 1), ("IQ1_M", slice(53, 56)), ("Q1_0", 1), ("TQ1_0", 53), ("F8_E4M3", 0)],
)
def test_a_nan_in_a_block_is_named(encoding, place):
    matrix, _ = encoded_matrix(np.random.default_rng(0), encoding, 40, 256)
    matrix.blocks[35, -1, place] = 0xFF
    with pytest.raises(NybbleError, match="'weight' holds a weight or scale that is NaN"):
        product(identity(256), matrix)


# Each bound is a little over the error of the best uniform grid for normal values (Max, 1960), or
# of NF4 with blocks of 64.
@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize(
    ("quant", "bound"),
    {"int6": 0.032, "int5": 0.06, "int4": 0.11, "nf4": 0.1, "int3": 0.2, "int2": 0.35}.items(),
)
def test_quantizing_on_load_is_as_close_as_its_bits_allow(quant, bound, isa, monkeypatch):
    monkeypatch.setenv("NYBBLE_ISA", isa)
    values = random_floats(70, 200)
    results = []
    for activations in ("float", "int8"):
        result = product(identity(200), tensor("F32", values, 200), quant, activations, inner=True)
        assert bound / 2 < (result - values.T).std() < bound
        results.append(result)
    assert np.abs(results[0] - results[1]).max() < (0.02 if quant == "nf4" else 1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e6])
def test_a_weight_that_cannot_be_quantized_is_named(bad):
    values = np.ones((40, 64), np.float32)
    values[35, 50] = bad
    with pytest.raises(NybbleError, match="'weight' holds a weight or scale that is NaN, infinite"):
        product(identity(64), tensor("F32", values, 64), quant="int8")


def test_weights_beyond_free_memory_run_from_a_file_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(weights, "available_memory", lambda: 1000)
    monkeypatch.setattr(reporting, "_said", set())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    values = random_floats(40, 64)
    np.testing.assert_array_equal(product(tensor("F32", values, 64), identity(64)), values)
    assert "are free" in caplog.text
    assert "fewer bits" in caplog.text
    assert list((tmp_path / "nybble").iterdir()) == []


def test_a_kernel_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("NYBBLE_ISA", "altivec")
    with pytest.raises(NybbleError, match=r"'altivec'.*portable"):
        product(identity(8), identity(8))
