"""Dense Qwen3.5, from a folder and from GGUF, against transformers."""

import functools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import outside
from support.family_checks import logits_of, make_cases, mutate, round_like_gguf
from support.qwen3_5 import FULL, LINEAR, QWEN3_5, tiny_qwen3_5, tiny_qwen3_5_gguf
from support.reference import (
    FLOAT_TOLERANCE,
    random_tokens,
    reference_logits,
    relative_error,
    run_model,
)
from support.tiny import tiny_llama

from nybble import LLM
from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.fields import Fields
from nybble.cli.facts import gather_facts
from nybble.errors import CheckpointError, NybbleError, UnsupportedError
from nybble.models import build_plan, describe, describe_config
from nybble.models.operations import Convolve, DeltaRule, Gate
from nybble.models.summary import summarize_layers
from nybble.quantize.source import check_plain, read_source

pytestmark = pytest.mark.slow

TOKENS = random_tokens(150)  # transformers works through the recurrence in chunks of 64.
SHAPES = {
    "usual": {},
    "tied, with a delta net last": {"layer_types": [FULL, LINEAR], "tie_word_embeddings": True},
    "published heads": {
        "layer_types": [LINEAR, FULL],
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_value_heads": 2,
    },
    "odd sizes": {
        "layer_types": [LINEAR, FULL],
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 7,
        "linear_conv_kernel_dim": 2,
    },
}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return make_cases(tmp_path_factory, tiny_qwen3_5, SHAPES, reference_logits, TOKENS)


logits = functools.partial(logits_of, TOKENS)


@pytest.mark.parametrize("name", SHAPES)
def test_logits_are_those_of_transformers(case, tmp_path, name):
    folder, expected = case(name)
    assert relative_error(logits(folder), expected) < FLOAT_TOLERANCE
    for fused in (False, True):
        path = tiny_qwen3_5_gguf(tmp_path / f"{fused}.gguf", fused=fused, **SHAPES[name])
        assert relative_error(logits(path), expected) < FLOAT_TOLERANCE


