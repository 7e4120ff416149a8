"""Gemma 3's text model: Gemma 2 with norms on Q and K, and a RoPE for the windowed layers."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models import gguf, settings
from nybble.models.families import gemma2, llama
from nybble.models.rope import plain_rope, read_theta, rope_from_section
from nybble.models.spec import MAX_CONTEXT, MAX_LAYERS, Spec, Window

NAMES = replace(
    gemma2.NAMES,
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    other_prefixes=("language_model.model.", "language_model.", "model.language_model."),
    vision=(
        "vision_tower.",
        "multi_modal_projector.",
        "model.vision_tower.",
        "model.multi_modal_projector.",
    ),
)
_DEFAULTS = {"max_position_embeddings": 131072, "rope_theta": 1e6, "vocab_size": 262208}
_PERIOD = 6  # every sixth layer has no window
_LAYERS_OF_27B = 62


def from_config(config: Fields) -> Spec:
    config.assume({**gemma2.DEFAULTS, **_DEFAULTS})
    spec = gemma2.with_config_traits(llama.without_rope(config), config)
    ropes = config.section("rope_parameters")
    full, sliding = ropes.section("full_attention"), ropes.section("sliding_attention")
    ropes.refuse_unread()
    if full.values:
        config.expect({"rope_scaling": None})
    else:
        full = config.section("rope_scaling")
    size, context = spec.head_size, spec.context
    period = config.integer("sliding_window_pattern", _PERIOD, most=MAX_LAYERS)
    window = settings.read_window(config, spec.n_layers, _windowed(spec, period))
    local_rope = rope_from_section(sliding, config, "rope_local_base_freq", size, context)
    return replace(
        spec,
        architecture="gemma3",
        names=NAMES,
        rope=rope_from_section(full, config, "rope_theta", size, context),
        window=replace(window, rope=local_rope) if window else None,
    )


def from_gguf(metadata: Fields, tensors: gguf.Tensors) -> Spec:
    read_theta(metadata, "rope.freq_base", None)  # a file without it leaves out its scaling too
    spec = gguf.read_rotary_spec(metadata, tensors, "gemma3")
    spec = gemma2.with_gguf_traits(spec, metadata, _LAYERS_OF_27B)
    length = metadata.integer("attention.sliding_window", 0, least=0, most=MAX_CONTEXT)
    local_rope = plain_rope(read_theta(metadata, "rope.freq_base_swa"), spec.head_size)
    return replace(
        spec,
        names=replace(spec.names, head_norms=gguf.HEAD_NORMS, vision=("v.", "mm.")),
        window=Window(length, _windowed(spec, _PERIOD), local_rope) if length else None,
    )


def _windowed(spec: Spec, period: int) -> frozenset[int]:
    return frozenset(index for index in range(spec.n_layers) if (index + 1) % period)
