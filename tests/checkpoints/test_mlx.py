"""Folders that mlx-lm writes give the logits that it computes from them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import families, outside
from support.products import identity, product
from support.reference import random_tokens, relative_error
from support.streaming import streamed
from support.tiny import LLAMA, edit_json, tiny_gpt2, tiny_llama

from nybble import LLM
from nybble.checkpoints import open_checkpoint
from nybble.errors import CheckpointError, UnsupportedError

pytestmark = pytest.mark.slow

TOKENS = random_tokens(12)
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
TOLERANCE = 2e-3  # as for the other quantized folders, with float16 K and V
# mlx-lm has no defaults for these, which real configs state.
USUAL = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), False),
    **{"decoder_sparse_step": 1, "mlp_only_layers": [], "use_conv_bias": True, "rope_theta": 1e4},
    **{"vocab_size": LLAMA["vocab_size"], "block_dim": 256, "block_multiple_of": 256},
    **{"block_ffn_dim_multiplier": 1.0, "norm_topk_prob": True, "mamba_conv_bias": True},
    "num_experts": 4,
}


def convert(source, folder, *, bits=4, group_size=64, mode="affine", dtype="float32", **options):
    """Write `source` as mlx-lm does, and return its logits in float32. No bits keep the floats."""
    import mlx.core as mx
    from mlx_lm import utils

    mx.disable_compile()  # It would run a C++ compiler.
    stated = json.loads((source / "config.json").read_bytes())
    model, _ = utils.load_model(source, model_config=USUAL | stated, strict=False)
    config = stated
    model.set_dtype(getattr(mx, dtype))
    if bits:
        model, config = utils.quantize_model(model, config, group_size, bits, mode, **options)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([TOKENS]))[0])


def error(folder, expected, **options):
    with LLM(folder, activations="float", **options) as llm:
        return relative_error(llm.logits(TOKENS), expected)


@pytest.mark.parametrize(
    "settings",
    [
        *({"bits": bits, "dtype": "bfloat16"} for bits in (2, 3, 4, 5, 6, 8)),
        {"group_size": 32, "dtype": "float16"},
        {"group_size": 128},
        {"mode": "mxfp4", "group_size": 32},
        {"mode": "nvfp4", "group_size": 16},
        {"mode": "mxfp8", "group_size": 32, "bits": 8},
        {"quant_predicate": lambda path, _: "up" not in path and {"bits": 8, "group_size": 32}},
    ],
)
def test_every_mode_and_size(tmp_path, settings):
    expected = convert(tiny_llama(tmp_path / "float", **SIZES), tmp_path / "mlx", **settings)
    assert error(tmp_path / "mlx", expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("qwen3_5_moe", "qwen3_next", "gemma4_e", "gemma4_moe")),
        *((name, {}) for name in ("gpt_oss", "lfm2_moe", "nemotron_h", "glm4_moe_lite")),
        *((name, {}) for name in ("granite_hybrid", "granite", "ministral3", "muse_glimmer")),
        ("qwen3_5", {"bits": None}),
        ("lfm2", {"bits": None}),
    ],
)
def test_the_names_and_norms_of_each_family(tmp_path, monkeypatch, name, settings):
    monkeypatch.syspath_prepend(outside.shared("tools"))
    import tiny_families

    source = tiny_families.build(name, tmp_path / "float", tiny_llama(tmp_path / "tokenizer"))
    if name == "gpt_oss":
        _store_experts_by_row(source / "model.safetensors")
        # mlx-lm's YaRN always truncates, whatever the config says.
        config = source / "config.json"
        config.write_text(config.read_text().replace('"truncate": false', '"truncate": true'))
    expected = convert(source, tmp_path / "mlx", **({"group_size": 32} | settings))
    assert error(tmp_path / "mlx", expected, quant="none") < TOLERANCE
    if name in ("qwen3_5_moe", "gemma4_moe", "gpt_oss", "nemotron_h"):
        with LLM(tmp_path / "mlx") as whole, streamed(tmp_path / "mlx") as llm:
            assert llm.logits(TOKENS).tobytes() == whole.logits(TOKENS).tobytes()


@pytest.mark.parametrize(
    "model_type",
    [
        *("gemma", "gemma2", "gemma3_text", "glm4", "mistral", "mixtral", "olmo2", "olmo3", "phi3"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
    ],
)
def test_the_relatives_of_llama(tmp_path, model_type):
    config = SIZES | {"model_type": model_type, "num_hidden_layers": 2, "num_key_value_heads": 2}
    config |= {"vocab_size": LLAMA["vocab_size"], "head_dim": 32, "pad_token_id": 0}
    if model_type in ("gemma3_text", "olmo3"):  # mlx-lm needs a layer without a window.
        config["num_hidden_layers"] = 6
    if "moe" in model_type:
        config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        config |= {"shared_expert_intermediate_size": 64} if model_type == "qwen2_moe" else {}
    source = tmp_path / "float"
    written = families.save(families.build_reference(config), source, config)
    (source / "config.json").write_text(json.dumps(_with_older_rope_keys(written)))
    assert error(tmp_path / "mlx", convert(source, tmp_path / "mlx")) < TOLERANCE


def test_each_experts_global_scale(tmp_path):
    import mlx.core as mx

    weights = mx.random.normal((3, 32, 64), key=mx.random.key(0)) * mx.arange(1, 4)[:, None, None]
    largest = mx.abs(weights).max(axis=(1, 2))
    packed = [
        mx.quantize(w, mode="nvfp4", global_scale=n) for w, n in zip(weights, largest, strict=True)
    ]
    codes, scales = map(mx.stack, map(list, zip(*packed, strict=True)))
    tiny_llama(tmp_path, quantization={"bits": 4, "group_size": 16, "mode": "nvfp4"})
    stored = {"e.weight": codes, "e.scales": scales, "e.global_scale": largest}
    mx.save_safetensors(str(tmp_path / "model.safetensors"), stored)
    with open_checkpoint(tmp_path) as checkpoint:
        rows = replace(checkpoint.tensors["e.weight"], shape=(96, 64))
        for index, each in enumerate(packed):
            expected = mx.dequantize(
                *each, mode="nvfp4", global_scale=largest[index], dtype=mx.float32
            )
            matrix = rows.rows(32 * index, 32 * index + 32)
            np.testing.assert_allclose(product(matrix, identity(64)), expected, rtol=2**-21)


def _with_older_rope_keys(config):
    """mlx-lm reads these families' RoPE settings as transformers 4 wrote them."""
    rope = config.pop("rope_parameters")
    rope = rope.get("full_attention", rope)
    return config | {key: value for key, value in rope.items() if key != "rope_type"}


def _store_experts_by_row(file):
    """mlx-lm reads gpt-oss's experts only in the orientation of its MXFP4 release."""
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        tensors[f"{name}.weight"] = np.ascontiguousarray(tensors.pop(name).swapaxes(1, 2))
    save_file(tensors, file)


def test_settings_that_contradict_the_tensors_are_refused(tmp_path):
    convert(tiny_llama(tmp_path / "float", **SIZES), tmp_path / "mlx")
    edit_json(tmp_path / "mlx" / "config.json", quantization={"bits": 4, "group_size": 24})
    with pytest.raises(CheckpointError, match="do not follow from the settings' group size"):
        LLM(tmp_path / "mlx")


def test_a_family_whose_layout_is_unknown_is_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match="how MLX stores gpt2"):
        LLM(tiny_gpt2(tmp_path, quantization={"bits": 4, "group_size": 64}))
