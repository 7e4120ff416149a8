"""Llama, from config.json and from GGUF."""

from __future__ import annotations

from collections.abc import Mapping

from nybble.checkpoints.fields import Fields
from nybble.checkpoints.tensor import Tensor
from nybble.models import settings
from nybble.models.rope import GGUF_DIVISORS, rope_from_config, rope_from_gguf
from nybble.models.spec import (
    ATTENTION_ROLES,
    FFN_ROLES,
    MAX_CONTEXT,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCAB,
    MAX_WIDTH,
    Role,
    Spec,
    TensorNames,
)

NAMES = TensorNames(
    embedding="model.embed_tokens",
    final_norm="model.norm",
    head="lm_head",
    layer="model.layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    optional_prefix="model.",
    ignored=(".rotary_emb.inv_freq",),
)
_GGUF_ROLES: dict[Role, str] = {
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "attention_out": "attn_output",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
GGUF_NAMES = TensorNames(
    embedding="token_embd",
    final_norm="output_norm",
    head="output",
    layer="blk.{}.",
    attention_norm="attn_norm",
    qkv=(_GGUF_ROLES["query"], _GGUF_ROLES["key"], _GGUF_ROLES["value"]),
    attention_out=_GGUF_ROLES["attention_out"],
    ffn_norm="ffn_norm",
    gate=_GGUF_ROLES["gate"],
    up=_GGUF_ROLES["up"],
    down=_GGUF_ROLES["down"],
    ignored=(GGUF_DIVISORS,),  # already in the Spec's frequencies
)


def from_config(config: Fields) -> Spec:
    width = config.integer("hidden_size", most=MAX_WIDTH)
    n_heads = config.integer("num_attention_heads", most=MAX_HEADS)
    head_size = settings.read_head_size(config, "head_dim", "num_attention_heads", width, n_heads)
    context = config.integer("max_position_embeddings", 2048, most=MAX_CONTEXT)
    attention_biases = ATTENTION_ROLES if config.flag("attention_bias", False) else frozenset()
    ffn_biases = FFN_ROLES if config.flag("mlp_bias", False) else frozenset()
    return Spec(
        architecture="llama",
        names=NAMES,
        n_layers=config.integer("num_hidden_layers", most=MAX_LAYERS),
        width=width,
        ffn_width=config.integer("intermediate_size", most=MAX_WIDTH),
        n_heads=n_heads,
        n_kv_heads=settings.read_kv_heads(config, "num_key_value_heads", n_heads),
        head_size=head_size,
        n_vocab=config.integer("vocab_size", most=MAX_VOCAB),
        context=context,
        norm_epsilon=settings.read_epsilon(config, "rms_norm_eps", 1e-6),
        activation=settings.read_activation(config, "hidden_act", "silu"),
        biases=attention_biases | ffn_biases,
        rope=rope_from_config(config, head_size, context),
        tied_head=config.flag("tie_word_embeddings", False),
    )


def from_gguf(metadata: Fields, tensors: Mapping[str, Tensor]) -> Spec:
    width = metadata.integer("embedding_length", most=MAX_WIDTH)
    n_heads = metadata.integer("attention.head_count", most=MAX_HEADS)
    head_size = settings.read_head_size(
        metadata, "attention.key_length", "attention.head_count", width, n_heads
    )
    metadata.expect({"attention.value_length": head_size})
    embedding = tensors.get("token_embd.weight")  # if it is missing, the builder says so
    return Spec(
        architecture="llama",
        names=GGUF_NAMES,
        n_layers=metadata.integer("block_count", most=MAX_LAYERS),
        width=width,
        ffn_width=metadata.integer("feed_forward_length", most=MAX_WIDTH),
        n_heads=n_heads,
        n_kv_heads=settings.read_kv_heads(metadata, "attention.head_count_kv", n_heads),
        head_size=head_size,
        n_vocab=metadata.integer(
            "vocab_size", embedding.shape[0] if embedding else 1, most=MAX_VOCAB
        ),
        context=metadata.integer("context_length", most=MAX_CONTEXT),
        norm_epsilon=settings.read_epsilon(metadata, "attention.layer_norm_rms_epsilon"),
        biases=frozenset(
            role for role, name in _GGUF_ROLES.items() if f"blk.0.{name}.bias" in tensors
        ),
        # The converter reorders the rows of Q and K so that each rotated pair is adjacent.
        rope=rope_from_gguf(metadata, tensors, head_size, adjacent=True),
        tied_head="output.weight" not in tensors,
    )
