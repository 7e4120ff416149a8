"""A tiny random checkpoint of each family, written from its config alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from benchmarks.shaped.entries import exact
from benchmarks.shaped.folder import write_folder
from nybble.checkpoints import Tensor, open_checkpoint
from nybble.models import build_plan, describe
from nybble.models.weights import Weights

N_VOCAB = 320
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SIZES = {"vocab_size": N_VOCAB, "hidden_size": 128, "num_attention_heads": 4}
_SIZES |= {"num_hidden_layers": 2}
_ENCODER = _SIZES | {"intermediate_size": 192, "max_position_embeddings": 256}
_LLAMA = _ENCODER | {"num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 1e-5}
_WINDOWED = _LLAMA | {"sliding_window": 9, "layer_types": [_SLIDING, _FULL]}
_CHOICE = {"num_experts_per_tok": 3, "moe_intermediate_size": 64}
_EXPERTS = _CHOICE | {"num_experts": 6}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_SIGMOID = _CHOICE | {"n_routed_experts": 6, "routed_scaling_factor": 1.8}
_LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 3}
_DELTA = _LLAMA | {
    "layer_types": [_LINEAR, _FULL],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN4 = _DELTA | {
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 18,  # With few heads, many blocks would tie at a score of 0.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 128, "ngram_size": 3, "heads_per_ngram": 2}
_NGRAMS |= {"ngram_vocab_size_base": 100, "eos_token_id": 7}
_NGRAM_ROWS = 420
_NGRAM_CONSTANTS = {
    "layer_multipliers": (23703573157769, 20109073645365, 8052911324071),
    "ngram_heads_offsets": (0, 101, 204, 311),
    "ngram_heads_vocab_sizes": (101, 103, 107, 109),
}
_GEMMA4 = _WINDOWED | {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 0}
_GEMMA4_E = {
    "num_hidden_layers": 4,
    "layer_types": 2 * [_SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": N_VOCAB,
}
_LFM = _LLAMA | {"layer_types": ["conv", _FULL]}
_INKLING = _LLAMA | {
    "model_max_length": 256,
    "num_hidden_layers": 3,
    "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
    "n_layers_per_attn_res_block": 1,
    "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 2, "gate_rank": 32},
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 1,
    "swa_head_dim": 64,
    "sliding_window_size": 19,
    "sconv_kernel_size": 4,
    "log_scaling_n_floor": 24,
    "log_scaling_alpha": 0.3,
    "qk_l2_clip_threshold": 5.5,
    "rel_l2_clip_threshold": 3.5,
    "route_scale": 2.0,
    "mlp_gate_softcap": 1.0,
    "mlp_up_softcap": 1.5,
    "d_rel": 16,
    "rel_extent": 37,
    "n_routed_experts": 3,
    "num_experts_per_tok": 3,
}

# A name is a model_type, and may go on after a space.
CONFIGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("llama", "gemma", "glm4", "granite", "ministral3", "olmo2"), _LLAMA),
    **dict.fromkeys(("phi3", "qwen2", "qwen3"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3_text", "muse_glimmer_text", "olmo3"), _WINDOWED),
    **dict.fromkeys(("bert", "xlm-roberta", "nomic_bert", "modernbert"), _ENCODER),
    **dict.fromkeys(("mixtral", "granitemoe"), _LLAMA | _LOCAL),
    "gemma3_text encoder": _WINDOWED | {"use_bidirectional_attention": True},
    "mistral": _LLAMA | {"sliding_window": 9},
    "smollm3": _LLAMA | {"no_rope_layers": [1, 0]},
    "falcon": _SIZES,
    "opt": _SIZES | {"ffn_dim": 192},
    "gpt2": {"vocab_size": N_VOCAB, "n_embd": 128, "n_head": 4, "n_layer": 2},
    "mpt": {"vocab_size": N_VOCAB, "d_model": 128, "n_heads": 4, "n_layers": 2},
    "qwen": _ENCODER | {"kv_channels": 32, "seq_length": 256},
    "chatglm": _SIZES
    | {"padded_vocab_size": N_VOCAB, "num_layers": 2, "ffn_hidden_size": 192, "kv_channels": 32}
    | {"multi_query_attention": True, "multi_query_group_num": 2, "seq_length": 256},
    "qwen2_moe": _LLAMA | _SHARED,
    "qwen3_moe": _LLAMA | _EXPERTS,
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _SHARED,
    "qwen3_next": _DELTA | _SHARED,
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4 | _SHARED | _NGRAMS,
    "gemma4_text": _GEMMA4 | _GEMMA4_E,
    "gemma4_text mixture": _GEMMA4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 3},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": _WINDOWED | _LOCAL,
    "lfm2": _LFM,
    "lfm2_moe": _LFM | _EXPERTS | {"num_dense_layers": 1},
    "lfm3": _WINDOWED | {"num_hidden_layers": 3, "layer_types": ["conv", _SLIDING, _FULL]},
    "nemotron_h": _LLAMA
    | _SIGMOID
    | {"num_hidden_layers": 4, "hybrid_override_pattern": "M*E-", "mamba_num_heads": 4}
    | {"mamba_head_dim": 64, "n_groups": 2, "moe_shared_expert_intermediate_size": 64},
    "granitemoehybrid": _LLAMA
    | _LOCAL
    | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 128},
    "glm4_moe_lite": _LLAMA
    | _SIGMOID
    | {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 512, "v_head_dim": 128}
    | {"qk_nope_head_dim": 96, "qk_rope_head_dim": 64, "head_dim": 64},
    "inkling2_loop_text": _INKLING,
}


def write_family(name: str, path: Path) -> None:
    """The family's own description says which tensors it needs, and each is drawn on demand."""
    config = CONFIGS[name] | {"model_type": name.split()[0]}
    drawn: dict[str, NDArray[Any]] = {}
    random = np.random.default_rng(0)

    class DrawnWeights(Weights):
        def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
            if name not in drawn:
                drawn[name] = _draw(random, name, shape)
            values = drawn[name].reshape(-1, shape[-1], 1)
            return Tensor(name, "F32", shape, values.view(np.uint8), lambda: None)

        def has(self, name: str) -> bool:
            return name.endswith("input_linear.weight")  # Granite's experts have only this form.

        def matrix(
            self, stem: str, n_out: int, n_in: int, *, transposed: bool = False, **more: str
        ) -> Tensor:
            if transposed:
                return super().matrix(stem, n_in, n_out, **more).transposed()
            return super().matrix(stem, n_out, n_in, **more)

        def table(self, name: str, n_in: int) -> Tensor:
            return self._take(name, (_NGRAM_ROWS, n_in))

        def integers(self, name: str, size: int) -> tuple[int, ...]:
            values = _NGRAM_CONSTANTS[name.rpartition(".")[2]]
            drawn[name] = np.array(values, "<i8")
            return values

        def is_float(self, name: str) -> bool:
            return True

    empty = path.with_name(f"{path.name}-empty")
    write_folder(empty, config, [exact("unused.bias", np.zeros(1, "<f4"))], N_VOCAB)
    with open_checkpoint(empty) as checkpoint, patch("nybble.models.spec.Weights", DrawnWeights):
        build_plan(describe(checkpoint), checkpoint)
    write_folder(path, config, [exact(*each) for each in drawn.items()], N_VOCAB)


def _draw(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Each layer passes on about the size that it is given."""
    if name.endswith(("A_log", "dt_bias")):  # Memories last from one token to hundreds.
        values = random.uniform(-3, 0.8, shape)
    elif name.endswith("bias"):
        values = random.normal(0, 0.2, shape)
    elif len(shape) == 1:
        values = random.uniform(0.3, 0.9, shape)
    else:
        values = random.normal(0, shape[-1] ** -0.5, shape)
    return values.astype("<f4")
