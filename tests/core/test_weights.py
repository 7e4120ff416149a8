"""The core's reading of each encoding, against the gguf package."""

import gguf
import numpy as np
import pytest

from nybble import NybbleError, reporting
from nybble.backends.cpu import CpuBackend, available_isas, weights
from nybble.checkpoints.tensor import BLOCKS, Tensor
from nybble.models.plan import Buffer, Embed, KeepWanted, Linear, Plan, Projection

SCALE_OFFSETS = {"Q8_0": [0], "Q5_0": [0], "Q4_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}


def tensor(encoding, data, n_in):
    blocks = data.view(np.uint8).reshape(len(data), -1, BLOCKS[encoding].n_bytes)
    return Tensor("weight", encoding, (len(data), n_in), blocks, lambda: None)


def random_rows(encoding, n_out, n_in):
    rng = np.random.default_rng(0)
    if encoding not in SCALE_OFFSETS:
        values = rng.standard_normal((n_out, n_in), dtype=np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[encoding])
    block = BLOCKS[encoding]
    blocks = rng.integers(0, 256, (n_out, n_in // block.n_weights, block.n_bytes), dtype=np.uint8)
    for offset in SCALE_OFFSETS[encoding]:
        scales = rng.standard_normal((*blocks.shape[:2], 1)) * 1e-3  # some are subnormal
        blocks[..., offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(n_out, -1)


def product(table, matrix, *, quant="none", activations="float"):
    """table @ matrix.T, through a Plan."""
    source, out = Buffer("source", table.shape[1]), Buffer("out", matrix.shape[0])
    operations = (
        Embed(table, source),
        KeepWanted((source,)),
        Linear(source, (Projection(matrix, out),)),
    )
    backend = CpuBackend(Plan(operations, out), quant=quant, activations=activations, threads=2)
    n_rows = table.shape[0]
    pages = [backend.allocate_page() for _ in range(0, n_rows, backend.page_tokens)]
    result = np.empty((n_rows, out.width), np.float32)
    assert backend.step([(list(range(n_rows)), 0, pages, n_rows)], result, lambda: False)
    return result


def identity(size):
    return tensor("F32", np.eye(size, dtype=np.float32), size)


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("encoding", BLOCKS)
def test_repacking_loses_nothing(encoding, isa, monkeypatch):
    monkeypatch.setenv("NYBBLE_ISA", isa)
    monkeypatch.setattr(weights, "_SLICE_BYTES", 1)  # a strip at a time
    rows = random_rows(encoding, 81, 256)
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[encoding])
    matrix = tensor(encoding, rows, 256)
    np.testing.assert_array_equal(product(matrix, identity(256)), expected)
    np.testing.assert_array_equal(product(identity(256), matrix), expected.T)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e6])
def test_a_weight_that_cannot_be_quantized_is_named(bad):
    values = np.ones((40, 64), np.float32)
    values[35, 50] = bad
    with pytest.raises(NybbleError, match="'weight' holds a weight that is NaN, infinite or above"):
        product(identity(64), tensor("F32", values, 64), quant="int8")


def test_weights_beyond_free_memory_run_from_a_file_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(weights, "available_memory", lambda: 1000)
    monkeypatch.setattr(reporting, "_said", set())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    values = random_rows("F32", 40, 64)
    np.testing.assert_array_equal(product(tensor("F32", values, 64), identity(64)), values)
    assert "are free" in caplog.text
    assert "fewer bits" in caplog.text
    assert list((tmp_path / "nybble").iterdir()) == []


def test_a_kernel_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("NYBBLE_ISA", "altivec")
    with pytest.raises(NybbleError, match=r"'altivec'.*portable"):
        product(identity(8), identity(8))
