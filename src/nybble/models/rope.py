"""Rotary frequencies. They are rounded to float32 at the same steps as in transformers."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nybble.checkpoints.fields import Fields
from nybble.checkpoints.tensor import Tensor
from nybble.errors import CheckpointError
from nybble.models.plan import Vector
from nybble.models.spec import MAX_CONTEXT, RopeSpec

GGUF_DIVISORS = "rope_freqs.weight"

_DEFAULT_THETA = 10000.0
_MIN_FACTOR, _MAX_FACTOR = 1e-3, 1e6


def rope_from_config(config: Fields, head_size: int, context: int) -> RopeSpec:
    """transformers 4 writes rope_theta and rope_scaling; 5 puts both in rope_parameters."""
    rope, newer = config.section("rope_scaling"), config.section("rope_parameters")
    if not rope.values:
        rope = newer
    elif not newer.values.items() <= (config.values | rope.values).items():
        raise config.invalid("rope_parameters", "in agreement with rope_scaling, or left out")
    theta = _read_theta(rope if "rope_theta" in rope else config, "rope_theta")
    kind_key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.choice(kind_key, ("default", "linear", "llama3"), "default")

    frequencies = _plain(theta, head_size)
    length_key = "original_max_position_embeddings"
    if kind == "linear":
        frequencies /= np.float32(_read_factor(rope, "factor"))
    elif kind == "llama3":
        holder = config if length_key in config else rope
        length = holder.integer(length_key, context, most=MAX_CONTEXT)
        frequencies = _llama3(frequencies, rope, length)
    rope.expect({"partial_rotary_factor": 1})
    rope.refuse_unread(harmless=("type", length_key))
    return RopeSpec(kind, theta, tuple(frequencies.tolist()), adjacent=False)


def rope_from_gguf(
    metadata: Fields, tensors: Mapping[str, Tensor], head_size: int, *, adjacent: bool
) -> RopeSpec:
    """Llama 3's scaling is stored as a tensor of divisors. A factor of 0 means none."""
    metadata.expect({"rope.dimension_count": head_size, "rope.scaling.attn_factor": 1})
    theta = _read_theta(metadata, "rope.freq_base")
    frequencies, kind = _plain(theta, head_size), "default"

    is_scaled = metadata.choice("rope.scaling.type", ("none", "linear"), "linear") == "linear"
    older_factor = metadata.number("rope.scale_linear", 0, least=0, most=_MAX_FACTOR)
    factor = metadata.number("rope.scaling.factor", older_factor, least=0, most=_MAX_FACTOR)
    if is_scaled and factor not in (0, 1):
        key = "rope.scaling.factor" if "rope.scaling.factor" in metadata else "rope.scale_linear"
        frequencies, kind = frequencies / np.float32(_read_factor(metadata, key)), "linear"

    if tensor := tensors.get(GGUF_DIVISORS):
        divisors = tensor.to_float32() if tensor.shape == frequencies.shape else None
        if divisors is None or not ((divisors >= _MIN_FACTOR) & (divisors <= _MAX_FACTOR)).all():
            raise CheckpointError(
                f"{metadata.origin}: {GGUF_DIVISORS} must hold {len(frequencies)} numbers from "
                f"{_MIN_FACTOR:g} to {_MAX_FACTOR:g}. Download or convert the model again."
            )
        frequencies, kind = frequencies / divisors, "llama3"
    return RopeSpec(kind, theta, tuple(frequencies.tolist()), adjacent)


def _read_theta(fields: Fields, key: str) -> float:
    return fields.number(key, _DEFAULT_THETA, least=1, most=1e15)


def _read_factor(fields: Fields, key: str) -> float:
    return fields.number(key, least=_MIN_FACTOR, most=_MAX_FACTOR)


def _plain(theta: float, head_size: int) -> Vector:
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    # numpy's float32 power depends on the CPU; rounding the float64 one does not.
    powers = float(np.float32(theta)) ** exponents.astype(np.float64)
    return np.reciprocal(powers.astype(np.float32))


def _llama3(frequencies: Vector, rope: Fields, original_length: int) -> Vector:
    """Slow the waves that turn fewer than `low` times in the original length.

    Those that turn more than `high` times are kept, and those between are blended.
    """
    factor = np.float32(_read_factor(rope, "factor"))
    low, high = _read_factor(rope, "low_freq_factor"), _read_factor(rope, "high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    wavelengths = np.reciprocal(frequencies) * np.float32(2 * math.pi)
    turns = np.reciprocal(wavelengths) * np.float32(original_length)
    kept = np.clip((turns - np.float32(low)) / np.float32(high - low), 0, 1)
    blended: Vector = (np.float32(1) - kept) * frequencies / factor + kept * frequencies
    return blended
