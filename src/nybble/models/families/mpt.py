"""MPT: ALiBi in place of positions, and no biases."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models import gguf, settings
from nybble.models.spec import (
    MAX_CONTEXT,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCAB,
    MAX_WIDTH,
    Spec,
    TensorNames,
)

NAMES = TensorNames(
    embedding="transformer.wte",
    final_norm="transformer.norm_f",
    head="lm_head",
    layer="transformer.blocks.{}.",
    attention_norm="norm_1",
    qkv="attn.Wqkv",
    attention_out="attn.out_proj",
    ffn_norm="norm_2",
    up="ffn.up_proj",
    down="ffn.down_proj",
    activation_scales="ffn.act.scales",
    optional_prefix="transformer.",
)
_NEUTRAL_ATTENTION = {
    "alibi": True,
    "attn_type": "multihead_attention",
    "prefix_lm": False,
    "qk_gn": False,
    "qk_ln": False,
    "rope": False,
    "sliding_window_size": -1,
}


def from_config(config: Fields) -> Spec:
    attention = config.section("attn_config")
    attention.expect({**_NEUTRAL_ATTENTION, "attn_logit_softcapping": None})
    config.section("ffn_config").expect({"ffn_type": "mptmlp", "ffn_act_fn": None})
    config.expect({"no_bias": True, "block_overrides": None})
    config.choice("norm_type", ("low_precision_layernorm", "layernorm"), "layernorm")
    width = config.integer("d_model", most=MAX_WIDTH)
    n_heads = config.integer("n_heads", most=MAX_HEADS)
    return Spec(
        architecture="mpt",
        names=NAMES,
        n_layers=config.integer("n_layers", most=MAX_LAYERS),
        width=width,
        ffn_width=width * config.integer("expansion_ratio", 4, most=max(4, MAX_WIDTH // width)),
        n_heads=n_heads,
        n_kv_heads=n_heads,
        head_size=settings.divide_width(config, "n_heads", width, n_heads),
        n_vocab=config.integer("vocab_size", most=MAX_VOCAB),
        context=config.integer("max_seq_len", 2048, most=MAX_CONTEXT),
        norm="layer",
        norm_epsilon=settings.read_epsilon(config, "layer_norm_epsilon", 1e-5),
        activation="gelu",
        alibi=attention.number("alibi_bias_max", 8, least=1, most=100),
        qkv_clip=settings.read_optional(attention, "clip_qkv"),
        score_scale=settings.read_optional(attention, "softmax_scale"),
        tied_head=config.flag("tie_word_embeddings", True),
    )


def from_gguf(metadata: Fields, tensors: gguf.Tensors) -> Spec:
    spec = gguf.read_spec(metadata, tensors, "mpt", "layer")
    return replace(
        spec,
        names=replace(spec.names, gate=None, activation_scales=NAMES.activation_scales),
        activation="gelu",
        alibi=metadata.number("attention.max_alibi_bias", least=1, most=100),
        qkv_clip=settings.read_optional(metadata, "attention.clamp_kqv"),
    )
