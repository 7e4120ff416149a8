"""Phi-3: Llama with fused matrices, a window and LongRoPE."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models import gguf, settings
from nybble.models.families import llama
from nybble.models.rope import rope_from_config
from nybble.models.spec import MAX_CONTEXT, Spec, Window

NAMES = replace(
    llama.NAMES, qkv="self_attn.qkv_proj", gate="mlp.gate_up_proj", up="mlp.gate_up_proj"
)
_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def from_config(config: Fields) -> Spec:
    config.assume(_DEFAULTS)
    spec = llama.without_rope(config)
    return replace(
        spec,
        architecture="phi3",
        names=NAMES,
        rope=rope_from_config(config, spec, may_be_partial=True),
        window=settings.read_window(config, spec.n_layers, range(spec.n_layers)),
    )


def from_gguf(metadata: Fields, tensors: gguf.Tensors) -> Spec:
    spec = gguf.read_rotary_spec(metadata, tensors, "phi3", may_be_partial=True)
    length = metadata.integer("attention.sliding_window", 0, least=0, most=MAX_CONTEXT)
    window = Window(length, frozenset(range(spec.n_layers))) if length else None
    return replace(spec, names=replace(spec.names, gate=spec.names.up), window=window)
