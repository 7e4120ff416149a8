"""Gemma 2: norms on both sides of each branch, soft caps, and a window on every other layer."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models import gguf, settings
from nybble.models.families import llama
from nybble.models.spec import MAX_CONTEXT, Spec, Window

NAMES = replace(
    llama.NAMES,
    attention_out_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    ffn_out_norm="post_feedforward_layernorm",
    norm_offset=1.0,
)
DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_OWN_DEFAULTS = {
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 8192,
}
_LAYERS_OF_27B = 46


def from_config(config: Fields) -> Spec:
    config.assume({**DEFAULTS, **_OWN_DEFAULTS})
    spec = with_config_traits(llama.from_config(config), config)
    return replace(
        spec,
        window=settings.read_window(config, spec.n_layers, range(0, spec.n_layers, 2)),
        score_cap=settings.read_optional(config, "attn_logit_softcapping"),
    )


def from_gguf(metadata: Fields, tensors: gguf.Tensors) -> Spec:
    spec = gguf.read_rotary_spec(metadata, tensors, "gemma2")
    metadata.assume({"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0})
    length = metadata.integer("attention.sliding_window", 4096, most=MAX_CONTEXT)
    return replace(
        with_gguf_traits(spec, metadata, _LAYERS_OF_27B),
        window=Window(length, frozenset(range(0, spec.n_layers, 2))),
        score_cap=settings.read_optional(metadata, "attn_logit_softcapping"),
    )


def with_config_traits(spec: Spec, config: Fields) -> Spec:
    """Those that Gemma 3 shares."""
    return replace(
        spec,
        architecture="gemma2",
        names=NAMES,
        activation=settings.read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        embedding_factor=spec.width**0.5,
        score_scale=config.number("query_pre_attn_scalar", 256, least=1e-3, most=1e9) ** -0.5,
        logit_cap=settings.read_optional(config, "final_logit_softcapping"),
    )


def with_gguf_traits(spec: Spec, metadata: Fields, layers_of_27b: int) -> Spec:
    """The file lacks the scale of the scores, which is unusual only at 27B. Norms hold their 1."""
    return replace(
        spec,
        names=replace(
            spec.names, attention_out_norm="post_attention_norm", ffn_out_norm="post_ffw_norm"
        ),
        activation="gelu_tanh",
        embedding_factor=spec.width**0.5,
        score_scale=(spec.width / spec.n_heads) ** -0.5 if spec.n_layers == layers_of_27b else None,
        logit_cap=settings.read_optional(metadata, "final_logit_softcapping"),
    )
