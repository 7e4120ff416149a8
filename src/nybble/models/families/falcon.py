"""Falcon: attention and the FFN side by side, behind one norm (7B) or two (40B)."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models import gguf, settings
from nybble.models.rope import rope_from_config
from nybble.models.spec import (
    ATTENTION_ROLES,
    FFN_ROLES,
    MAX_CONTEXT,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCAB,
    MAX_WIDTH,
    Spec,
    TensorNames,
)

NAMES = TensorNames(
    embedding="transformer.word_embeddings",
    final_norm="transformer.ln_f",
    head="lm_head",
    layer="transformer.h.{}.",
    attention_norm="input_layernorm",
    qkv="self_attention.query_key_value",
    attention_out="self_attention.dense",
    ffn_norm=None,
    up="mlp.dense_h_to_4h",
    down="mlp.dense_4h_to_h",
    activation_scales="mlp.act.scales",
    optional_prefix="transformer.",
    qkv_by_group=True,
)


def from_config(config: Fields) -> Spec:
    is_grouped = config.flag("new_decoder_architecture", False)
    return _read(config, "num_hidden_layers", "num_attention_heads", "num_kv_heads", is_grouped)


def from_old_config(config: Fields) -> Spec:
    """As first published, under the name RefinedWeb."""
    return _read(config, "n_layer", "n_head", "n_head_kv", "n_head_kv" in config)


def from_gguf(metadata: Fields, tensors: gguf.Tensors) -> Spec:
    spec = gguf.read_rotary_spec(metadata, tensors, "falcon", "layer")
    names = replace(spec.names, gate=None, ffn_norm=None)
    if "blk.0.attn_norm_2.weight" in tensors:
        names = replace(names, attention_norm="attn_norm_2", ffn_norm="attn_norm")
    return replace(spec, names=names, wiring="parallel", activation="gelu")


def _read(config: Fields, layers_key: str, heads_key: str, kv_key: str, is_grouped: bool) -> Spec:
    width = config.integer("hidden_size", most=MAX_WIDTH)
    n_heads = config.integer(heads_key, most=MAX_HEADS)
    if is_grouped:
        config.expect({"parallel_attn": True})
        n_kv_heads = settings.read_kv_heads(config, kv_key, n_heads)
    else:
        config.expect({"num_ln_in_parallel_attn": 1})
        n_kv_heads = 1 if config.flag("multi_query", True) else n_heads
    is_parallel = config.flag("parallel_attn", True)
    names = NAMES if is_parallel else replace(NAMES, ffn_norm="post_attention_layernorm")
    if is_grouped and config.integer("num_ln_in_parallel_attn", 2, most=2) == 2:
        names = replace(NAMES, attention_norm="ln_attn", ffn_norm="ln_mlp")
    spec = Spec(
        architecture="falcon",
        names=names,
        n_layers=config.integer(layers_key, most=MAX_LAYERS),
        width=width,
        ffn_width=config.integer("ffn_hidden_size", 4 * width, most=MAX_WIDTH),
        n_heads=n_heads,
        n_kv_heads=n_kv_heads,
        head_size=settings.read_head_size(config, "head_dim", heads_key, width, n_heads),
        n_vocab=config.integer("vocab_size", most=MAX_VOCAB),
        context=config.integer("max_position_embeddings", 2048, most=MAX_CONTEXT),
        wiring="parallel" if is_parallel else "pre",
        norm="layer",
        norm_epsilon=settings.read_epsilon(config, "layer_norm_epsilon", 1e-5),
        norm_bias=True,
        activation=settings.read_activation(config, "activation", "gelu"),
        biases=ATTENTION_ROLES | FFN_ROLES if config.flag("bias", False) else frozenset(),
        tied_head=config.flag("tie_word_embeddings", True),
    )
    return replace(spec, rope=rope_from_config(config, spec))
