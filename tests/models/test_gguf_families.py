"""GGUF files laid out as llama.cpp's converter does it, against transformers."""

import numpy as np
import pytest
from support.families import CONFIGS, N_POSITIONS, build_reference
from support.reference import FLOAT_TOLERANCE, random_tokens, relative_error, run_model
from support.tiny import GPT2, LLAMA, gguf_metadata, write_gguf

from nybble import LLM

TOKENS = random_tokens(N_POSITIONS)
WINDOW = {"attention.sliding_window": 9}
WIDE_HEADS = {"attention.key_length": 32, "rope.dimension_count": 32}
LAYER_NORM = {"attention.layer_norm_rms_epsilon": None, "attention.layer_norm_epsilon": 1e-5}
NO_ROPE = LAYER_NORM | {
    "rope.dimension_count": None,
    "rope.freq_base": None,
    "attention.head_count_kv": None,
}
WIDE = {"embedding_length": 96, "feed_forward_length": 384, "attention.head_count": 6}
ORIGINAL = {"rope.scaling.original_context_length": 32}
USUAL_SCALE = {"query_pre_attn_scalar": 32}

CASES = {  # the config, and the keys that differ from the tiny Llama's
    "qwen2": (
        CONFIGS["qwen2"],
        ORIGINAL | {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0},
    ),
    "qwen3moe": (
        CONFIGS["qwen3_moe"],
        {"expert_count": 6, "expert_used_count": 4, "expert_feed_forward_length": 32},
    ),
    "phi3": (CONFIGS["phi3"], WINDOW | ORIGINAL | {"rope.scaling.attn_factor": 1.8**0.5}),
    "gemma2": (
        CONFIGS["gemma2"] | USUAL_SCALE,
        WINDOW | WIDE_HEADS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        CONFIGS["gemma3"] | USUAL_SCALE,
        WINDOW | WIDE_HEADS | {"block_count": 6, "rope.freq_base": 1e6, "rope.scaling.factor": 8.0},
    ),
    "falcon": (CONFIGS["falcon 7b"], WIDE | LAYER_NORM | {"attention.head_count_kv": 1}),
    "mpt": (CONFIGS["mpt"], WIDE | NO_ROPE | {"attention.max_alibi_bias": 8.0}),
    "gpt2": (GPT2, NO_ROPE | {"feed_forward_length": 256}),
}


def converted_tensors(model, architecture, config):
    import gguf

    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, 6), {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if architecture.startswith("gemma") and "norm" in name:
            values = values + 1
        if architecture == "gpt2" and ".c_" in name:
            values = values.T
        if ".experts." in name:
            parts = ["gate", "up"] if "gate_up" in name else ["down"]
            for part, stack in zip(parts, np.split(values, len(parts), axis=1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = stack
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    if architecture == "phi3":
        for kind in ("short", "long"):
            tensors[f"rope_factors_{kind}.weight"] = config["rope_scaling"][f"{kind}_factor"]
    return {name: np.ascontiguousarray(values, "float32") for name, values in tensors.items()}


@pytest.mark.parametrize("architecture", CASES)
def test_logits_are_those_of_transformers(tmp_path, architecture):
    config, keys = CASES[architecture]
    model = build_reference(config)
    entries = {
        key.replace("llama.", f"{architecture}."): value
        for key, value in gguf_metadata(LLAMA).items()
    }
    entries |= {f"{architecture}.{key}": value for key, value in keys.items()}
    entries["general.architecture"] = architecture
    path = write_gguf(tmp_path / "m.gguf", entries, converted_tensors(model, architecture, config))
    with LLM(path, activations="float", context=N_POSITIONS) as llm:
        assert relative_error(llm.logits(TOKENS), run_model(model, TOKENS)) < FLOAT_TOLERANCE
