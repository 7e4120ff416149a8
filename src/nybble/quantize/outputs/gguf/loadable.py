"""What nybble would read from a GGUF file, but llama.cpp would refuse or run otherwise."""

from __future__ import annotations

from collections.abc import Iterator

from nybble.models.blocks.attention import ATTENTION_ROLES, QKV_ROLES, Attention
from nybble.models.blocks.base import ModelBlock
from nybble.models.blocks.delta_net import GatedDeltaNet
from nybble.models.blocks.feed_forward import FeedForward
from nybble.models.blocks.latent_attention import LatentAttention
from nybble.models.blocks.mamba2 import Mamba2
from nybble.models.blocks.mixture import Mixture
from nybble.models.blocks.ngram_embedding import NgramEmbedding
from nybble.models.blocks.per_layer_inputs import PerLayerGate
from nybble.models.blocks.short_convolution import ShortConvolution
from nybble.models.spec import Spec
from nybble.quantize.outputs.gguf.pooling import unwritable_pooling
from nybble.quantize.source import Part, Source

_WITH_BIASES = (
    *("bert", "gpt-oss", "gpt2", "granite", "granitehybrid", "granitemoe", "llama", "mistral3"),
    *("nemotron_h", "nemotron_h_moe"),
)
_HEADS_FILL_WIDTH = (
    *("bert", "chatglm", "falcon", "gpt2", "lfm2", "lfm2moe", "modern-bert", "mpt", "nomic-bert"),
    *("olmo2", "phi3", "qwen", "qwen2", "qwen2moe"),
)
_ALWAYS_TIED = ("gemma", "gemma2")
_NEVER_TIED = (
    *("gpt-oss", "inkling2", "inkling2_loop", "muse-glimmer", "olmo2", "qwen", "qwen2moe"),
)
_OTHER_BIASES = "biases beyond those of Q, K and V"


def unloadable_trait(source: Source, architecture: str) -> str | None:
    spec, has_head = source.spec, Part(None, "head") in source.matrices
    if architecture in (_ALWAYS_TIED if has_head else _NEVER_TIED):
        return f"tie_word_embeddings of {str(not has_head).lower()}"
    if spec.pooler and (trait := unwritable_pooling(spec.pooler, architecture)):
        return trait
    if any(norm.has_bias for norm in spec.head.norms().values()) and architecture == "modern-bert":
        return "norm_bias"
    if not (attentions := spec.blocks(Attention)):
        return "a model without attention"
    if architecture in ("qwen3moe", "qwen4exp") and not spec.blocks(Mixture):
        return "a model without any experts"
    if architecture == "lfm3" and not any(each.window for each in attentions):
        return "a model without a sliding window"
    traits = (t for block in spec.blocks(ModelBlock) for t in _traits(block, spec, architecture))  # type: ignore[type-abstract]
    return next(traits, None)


def _traits(block: ModelBlock, spec: Spec, architecture: str) -> Iterator[str]:
    match block:
        case Attention():
            yield from _attention_traits(block, spec, architecture)
        case FeedForward() if block.biases and architecture not in _WITH_BIASES:
            yield _OTHER_BIASES
        case Mixture() if block.sigmoid and not block.sigmoid.bias:
            yield "a router without its bias (use_expert_bias)"
        case GatedDeltaNet() if block.key_size != block.value_size:
            yield "a linear_value_head_dim other than linear_key_head_dim"
        case Mamba2() if block.projections_have_biases:
            yield "biases on Mamba's projections"
        case Mamba2() if architecture == "granitehybrid":
            if block.n_heads * block.head_size != 2 * spec.width:
                yield "a mamba_expand other than 2"
        case ShortConvolution() if block.has_biases:
            yield "conv_bias"
        case NgramEmbedding() if block.n_heads * block.head_size != spec.width:
            yield "a ple_embed_dim other than hidden_size"
        case PerLayerGate() if block.inputs.n_rows != spec.n_vocab:
            yield "a vocab_size_per_layer_input other than vocab_size"


def _attention_traits(block: Attention, spec: Spec, architecture: str) -> Iterator[str]:
    if block.biases - QKV_ROLES and architecture not in _WITH_BIASES:
        yield _OTHER_BIASES
    if architecture == "gpt-oss" and block.biases != ATTENTION_ROLES:
        yield "attention without biases"
    if architecture in _HEADS_FILL_WIDTH and block.n_heads * block.head_size != spec.width:
        yield f"a head size of {block.head_size} at a width of {spec.width}"
    if architecture == "lfm3" and not block.output_gate:
        yield "attention without its gate (use_attention_gate)"
    if isinstance(block, LatentAttention) and block.rope and not block.rope.adjacent:
        yield "rope_interleave of false"
    if block.kv_layer is not None:
        # llama.cpp takes the last two layers with KV for one with a window and one without.
        n_own = sum(each.kv_layer is None for each in spec.blocks(Attention))
        if block.kv_layer != n_own - 1 - bool(block.window):
            yield "this choice of layers that share keys and values"
