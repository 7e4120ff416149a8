"""RoPE and its scalings, and their settings in config.json."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nybble.checkpoints.fields import Fields
from nybble.models import frequencies
from nybble.models.limits import MAX_CONTEXT
from nybble.models.operations import Vector

MIN_FACTOR, MAX_FACTOR = 1e-3, 1e6

_DEFAULT_THETA = 10000.0
# "su" is an older name of "longrope".
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "proportional", "longrope", "su")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# transformers passes over the settings of one scaling under another. The sections of multimodal
# RoPE all get the same position from text, so they change nothing either.
_HARMLESS_KEYS = (
    *("type", "finetuned", _ORIGINAL_LENGTH, "factor", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("truncate", "mrope_section", "mrope_interleaved"),
)


@dataclass(frozen=True)
class DynamicRopeScaling:
    """A RoPE scaling that depends on the length. It is chosen once, from the context."""

    unscaled_length: int
    frequencies: Callable[[int], Vector] = field(compare=False)  # for a longer context


class Ramp(NamedTuple):
    """The settings of YaRN, apart from its factor."""

    length: int
    turns: tuple[float, float]  # beta_fast and beta_slow
    truncate: bool


@dataclass(frozen=True)
class RopeSpec:
    kind: str  # the scaling, for display
    theta: float
    frequencies: tuple[float, ...]  # float32 values, one for each rotated pair
    adjacent: bool = False
    magnitude: float = 1.0
    dynamic: DynamicRopeScaling | None = None
    reach: int = 0  # the length that the scaling is meant for, if it states one
    # A linear scaling or YaRN got the frequencies from these, which a writer of files needs.
    factor: float = field(default=1.0, compare=False)
    ramp: Ramp | None = field(default=None, compare=False)


def plain_rope(theta: float, size: int, *, adjacent: bool = False) -> RopeSpec:
    """Without scaling, over the first `size` dimensions of a head."""
    return RopeSpec("default", theta, tuple(frequencies.plain(theta, size).tolist()), adjacent)


def read_theta(fields: Fields, key: str, default: float | None = _DEFAULT_THETA) -> float:
    return fields.number(key, default, least=1.001, most=1e15)


def rope_from_config(
    config: Fields, size: int, context: int, *, may_be_partial: bool = False
) -> RopeSpec:
    """transformers 4 writes rope_theta and rope_scaling; 5 puts both in rope_parameters."""
    section, newer = config.section("rope_scaling"), config.section("rope_parameters")
    if not section.values:
        section = newer
    elif not newer.values.items() <= (config.values | section.values).items():
        raise config.invalid("rope_parameters", "in agreement with rope_scaling, or left out")
    if may_be_partial:
        key = "partial_rotary_factor"
        outer_share = config.number(key, 1, least=0, most=1)
        size = int(size * section.number(key, outer_share, least=0, most=1))
        if size == 0 or size % 2:
            holder = section if key in section else config
            raise holder.invalid(key, "a share of the head that holds whole pairs")
    return rope_from_section(section, config, "rope_theta", size, context)


def ropes_by_window(
    config: Fields, size: int, context: int, local_theta_key: str
) -> tuple[RopeSpec, RopeSpec]:
    """Of the layers without a window, and of those with one. rope_scaling is for the first."""
    ropes = config.section("rope_parameters")
    full, sliding = ropes.section("full_attention"), ropes.section("sliding_attention")
    ropes.refuse_unread()
    if full.values:
        config.expect({"rope_scaling": None})
    else:
        full = config.section("rope_scaling")
    return (
        rope_from_section(full, config, "rope_theta", size, context),
        rope_from_section(sliding, config, local_theta_key, size, context),
    )


def rope_from_section(
    section: Fields, config: Fields, theta_key: str, size: int, context: int
) -> RopeSpec:
    """`theta_key` is where `config` has the theta if the section does not."""
    holder, key = (section, "rope_theta") if "rope_theta" in section else (config, theta_key)
    rope = plain_rope(read_theta(holder, key), size)
    kind = section.choice("rope_type" if "rope_type" in section else "type", _KINDS, "default")
    if kind == "yarn" and "short_factor" in section:  # as in the first configs of Phi-3
        kind = "longrope"
    if kind == "linear":
        factor = read_factor(section, "factor")
        rope = replace(divided(rope, kind, factor), factor=factor)
    elif kind == "dynamic":
        rope = _dynamic(rope, section, context)
    elif kind == "proportional":
        share = section.number("partial_rotary_factor", 1, least=0, most=1)
        rope = proportional(
            divided(rope, kind, read_factor(section, "factor", 1)), int(share * size // 2)
        )
    elif kind != "default":
        holder = config if _ORIGINAL_LENGTH in config else section
        length = holder.integer(_ORIGINAL_LENGTH, context, least=2, most=MAX_CONTEXT)
        scale = {"llama3": _llama3, "yarn": _yarn, "longrope": _longrope, "su": _longrope}[kind]
        rope = scale(rope, section, length, context)
    section.expect({"partial_rotary_factor": 1, "extrapolation_factor": 1})
    section.refuse_unread(_HARMLESS_KEYS)
    return rope


def read_factor(fields: Fields, key: str, default: float | None = None) -> float:
    return fields.number(key, default, least=MIN_FACTOR, most=MAX_FACTOR)


def _vector(rope: RopeSpec) -> Vector:
    return np.array(rope.frequencies, np.float32)


def _changed(rope: RopeSpec, kind: str, values: Vector) -> RopeSpec:
    return replace(rope, kind=kind, frequencies=tuple(values.tolist()))


def divided(rope: RopeSpec, kind: str, divisors: float | Vector) -> RopeSpec:
    return _changed(rope, kind, np.divide(_vector(rope), divisors, dtype=np.float32))


def proportional(rope: RopeSpec, n_turning: int) -> RopeSpec:
    """Only the first pairs turn, but they lie and turn as if the whole head did."""
    values = _vector(rope)
    values[n_turning:] = 0
    return _changed(rope, "proportional", values)


def _dynamic(rope: RopeSpec, section: Fields, context: int) -> RopeSpec:
    factor, size = read_factor(section, "factor"), 2 * len(rope.frequencies)
    dynamic = DynamicRopeScaling(
        context, lambda n: frequencies.ntk(rope.theta, size, factor * n / context - (factor - 1))
    )
    return replace(rope, kind="dynamic", dynamic=dynamic, reach=int(context * factor))


def _llama3(rope: RopeSpec, section: Fields, length: int, _context: int) -> RopeSpec:
    factor = read_factor(section, "factor")
    low, high = read_factor(section, "low_freq_factor"), read_factor(section, "high_freq_factor")
    if high <= low:
        raise section.invalid("high_freq_factor", "above low_freq_factor")
    return _changed(rope, "llama3", frequencies.llama3(_vector(rope), factor, low, high, length))


def _yarn(rope: RopeSpec, section: Fields, length: int, context: int) -> RopeSpec:
    factor = read_factor(section, "factor", context / length)
    rope = ramped(rope, section, "", factor, length)
    magnitude = rope.magnitude
    above, below = (section.number(k, 0, least=0, most=100) for k in ("mscale", "mscale_all_dim"))
    if above and below:
        magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
    # YaRN's own code multiplies by attn_factor. transformers does not know that key.
    magnitude *= read_factor(section, "attn_factor", 1)
    return replace(rope, magnitude=read_factor(section, "attention_factor", magnitude))


def ramped(rope: RopeSpec, fields: Fields, prefix: str, factor: float, length: int) -> RopeSpec:
    """YaRN, with its usual magnitude."""
    turns = (
        read_factor(fields, f"{prefix}beta_fast", 32),
        read_factor(fields, f"{prefix}beta_slow", 1),
    )
    truncate = fields.flag(f"{prefix}truncate", True)
    values = frequencies.yarn(_vector(rope), rope.theta, factor, turns, length, truncate=truncate)
    rope = replace(
        _changed(rope, "yarn", values), factor=factor, ramp=Ramp(length, turns, truncate)
    )
    return replace(rope, magnitude=yarn_magnitude(factor), reach=int(length * factor))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _longrope(rope: RopeSpec, section: Fields, length: int, context: int) -> RopeSpec:
    n_pairs = len(rope.frequencies)
    short, long = (
        np.array(section.numbers(key, n_pairs, least=MIN_FACTOR, most=MAX_FACTOR), np.float32)
        for key in ("short_factor", "long_factor")
    )
    factor = read_factor(section, "factor", max(1, context / length))
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(length))
    magnitude = read_factor(section, "attention_factor", magnitude)
    return short_or_long(rope, short, long, length, magnitude)


def short_or_long(
    rope: RopeSpec, short: Vector, long: Vector, length: int, magnitude: float
) -> RopeSpec:
    dynamic = DynamicRopeScaling(length, lambda _: _vector(rope) / long)
    return replace(divided(rope, "longrope", short), magnitude=magnitude, dynamic=dynamic)
