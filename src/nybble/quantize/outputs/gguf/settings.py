"""A folder's Spec as GGUF's keys. Only keys that llama.cpp obeys or its converter writes."""

from __future__ import annotations

from dataclasses import replace
from math import isclose

import numpy as np

from nybble.models import frequencies
from nybble.models.blocks.attention import Attention
from nybble.models.blocks.feed_forward import FeedForward
from nybble.models.blocks.mamba2 import Mamba2
from nybble.models.blocks.mixture import Mixture
from nybble.models.operations import Norm, Vector
from nybble.models.rope import RopeSpec
from nybble.models.rope_gguf import GGUF_DIVISORS, GGUF_LONGROPE
from nybble.models.spec import Spec
from nybble.quantize.outputs.gguf.family_keys import Keys, family_keys
from nybble.quantize.outputs.gguf.pooling import pooling_keys
from nybble.quantize.source import Source

_ARCHITECTURES = {  # where GGUF's name is not the Spec's
    **dict.fromkeys(("mistral", "mixtral"), "llama"),
    **dict.fromkeys(("camembert", "roberta", "xlm-roberta"), "bert"),
    "glm4_moe_lite": "deepseek2",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "lfm2_moe": "lfm2moe",
    "ministral3": "mistral3",
    "modernbert": "modern-bert",
    "muse_glimmer": "muse-glimmer",
    "olmo3": "olmo2",
    "qwen2_moe": "qwen2moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen4": "qwen4exp",
}
_WITH_WINDOW = (
    *("gemma2", "gemma3", "gemma4", "gpt-oss", "inkling2", "inkling2_loop", "lfm3"),
    *("gemma-embedding", "modern-bert", "muse-glimmer", "olmo2", "phi3"),
)
_ALWAYS_WITH_WINDOW = ("gemma2", "gemma4", "gpt-oss", "muse-glimmer")
_STILL = 1e30  # the divisor of a pair that does not turn


def architecture_of(spec: Spec) -> str:
    name = _ARCHITECTURES.get(spec.architecture, spec.architecture)
    has_experts = bool(spec.blocks(Mixture))
    if name == "granitehybrid" and not spec.blocks(Mamba2):
        return "granitemoe" if has_experts else "granite"
    if name == "nemotron_h" and has_experts:
        return "nemotron_h_moe"
    if name == "inkling2" and len({layer.number for layer in spec.layers}) < spec.n_layers:
        return "inkling2_loop"
    return name


def shorten(spec: Spec) -> tuple[Spec, list[str]]:
    """The model up to the length where traits that have no key begin to act, and those traits."""
    lengths: dict[str, int] = {}
    longest, has_window = spec.longest_context, architecture_of(spec) in _WITH_WINDOW

    def without_them(attention: Attention) -> Attention:
        rope, window = attention.rope, attention.window
        if window and not has_window:
            if window < longest:
                lengths["sliding window"] = window
            window = None
        if rope and rope.kind == "dynamic" and rope.dynamic:
            lengths["dynamic RoPE scaling"] = rope.dynamic.unscaled_length
            rope = replace(rope, kind="default", dynamic=None, reach=0)
        if attention.log_length:
            lengths["use_logn_attn"] = attention.log_length
        return replace(attention, rope=rope, window=window, log_length=None)

    shortened = spec.map_blocks(Attention, without_them)
    return replace(shortened, context=min([spec.context, *lengths.values()])), list(lengths)


