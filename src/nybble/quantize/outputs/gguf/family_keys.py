"""The keys that only some architectures have, or that they state for each layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints.fields import Fields
from nybble.models.blocks.attention import Attention
from nybble.models.blocks.base import Layer
from nybble.models.blocks.block_residual import BlockResidual
from nybble.models.blocks.delta_net import GatedDeltaNet
from nybble.models.blocks.feed_forward import FeedForward
from nybble.models.blocks.hyper_connection import HyperConnection
from nybble.models.blocks.latent_attention import LatentAttention
from nybble.models.blocks.mamba2 import Mamba2
from nybble.models.blocks.mixture import Mixture
from nybble.models.blocks.ngram_embedding import NgramEmbedding
from nybble.models.blocks.per_layer_inputs import PerLayerGate
from nybble.models.blocks.relative_attention import RelativeAttention
from nybble.models.blocks.residual import PreNorm
from nybble.models.blocks.short_convolution import ShortConvolution
from nybble.models.blocks.sparse_attention import SparseAttention
from nybble.models.operations import EmbedNgrams
from nybble.models.spec import Spec
from nybble.models.state import BLOCK_TOKENS
from nybble.quantize.source import Source
from nybble.vision.families.qwen import read_sections

Keys = dict[str, Any]  # without the architecture's name; None leaves a key out

_KV_HEADS, _PATTERN = "attention.head_count_kv", "attention.sliding_window_pattern"


class _Model(NamedTuple):
    source: Source
    spec: Spec
    usual: Keys  # those that all architectures have

    def by_layer(self, kind: type[Any], value: Callable[[Any], Any], dtype: type = np.int32) -> Any:
        """A value of each layer's block of this kind, or 0 where there is none."""
        blocks = (layer.blocks(kind) for layer in self.spec.layers)
        return np.array([value(each[0]) if each else 0 for each in blocks], dtype)

    def with_mtp(self, values: NDArray[Any], own: int) -> NDArray[Any]:
        return np.append(values, [own] * bool(self.source.mtp)).astype(values.dtype)


def family_keys(source: Source, spec: Spec, architecture: str, usual: Keys) -> Keys:
    keys: Keys = {}
    for write in _WRITERS.get(architecture, ()):
        keys |= write(_Model(source, spec, usual))
    return keys


def _vocabulary(model: _Model) -> Keys:
    return {"vocab_size": model.spec.n_vocab}


def _kv_heads(model: _Model) -> Keys:
    n_heads = model.by_layer(Attention, lambda each: each.n_kv_heads)
    return {_KV_HEADS: model.with_mtp(n_heads, n_heads.max())}


def _windows(model: _Model) -> Keys:
    pattern = model.by_layer(Attention, lambda each: each.window, bool)
    return {_PATTERN: pattern} if "attention.sliding_window" in model.usual else {}


def _local_rope(model: _Model) -> Keys:
    ropes = (each.rope for each in model.spec.blocks(Attention) if each.window and each.rope)
    return {"rope.freq_base_swa": next((float(rope.theta) for rope in ropes), None)}


def _local_heads(model: _Model) -> Keys:
    size = max(model.spec.blocks(Attention), key=lambda each: bool(each.window)).head_size
    return {"attention.key_length_swa": size, "attention.value_length_swa": size}


def _logit_cap(model: _Model) -> Keys:
    """Without the key, llama.cpp applies a cap of 30."""
    return {"final_logit_softcapping": model.spec.head.logit_cap or 0.0}


def _activation(model: _Model) -> Keys:
    is_silu = model.spec.blocks(FeedForward)[0].activation == "silu"
    return {"hidden_activation": "silu" if is_silu else None}


def _dense_lead(model: _Model) -> Keys:
    return {"leading_dense_block_count": len(model.spec.blocks(FeedForward))}


def _delta_nets(model: _Model) -> Keys:
    pattern = model.by_layer(GatedDeltaNet, lambda _: True, bool)
    keys = {
        "attention.recurrent_layers": model.with_mtp(pattern, False),
        "full_attention_interval": 1 + int(pattern.argmin()),  # Earlier readers go by this.
    }
    for net in model.spec.blocks(GatedDeltaNet)[:1]:
        keys |= _ssm(net.n_taps, net.key_size, net.n_key_heads, net.n_value_heads, net.value_size)
    return keys