def test_the_published_layout_with_its_vision_tower(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(outside.shared("tools"))
    import tiny_families

    folder = tiny_families.build("qwen3_5", tmp_path / "model", tiny_llama(tmp_path / "tokenizer"))
    expected = tiny_families.reference_logits(folder, TOKENS)
    assert relative_error(logits(folder), expected) < FLOAT_TOLERANCE


def test_layers_that_draft_tokens_are_left_out(case, tmp_path):
    ones = np.ones(64, "float32")
    folder = tiny_qwen3_5(tmp_path / "a", edit=lambda t: t.update({"mtp.norm.weight": ones}))
    path = tiny_qwen3_5_gguf(
        tmp_path / "b.gguf",
        metadata={"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": None},
        edit=lambda t: t.update({"blk.4.nextn.enorm.weight": ones}),
    )
    for model in (folder, path):
        assert relative_error(logits(model), case()[1]) < FLOAT_TOLERANCE


def test_a_file_with_ollamas_keys_and_names(case, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
            tensors[name.removesuffix(".bias")] = tensors.pop(name)
        tensors |= dict.fromkeys(["mtp.norm.weight", "v.merger.bias"], np.ones(64, "float32"))

    keys = {
        "attention.recurrent_layers": None,
        "attention.head_count_kv": [0, 0, 0, 2],
        "ssm.v_head_reordered": True,
        "rope.mrope_interleaved": True,
        "vision.block_count": 1,
        "image_token_id": 5,
    }
    for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections"):
        keys[key] = [2, 1, 1]
    path = tiny_qwen3_5_gguf(tmp_path / "m.gguf", metadata=keys, edit=rename)
    assert relative_error(logits(path), case()[1]) < FLOAT_TOLERANCE


@pytest.mark.parametrize(("quant", "kind"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_quantizing_costs_no_more_than_ggufs_rounding_does_in_transformers(
    case, tmp_path, quant, kind
):
    from transformers import AutoModelForCausalLM

    folder, expected = case()
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    round_like_gguf(model, kind, most_axes=2)  # Its convolutions have three.
    path = tiny_qwen3_5_gguf(tmp_path / "m.gguf", kind=kind, fused=True)
    # Two roundings of one size give errors that differ by chance, so the limit has a margin.
    limit = 1.25 * relative_error(run_model(model, TOKENS), expected)
    assert relative_error(logits(folder, quant, "int8"), expected) < limit
    assert relative_error(logits(path, activations="int8"), expected) < limit


MUTATIONS = {
    "taps reversed": (Convolve, lambda op: {"taps": op.taps[::-1].copy()}),
    "oldest tap lost": (Convolve, lambda op: {"taps": op.taps * np.float32([[0], [1], [1], [1]])}),
    "no activation": (Convolve, lambda op: {"activation": None}),
    "no decay": (DeltaRule, lambda op: {"decay": 0 * op.decay}),
    "no alpha bias": (DeltaRule, lambda op: {"alpha_bias": 0 * op.alpha_bias}),
    "alpha and beta swapped": (DeltaRule, lambda op: {"alpha": op.beta, "beta": op.alpha}),
    "wrong key heads": (DeltaRule, lambda op: {"tiled": True}),
    "large epsilon": (DeltaRule, lambda op: {"epsilon": 1.0}),
    "every gate a sigmoid": (Gate, lambda op: {"activation": "sigmoid"}),
    "every gate a SiLU": (Gate, lambda op: {"activation": "silu"}),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutated_operation_is_far_from_the_reference(case, monkeypatch, name):
    mutate(monkeypatch, *MUTATIONS[name])
    folder, expected = case()
    assert relative_error(logits(folder), expected) > 20 * FLOAT_TOLERANCE


def test_inspect_counts_the_parameters_the_cache_and_the_state(tmp_path):
    folder = tiny_qwen3_5(tmp_path, linear_value_head_dim=32)  # The core pads narrower heads.
    facts = gather_facts(str(folder), "none")
    stored = load_file(folder / "model.safetensors").values()
    assert facts["parameters"] == sum(values.size for values in stored)
    assert facts["kv_bytes_per_token"] == 2 * 2 * 32 * 2  # one layer's K and V, in float16
    assert facts["state_bytes"] == 3 * 4 * (6 * 32 * 32 + 3 * (2 * 2 * 32 + 6 * 32))
    assert (facts["delta_net"]["layers"], facts["heads"], facts["head_size"]) == (3, 4, 32)


@pytest.mark.parametrize("layer_types", [[LINEAR, FULL], [LINEAR]], ids=["hybrid", "no KV"])
def test_inspect_states_the_cache_that_the_engine_sets_aside(tmp_path, layer_types):
    folder = tiny_qwen3_5(tmp_path, layer_types=layer_types)
    with LLM(folder, threads=1) as llm:
        assert gather_facts(str(folder), "none")["kv_bytes"] == llm.loaded.engine.bytes_for(512)
        assert len(llm.generate("a", max_tokens=3, ignore_eos=True).tokens) == 3


def test_a_published_config_gives_its_sizes():
    """The dense models' configs differ from this one in their FFN alone."""
    path = outside.shared("data", "current", "configs", "Qwen3.5-122B-A10B.json")
    config = json.loads(path.read_bytes()) | {"model_type": "qwen3_5", "tie_word_embeddings": True}
    config["text_config"] |= {"intermediate_size": 9216, "num_experts": None}
    spec = describe_config(Fields(config, "config.json"))
    found = summarize_layers(spec)
    assert (spec.n_layers, spec.head.tied, found["rope"]["theta"]) == (48, True, 1e7)
    assert list(found["delta_net"].values()) == [36, 16, 64, 128, 128]


def test_the_end_token_may_be_stated_in_the_text_config_alone(tmp_path):
    config = {"model_type": "qwen3_5", "text_config": QWEN3_5 | {"eos_token_id": 256}}
    (tiny_qwen3_5(tmp_path) / "config.json").write_text(json.dumps(config), encoding="utf-8")
    assert gather_facts(str(tmp_path), "none")["end_tokens"] == [256, 258]


def test_the_quantizer_names_what_it_lacks_and_what_to_do(case):
    with pytest.raises(UnsupportedError, match=r"Convolve operation.*--quant int4"):
        check_plain(read_source(open_checkpoint(case()[0])))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("linear_num_key_heads", 4),
        ("linear_conv_kernel_dim", 1),
        ("layer_types", [LINEAR] * 3 + ["sliding_attention"]),
    ],
)
def test_a_setting_that_cannot_be_run_is_named(key, value):
    with pytest.raises(NybbleError, match=f"config.json: {key} is"):
        describe_config(Fields(QWEN3_5 | {key: value}, "config.json"))


def test_a_decay_that_would_make_the_state_grow_is_named(tmp_path):
    added = {"blk.0.ssm_a": np.ones(6, "float32")}
    checkpoint = open_checkpoint(
        tiny_qwen3_5_gguf(tmp_path / "m.gguf", edit=lambda t: t.update(added))
    )
    with pytest.raises(CheckpointError, match="ssm_a' holds a positive decay"):
        build_plan(describe(checkpoint), checkpoint)