def model_keys(source: Source, spec: Spec) -> Keys:
    """`spec` is the source's, shortened. Reading the keys back shows if its layers differ."""
    architecture, attention = architecture_of(spec), _widest_attention(spec)
    norm = next(op for op in source.plan.operations if isinstance(op, Norm))
    epsilon_key = "layer_norm_rms_epsilon" if norm.kind == "rms" else "layer_norm_epsilon"
    ffns, mixtures = spec.blocks(FeedForward), spec.blocks(Mixture)
    keys: Keys = {
        "block_count": spec.n_layers + bool(source.mtp),
        "nextn_predict_layers": 1 if source.mtp else None,
        "context_length": spec.context,
        "embedding_length": spec.width,
        "feed_forward_length": (ffns or mixtures)[0].width if ffns or mixtures else None,
        "attention.head_count": attention.n_heads,
        f"attention.{epsilon_key}": norm.epsilon,
        "attention.causal": False if spec.is_encoder else None,
        "attention.max_alibi_bias": attention.alibi,
        "attention.clamp_kqv": attention.qkv_clip,
        "attn_logit_softcapping": attention.score_cap,
        "final_logit_softcapping": spec.head.logit_cap,
    }
    if not (spec.embedding.positions or attention.alibi):
        keys["attention.head_count_kv"] = attention.n_kv_heads
        keys["attention.key_length"] = keys["attention.value_length"] = attention.head_size
    if rope := _widest_rope(spec):
        keys["rope.dimension_count"] = 2 * len(rope.frequencies)
        keys["rope.freq_base"] = float(rope.theta)
        keys |= _scaling_keys(rope, architecture)
    if local := next((each for each in spec.blocks(Attention) if each.window), None):
        keys["attention.sliding_window"] = local.window
    elif architecture in ("gemma3", "phi3"):
        keys["attention.sliding_window"] = 0
    elif architecture in _ALWAYS_WITH_WINDOW:
        keys["attention.sliding_window"] = spec.context
    if mixtures:
        keys |= _expert_keys(mixtures[0], architecture)
    if spec.pooler:
        keys |= pooling_keys(spec.pooler, architecture)
    keys |= family_keys(source, spec, architecture, keys)
    return {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}


def rope_divisors(spec: Spec) -> dict[str, Vector]:
    """The tensors that hold a scaling, for the architectures in which llama.cpp reads them."""
    if not (rope := _widest_rope(spec)):
        return {}
    architecture = architecture_of(spec)
    if architecture in ("gemma4", "lfm3"):
        return {GGUF_DIVISORS: np.where(rope.frequencies, 1, _STILL).astype(np.float32)}
    plain = frequencies.plain(rope.theta, 2 * len(rope.frequencies))
    if rope.kind == "llama3" and architecture in ("llama", "granite", "mistral3"):
        return {GGUF_DIVISORS: np.divide(plain, rope.frequencies, dtype=np.float32)}
    if rope.dynamic and architecture == "phi3":
        both = np.array(rope.frequencies), rope.dynamic.frequencies(spec.context)
        pairs = zip(GGUF_LONGROPE, both, strict=True)
        return {name: np.divide(plain, scaled, dtype=np.float32) for name, scaled in pairs}
    return {}


def _widest_attention(spec: Spec) -> Attention:
    """The keys without "swa" in their names describe a layer without a window, if there is one."""
    return min(spec.blocks(Attention), key=lambda attention: attention.window is not None)


def _widest_rope(spec: Spec) -> RopeSpec | None:
    attentions = sorted(spec.blocks(Attention), key=lambda attention: attention.window is not None)
    return next((attention.rope for attention in attentions if attention.rope), None)


def _scaling_keys(rope: RopeSpec, architecture: str) -> Keys:
    if rope.dynamic:
        return {
            "rope.scaling.original_context_length": rope.dynamic.unscaled_length,
            "rope.scaling.attn_factor": rope.magnitude if architecture == "phi3" else 1.0,
        }
    if rope.kind == "linear":
        return {"rope.scaling.type": "linear", "rope.scaling.factor": rope.factor}
    if not rope.ramp:
        return {}
    keys: Keys = {
        "type": "yarn",
        "factor": rope.factor,
        "original_context_length": rope.ramp.length,
    }
    if architecture == "gpt-oss":
        keys["yarn_truncate"] = rope.ramp.truncate
    if architecture == "mistral3":
        keys["yarn_beta_fast"], keys["yarn_beta_slow"] = rope.ramp.turns
        keys["yarn_log_multiplier"] = 1.0 if isclose(rope.magnitude, 1) else None
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _expert_keys(mixture: Mixture, architecture: str) -> Keys:
    keys: Keys = {
        "expert_count": mixture.n_experts,
        "expert_used_count": mixture.n_chosen,
        "expert_feed_forward_length": None if architecture == "llama" else mixture.width,
        "expert_shared_feed_forward_length": mixture.shared and mixture.shared.width,
    }
    if mixture.sigmoid:
        keys["expert_gating_func"] = 2
        if architecture != "lfm2moe":
            keys["expert_weights_scale"] = mixture.sigmoid.factor
        if architecture in ("deepseek2", "nemotron_h_moe"):
            keys["expert_weights_norm"] = mixture.renormalize
    return keys
