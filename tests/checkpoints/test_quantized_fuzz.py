"""Damage to shapes, types, indices and settings ends in a NybbleError or in the right matrix."""

import copy
import json

import numpy as np
import pytest
from support.quantized import dequantize, write_tensors
from support.quantized_cases import CASES

from nybble import NybbleError
from nybble.checkpoints.quantized import choose_reader, join_layers
from nybble.checkpoints.shards import read_shards

SHAPE = (64, 160)  # no part is square, so a transposed one shows
STATE = "weight.quant_state.bitsandbytes__nf4"
ODD_VALUES = [None, 0, -1, -2, 5, 2**31, 2**70, 0.5, float("nan"), "", "x", [], [1], {}, {"a": 1}]
FUZZED = [
    *("awq-gemm", "awq-gemv", "awq-old-gemv", "gptq-2", "gptq-3-order", "gptq-4-order"),
    *("gptq-48", "w4a16-zeros", "w4a16-order", "w8a16-bytes", "nf4", "nf4-double"),
]
# Another valid value under these keys, or none, describes another valid model.
MEANING = {"meta", "quantizer", "checkpoint_format", "nested_offset"}


def pick(rng, items):
    items = list(items)
    return items[rng.integers(len(items))]


def damage_tensor(rng, parts):
    name = pick(rng, parts)
    array = parts[name]
    axis = rng.integers(array.ndim)
    size = array.shape[axis]
    match rng.integers(7):
        case 0:
            del parts[name]
        case 1:
            parts[name] = array.take(range(pick(rng, [0, size // 2, size - 1])), axis)
        case 2:
            parts[name] = array.take(range(pick(rng, [size + 1, 2 * size])), axis, mode="wrap")
        case 3:
            parts[name] = pick(rng, [array.T, array.ravel(), array[None], array.ravel()[0]])
        case 4:
            kinds = ["int64", "uint8"] if array.dtype.str[1:] in ("f2", "f4", "u2") else ["float32"]
            parts[name] = np.zeros(array.shape, pick(rng, kinds))
        case _ if name.endswith(("g_idx", "shape")):
            parts[name] = array.copy()
            parts[name][rng.integers(size)] = pick(rng, [-1, 1000, 2**31 - 1, -(2**31)])
        case _ if name == STATE:
            state = json.loads(array.tobytes())
            damage_settings(rng, state)
            parts[name] = np.frombuffer(json.dumps(state).encode(), "uint8")


def damage_settings(rng, settings):
    key = pick(rng, [key for key in settings if key not in MEANING])
    if isinstance(settings[key], dict) and rng.random() < 0.8:
        damage_settings(rng, settings[key])
    else:
        settings[key] = pick(rng, ODD_VALUES)


@pytest.mark.parametrize("case", FUZZED)
def test_damage_is_refused_or_harmless(tmp_path, case):
    packer, sound_settings, *_ = CASES[case]
    rng = np.random.default_rng(FUZZED.index(case))
    sound_parts, expected = packer(rng, *SHAPE)
    n_refused = 0
    for trial in range(120):
        parts, settings = dict(sound_parts), copy.deepcopy(sound_settings)
        if trial % 3:
            damage_tensor(rng, parts)
        else:
            damage_settings(rng, settings)
        path = tmp_path / f"{trial}.safetensors"
        write_tensors(path, {f"layer.{part}": array for part, array in parts.items()})
        try:
            reader = choose_reader(tmp_path, {"quantization_config": settings})
            tensors = join_layers(tmp_path, reader, read_shards([path]))
            matrix = tensors.get("layer.weight")
            found = dequantize(matrix) if matrix and matrix.grouped else None
        except NybbleError:
            n_refused += 1
            continue
        # The model refuses a matrix that is missing or misshapen, and tensors that are left over.
        if found is not None and found.shape == SHAPE and len(tensors) == 1:
            shapes = {part: (array.dtype, array.shape) for part, array in parts.items()}
            assert np.array_equal(found, expected), (trial, settings, shapes)
    assert n_refused > 40