def _mamba(model: _Model) -> Keys:
    nets = model.spec.blocks(Mamba2)[:1]
    sizes = (_ssm(n.n_taps, n.state_size, n.n_groups, n.n_heads, n.head_size) for n in nets)
    return next(sizes, {})


def _ssm(n_taps: int, state_size: int, n_groups: int, n_heads: int, head_size: int) -> Keys:
    return {
        "ssm.conv_kernel": n_taps,
        "ssm.state_size": state_size,
        "ssm.group_count": n_groups,
        "ssm.time_step_rank": n_heads,
        "ssm.inner_size": n_heads * head_size,
    }


def _rope_sections(model: _Model) -> Keys:
    checkpoint = model.source.checkpoint
    text = Fields(checkpoint.config.get("text_config", checkpoint.config), str(checkpoint.path))
    return {"rope.dimension_sections": np.array([*read_sections(text)[:3], 0], np.int32)}


def _qwen4(model: _Model) -> Keys:
    spec, indexer = model.spec, model.spec.blocks(SparseAttention)[0].indexer
    connection = spec.head.connection
    assert isinstance(connection, HyperConnection)
    ratios = model.by_layer(Attention, lambda _: BLOCK_TOKENS)
    return {
        "hyper_connection.count": connection.n_streams,
        "hyper_connection.low_rank": connection.rank,
        "attention.indexer.head_count": indexer.n_heads,
        "attention.indexer.key_length": indexer.head_size,
        "attention.indexer.top_k": indexer.n_blocks * BLOCK_TOKENS,
        "attention.compress_ratios": model.with_mtp(ratios, BLOCK_TOKENS),
    }


def _ngrams(model: _Model) -> Keys:
    if not (blocks := model.spec.blocks(NgramEmbedding)):
        return {}
    ngrams, image = blocks[0], model.source.checkpoint.config.get("image_token_id")
    operations = model.source.plan.operations
    hashing = next(op.hashing for op in operations if isinstance(op, EmbedNgrams))
    return {
        "ple.layers": np.flatnonzero(model.by_layer(NgramEmbedding, bool)).astype(np.int32),
        "ple.ngram_size": ngrams.longest,
        "ple.heads_per_ngram": ngrams.n_heads // (ngrams.longest - 1),
        "ple.conv_kernel": ngrams.n_taps,
        "ple.eos_token_id": ngrams.end_token,
        "ple.image_token_id": image if type(image) is int else None,
        "ple.layer_multipliers": np.array(hashing.multipliers, np.uint64),
        "ple.head_offsets": np.array(hashing.head_starts, np.uint64),
        "ple.head_vocab_sizes": np.array(hashing.head_sizes, np.uint64),
        "embedding_length_per_layer_input": ngrams.head_size,
    }


def _gemma4(model: _Model) -> Keys:
    spec = model.spec
    return {
        "feed_forward_length": model.by_layer(FeedForward, lambda each: each.width),
        "attention.shared_kv_layers": sum(a.kv_layer is not None for a in spec.blocks(Attention)),
        "embedding_length_per_layer_input": next(
            (each.inputs.width for each in spec.blocks(PerLayerGate)), 0
        ),
        "rope.dimension_count_swa": _local_heads(model)["attention.key_length_swa"],
    }


def _convolutions(model: _Model) -> Keys:
    taps = (each.n_taps for each in model.spec.blocks(ShortConvolution))
    return {"shortconv.l_cache": next(taps, 3)}


def _granite(model: _Model) -> Keys:
    spec, attention = model.spec, model.spec.blocks(Attention)[0]
    connection = spec.layers[0].branches[0].connection
    assert isinstance(connection, PreNorm)
    return {
        "embedding_scale": spec.embedding.factor,
        "residual_scale": connection.factor,
        "logit_scale": 1 / spec.head.factor,
        "attention.scale": attention.scale,
        "rope.scaling.finetuned": attention.rope is not None,  # Granite's switch for RoPE
    }


def _nemotron(model: _Model) -> Keys:
    dense, mixed = (model.by_layer(kind, lambda x: x.width) for kind in (FeedForward, Mixture))
    return {
        "feed_forward_length": model.with_mtp(dense + mixed, mixed.max()),
        "attention.layer_norm_epsilon": model.usual["attention.layer_norm_rms_epsilon"],
        "expert_shared_count": 1 if model.spec.blocks(Mixture) else None,
    }


