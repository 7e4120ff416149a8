"""GPT-2."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models import gguf, settings
from nybble.models.spec import (
    ATTENTION_ROLES,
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
    positions="transformer.wpe",
    final_norm="transformer.ln_f",
    head="lm_head",
    layer="transformer.h.{}.",
    attention_norm="ln_1",
    qkv="attn.c_attn",
    attention_out="attn.c_proj",
    ffn_norm="ln_2",
    up="mlp.c_fc",
    down="mlp.c_proj",
    optional_prefix="transformer.",
    transposed=True,
    ignored=(".attn.bias", ".attn.masked_bias"),  # the causal mask
)


def from_config(config: Fields) -> Spec:
    width = config.integer("n_embd", most=MAX_WIDTH)
    n_heads = config.integer("n_head", most=MAX_HEADS)
    n_positions = config.integer("n_positions", 1024, most=MAX_CONTEXT)
    return Spec(
        architecture="gpt2",
        names=NAMES,
        n_layers=config.integer("n_layer", most=MAX_LAYERS),
        width=width,
        ffn_width=config.integer("n_inner", 4 * width, most=MAX_WIDTH),
        n_heads=n_heads,
        n_kv_heads=n_heads,
        head_size=settings.divide_width(config, "n_head", width, n_heads),
        n_vocab=config.integer("vocab_size", most=MAX_VOCAB),
        context=n_positions,
        max_context=n_positions,
        norm="layer",
        norm_epsilon=settings.read_epsilon(config, "layer_norm_epsilon", 1e-5),
        norm_bias=True,
        activation=settings.read_activation(config, "activation_function", "gelu_new"),
        biases=ATTENTION_ROLES | {"up", "down"},
        score_scale=None if config.flag("scale_attn_weights", True) else 1.0,
        tied_head=config.flag("tie_word_embeddings", True),
        float_head_input=True,  # a few channels of the last norm's output dwarf the rest
    )


def from_gguf(metadata: Fields, tensors: gguf.Tensors) -> Spec:
    spec = gguf.read_spec(metadata, tensors, "gpt2", "layer")
    names = replace(spec.names, positions="position_embd", gate=None)
    return replace(
        spec, names=names, max_context=spec.context, activation="gelu_tanh", float_head_input=True
    )
