"""A tiny random model of each family, made and run by transformers."""

import copy
import json
import re

from support.relatives import RELATIVES
from support.tiny import LLAMA, tiny_llama

N_POSITIONS = 72  # past every window and scaling length below, and into a second KV page

_LLAMA = {key: LLAMA[key] for key in LLAMA.keys() - {"architectures", "tie_word_embeddings"}}
_WINDOW = {"sliding_window": 9}
_ORIGINAL = {"original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0} | _ORIGINAL
_QWEN_WINDOW = _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
_MOE = {"num_experts": 6, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
_PHI3 = _WINDOW | {"pad_token_id": 0}
_GEMMA = _WINDOW | {"head_dim": 32, "query_pre_attn_scalar": 20}
_GEMMA3 = _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_MPT = {"model_type": "mpt", "vocab_size": 260, "d_model": 96, "n_heads": 6, "n_layers": 2}
_SIZES = {"vocab_size": 260, "hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 2}
_FALCON = _SIZES | {"model_type": "falcon"}
_FALCON_40B = _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}
_OPT = _SIZES | {"model_type": "opt", "ffn_dim": 128, "max_position_embeddings": N_POSITIONS}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}


def _like_llama(model_type, *changes, **more):
    config = _LLAMA | {"model_type": model_type}
    for change in [*changes, more]:
        config |= change
    return config


def longrope(n_pairs):
    short, long = ([1 + step * (1 + pair) for pair in range(n_pairs)] for step in (0.1, 0.9))
    return {"type": "longrope", "short_factor": short, "long_factor": long}


CONFIGS = {
    "llama dynamic": _like_llama(
        "llama", max_position_embeddings=32, rope_scaling={"type": "dynamic", "factor": 3.0}
    ),
    "llama yarn": _like_llama("llama", rope_scaling=_YARN),
    "mistral": _like_llama("mistral", _WINDOW, head_dim=24),
    "mixtral": _like_llama("mixtral", num_local_experts=4),
    "qwen2": _like_llama("qwen2", _WINDOW, use_sliding_window=False, rope_scaling=_YARN),
    "qwen2 windowed": _like_llama("qwen2", _QWEN_WINDOW, tie_word_embeddings=True),
    "qwen3": _like_llama("qwen3", head_dim=32),
    "qwen3_moe": _like_llama("qwen3_moe", _MOE, norm_topk_prob=True),
    "qwen3_moe mixed": _like_llama(
        "qwen3_moe",
        _MOE,
        _QWEN_WINDOW,
        num_hidden_layers=4,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
    ),
    "phi3": _like_llama("phi3", _PHI3, _ORIGINAL, rope_scaling=longrope(8)),
    "phi3 partial, short": _like_llama(
        "phi3",
        _PHI3,
        original_max_position_embeddings=128,
        rope_scaling=longrope(6),
        partial_rotary_factor=0.75,
    ),
    "gemma2": _like_llama(
        "gemma2", _GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0
    ),
    "gemma3": _like_llama("gemma3_text", _GEMMA3, num_hidden_layers=6),
    "gemma3 with vision": {
        "model_type": "gemma3",
        "text_config": _like_llama(
            "gemma3_text", _GEMMA3, sliding_window_pattern=2, rope_local_base_freq=300.0
        ),
        "vision_config": _VISION,
        "mm_tokens_per_image": 4,
    },
    "mpt": _MPT,
    "mpt clipped": _MPT | {"n_heads": 4, "attn_config": {"clip_qkv": 1.0, "softmax_scale": 0.5}},
    "falcon 7b": _FALCON,
    "falcon 40b": _FALCON_40B,
    "falcon one norm": _FALCON_40B | {"num_ln_in_parallel_attn": 1},
    "falcon serial": _FALCON | {"parallel_attn": False, "multi_query": False, "bias": True},
    "opt": _OPT,
    "opt 350m": _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 64},
    # These need no operation that the quantizer lacks.
    **{name: RELATIVES[name] for name in ("glm4", "olmo3", "smollm3")},
    "granite unscaled branches": RELATIVES["granite"] | {"residual_multiplier": 1.0},
}


def build_reference(config):
    """Every layer moves the logits by about their own size, so a wrong trait shows."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    settings = AutoConfig.for_model(**copy.deepcopy(config))
    kind = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model = kind.from_config(settings, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    norm_mean = 0 if re.match("gemma(?!4)", config["model_type"]) else 1
    for name, parameter in sorted(model.named_parameters()):
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            values *= parameter.shape[-1] ** -0.5
        else:
            values = values / 4 + (0 if name.endswith("bias") else norm_mean)
        parameter.data.copy_(values)
        if config["model_type"].startswith("gemma4") and "q_norm" in name:
            parameter.data *= 0.25  # Nothing else scales Gemma 4's scores.
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
    return model.eval()


def save(model, folder, config):
    """With `config` as config.json, so defaults stay unsaid. Returns what transformers wrote."""
    (tiny_llama(folder) / "model.safetensors").unlink()
    model.save_pretrained(folder)
    written = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return written