def _latent_attention(model: _Model) -> Keys:
    attention, mixtures = model.spec.blocks(LatentAttention)[0], model.spec.blocks(Mixture)
    return {
        "attention.q_lora_rank": attention.query_rank,
        "attention.kv_lora_rank": attention.rank,
        "attention.key_length": attention.rank + model.usual["rope.dimension_count"],
        "attention.value_length": attention.rank,
        "attention.key_length_mla": attention.head_size,
        "attention.value_length_mla": attention.value_size,
        "expert_shared_count": next((m.shared.width // m.width for m in mixtures if m.shared), 0),
    }


def _query_growth(model: _Model) -> Keys:
    if not (scale := model.spec.blocks(Attention)[0].position_scale):
        return {}
    return {
        "attention.temperature_scale": scale[0],
        "rope.scaling.original_context_length": scale[1],
    }


def _inkling(model: _Model) -> Keys:
    """A layer that runs several times is listed once."""
    spec, stored = model.spec, {layer.number: layer for layer in model.spec.layers}
    model = model._replace(spec=replace(spec, layers=tuple(stored.values())))
    attention = min(spec.blocks(RelativeAttention), key=lambda each: bool(each.window))
    blocks = [_block_residual(layer).into for layer in spec.layers]
    gate_cap, up_cap = spec.blocks(Mixture)[0].soft_caps or (None, None)
    return {
        "block_count": len(stored),
        "vocab_size_unpadded": spec.n_vocab,
        "rope.dimension_count": 0,
        "attention.head_count": model.by_layer(Attention, lambda each: each.n_heads),
        **_kv_heads(model),
        **_windows(model),
        "attention.relative_length": attention.n_profiles,
        "attention.relative_extent": attention.extent,
        "attention.qk_clip": attention.head_limit,
        "attention.relative_clip": attention.mix_limit,
        "attention.log_scale_alpha": float(attention.log_scale[0]),
        "attention.log_scale_floor": attention.log_scale[1],
        "shortconv.l_cache": attention.convolutions[0].n_taps,
        "attn_res.block_size": blocks.count(blocks[0]),
        "activation.situ_beta": gate_cap,
        "activation.situ_linear_beta": up_cap,
    }


def _loop(model: _Model) -> Keys:
    visits = Counter(layer.number or 0 for layer in model.spec.layers)
    looped = [number for number, count in visits.items() if count > 1]
    gates = (_block_residual(layer).inputs[0].gate for layer in model.spec.layers)
    return {
        "loop.start": looped[0],
        "loop.end": looped[-1] + 1,
        "loop.count": visits[looped[0]],
        "loop.gate_rank": next(gate.rank for gate in gates if gate),
    }


def _block_residual(layer: Layer) -> BlockResidual:
    connection = layer.branches[0].connection
    assert isinstance(connection, BlockResidual)
    return connection


_WRITERS: dict[str, Iterable[Callable[[_Model], Keys]]] = {
    "deepseek2": (_vocabulary, _latent_attention, _dense_lead),
    "falcon": (lambda _: {"tensor_data_layout": "jploski"},),  # all of Q, then K, then V
    "gemma-embedding": (_windows, _local_rope),
    "gemma3": (_local_rope,),
    "gemma4": (_gemma4, _kv_heads, _windows, _local_rope, _local_heads, _logit_cap),
    "granite": (_granite,),
    "granitehybrid": (_granite, _kv_heads, _mamba),
    "granitemoe": (_granite,),
    "inkling2": (_vocabulary, _inkling, _local_heads),
    "inkling2_loop": (_vocabulary, _inkling, _local_heads, _loop),
    "lfm2": (_kv_heads, _convolutions),
    "lfm2moe": (_kv_heads, _convolutions, _dense_lead),
    "lfm3": (_kv_heads, _convolutions, _windows, _local_rope),
    "llama": (_vocabulary,),
    "mistral3": (_query_growth,),
    "modern-bert": (_windows, _local_rope, _activation),
    "muse-glimmer": (_windows, _logit_cap, lambda model: {"logit_scale": model.spec.head.factor}),
    "nemotron_h": (_nemotron, _kv_heads, _mamba),
    "nemotron_h_moe": (_nemotron, _kv_heads, _mamba),
    "olmo2": (_windows, _local_rope),
    "qwen": (lambda model: {"feed_forward_length": 2 * model.usual["feed_forward_length"]},),
    "qwen35": (_delta_nets, _rope_sections),
    "qwen35moe": (_delta_nets, _rope_sections),
    "qwen3next": (_delta_nets,),
    "qwen4exp": (_delta_nets, _rope_sections, _qwen4, _ngrams),
}
