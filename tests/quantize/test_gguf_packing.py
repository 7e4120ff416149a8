"""Blocks, against the gguf package."""

import gguf
import numpy as np
import pytest

from nybble.quantize.coded import Coded, GridName
from nybble.quantize.outputs.gguf.packing import pack

N_OUT, N_IN = 5, 512
IQ4_TABLE = np.array(gguf.quants.IQ4_NL.kvalues)
# Bits, the code that stands for zero, and the width and range of the small scales.
TYPES = {
    "Q4_0": (4, 8, None),
    "Q5_0": (5, 16, None),
    "Q8_0": (8, 128, None),
    "Q4_1": (4, 0, None),
    "Q5_1": (5, 0, None),
    "IQ4_NL": (4, 0, None),
    "IQ4_XS": (4, 0, (32, -32, 32)),
    "Q2_K": (2, 0, (16, 0, 16)),
    "Q3_K": (3, 4, (16, -32, 32)),
    "Q6_K": (6, 32, (16, -128, 128)),
    "Q4_K": (4, 0, (32, 0, 64)),
    "Q5_K": (5, 0, (32, 0, 64)),
}


@pytest.mark.parametrize("kind", TYPES)
def test_the_gguf_package_reads_the_values_that_were_packed(kind):
    rng, (bits, zero, small), parameters = np.random.default_rng(0), TYPES[kind], {}

    def draw(name):
        if name.startswith("small"):
            values = rng.integers(*small[1:], (N_OUT, N_IN // small[0]), dtype="int8")
        else:  # quarters, so that float32 holds every result exactly
            shape = N_OUT, N_IN // (256 if small else 32)
            values = (rng.integers(-40, 40, shape) / 4).astype("float16")
        parameters[name] = values
        return np.repeat(values.astype("float64"), N_IN // values.shape[1], axis=1)

    codes = rng.integers(0, 2**bits, (N_OUT, N_IN), dtype="uint8")
    levels = IQ4_TABLE[codes] if kind.startswith("IQ4") else codes.astype(int) - zero
    expected = levels * draw("scales") * (draw("small_scales") if small else 1)
    if kind in ("Q4_1", "Q5_1"):
        expected += draw("offsets")
    if kind in ("Q2_K", "Q4_K", "Q5_K"):
        expected -= draw("offsets") * draw("small_offsets")
    coded, rows = Coded(GridName(kind), codes, parameters), np.array([3, 0, 4])
    ggml_type = gguf.GGMLQuantizationType[kind]
    assert np.array_equal(gguf.quants.dequantize(pack(coded), ggml_type), expected)
    assert np.array_equal(gguf.quants.dequantize(pack(coded, rows), ggml_type), expected[rows])
