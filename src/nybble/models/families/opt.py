"""OPT. The 350M model alone has its norms after the sums, and a narrow embedding."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models import settings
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
    embedding="model.decoder.embed_tokens",
    positions="model.decoder.embed_positions",
    final_norm="model.decoder.final_layer_norm",
    head="lm_head",
    layer="model.decoder.layers.{}.",
    attention_norm="self_attn_layer_norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.out_proj",
    ffn_norm="final_layer_norm",
    up="fc1",
    down="fc2",
    optional_prefix="model.",
    first_position_row=2,
    ignored=("decoder.version",),
)


def from_config(config: Fields) -> Spec:
    width = config.integer("hidden_size", most=MAX_WIDTH)
    embedding_width = config.integer("word_embed_proj_dim", width, most=MAX_WIDTH)
    n_heads = config.integer("num_attention_heads", most=MAX_HEADS)
    n_positions = config.integer("max_position_embeddings", 2048, most=MAX_CONTEXT)
    norms_first = config.flag("do_layer_norm_before", True)
    config.expect({"layer_norm_elementwise_affine": True, "_remove_final_layer_norm": False})
    names = NAMES if norms_first else replace(NAMES, final_norm=None)
    if embedding_width != width:
        names = replace(names, widen="model.decoder.project_in", narrow="model.decoder.project_out")
    return Spec(
        architecture="opt",
        names=names,
        n_layers=config.integer("num_hidden_layers", most=MAX_LAYERS),
        width=width,
        embedding_width=embedding_width if names.widen else None,
        ffn_width=config.integer("ffn_dim", most=MAX_WIDTH),
        n_heads=n_heads,
        n_kv_heads=n_heads,
        head_size=settings.divide_width(config, "num_attention_heads", width, n_heads),
        n_vocab=config.integer("vocab_size", most=MAX_VOCAB),
        context=n_positions,
        max_context=n_positions,
        wiring="pre" if norms_first else "post",
        norm="layer",
        norm_epsilon=1e-5,
        norm_bias=True,
        activation=settings.read_activation(config, "activation_function", "relu"),
        biases=ATTENTION_ROLES | FFN_ROLES if config.flag("enable_bias", True) else frozenset(),
        tied_head=config.flag("tie_word_embeddings", True),
    )
