"""Finding what a model would lose as a GGUF file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from math import isclose
from typing import Any

from nybble.models.blocks.attention import Attention
from nybble.models.blocks.normalization import Normalization
from nybble.models.rope import RopeSpec
from nybble.models.spec import Spec
from nybble.quantize.outputs.gguf.pooling import pools_alike

_EXPERTS = "experts in only some layers, or without norm_topk_prob"
_DESCRIPTIONS = {  # by the field's name
    "parallel": "this order of attention and FFN (parallel_attn)",
    "connection": "this order of attention and FFN (parallel_attn)",
    "activation": "the activation {}",
    "score_scale": "this scale of attention scores (query_pre_attn_scalar or the like)",
    "score_cap": "attn_logit_softcapping of {}",
    "logit_cap": "final_logit_softcapping of {}",
    "block": _EXPERTS,
    "renormalize": "this model's norm_topk_prob",
    "shared": "this model's shared expert",
    "window": "this choice of layers with a sliding window",
    "rope": "this choice of layers with RoPE",
}
# These fields say how the tensors are stored, and the file's own tensors settle them.
_ABOUT_TENSORS = (
    *("names", "relative_names", "expansion", "query_key", "query", "expert_factors", "suffixes"),
    *("biases", "tied", "floats_are_transposed", "newest_first", "n_spare_rows"),
    *("first_row", "pooler", "known_context"),
)
_CHOICES = ("activation", "gate_activation", "kind")  # Any other text is a name.
_TOLERANCE = 1e-6  # Keys and divisors are float32.


def lost_trait(spec: Spec, target: Spec) -> str | None:
    """The first way in which `target`, read back from the file's keys, differs from `spec`."""
    for name, value in _differences("", _in_one_spelling(spec), _in_one_spelling(target)):
        if isinstance(value, RopeSpec):
            return f"the settings of this model's RoPE scaling ({value.kind})"
        return _DESCRIPTIONS.get(name, name + " of {}").format(value)
    if spec.pooler and not (target.pooler and pools_alike(spec.pooler, target.pooler, spec.width)):
        return "these modules after the pooling"
    return None


def _in_one_spelling(spec: Spec) -> Spec:
    def respell(attention: Attention) -> Attention:
        window = attention.window if (attention.window or 0) < spec.context else None
        return replace(attention, window=window, score_scale=attention.scale)

    return spec.map_blocks(Attention, respell)


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[tuple[str, object]]:
    """The name and our value of each field that differs, at any depth."""
    if isinstance(ours, RopeSpec) and isinstance(theirs, RopeSpec):
        if any(_differences(name, _rotation(ours), _rotation(theirs))):
            yield name, ours
    elif is_dataclass(ours) and type(ours) is type(theirs):
        keys = [field.name for field in fields(ours) if field.name not in _ABOUT_TENSORS]
        # A norm's other fields are in its stored weights.
        for key in ("epsilon", "kind") if isinstance(ours, Normalization) else keys:
            yield from _differences(key, getattr(ours, key), getattr(theirs, key))
    elif isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        for first, second in zip(ours, theirs, strict=True):
            yield from _differences(name, first, second)
    elif isinstance(ours, float) and isinstance(theirs, float):
        if not isclose(ours, theirs, rel_tol=_TOLERANCE):
            yield name, ours
    elif ours != theirs and (name in _CHOICES or {type(ours), type(theirs)} != {str}):
        yield name, ours


def _rotation(rope: RopeSpec) -> tuple[object, ...]:
    length = rope.dynamic.unscaled_length if rope.dynamic else 0
    beyond = rope.dynamic.frequencies(length + 1).tolist() if rope.dynamic else ()
    return rope.magnitude, length, *rope.frequencies, *beyond
