"""Gemma 4 and Llama's newer relatives, from a folder and from GGUF, against transformers."""

import functools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import outside
from support.families import N_POSITIONS, build_reference, save
from support.family_checks import logits_of, mutate, round_like_gguf
from support.reference import FLOAT_TOLERANCE, random_tokens, relative_error, run_model
from support.relatives import FULL, RELATIVES, SLIDING, write_relative_gguf
from support.tiny import N_TOKENS

from nybble import LLM
from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.fields import Fields
from nybble.cli.facts import gather_facts
from nybble.errors import CheckpointError, NybbleError
from nybble.loading import check_options, resolve_config
from nybble.models import build_plan, describe, describe_config
from nybble.models.blocks.attention import Attention
from nybble.models.operations import Embed, EmbedStored, Experts, Gate, Norm, Scale, ScaleByPosition
from nybble.models.summary import summarize_layers

pytestmark = pytest.mark.slow

TOKENS = random_tokens(N_POSITIONS)
ONES = np.ones(64, "float32")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def make(name):
        folder, model = tmp_path_factory.mktemp("relative"), build_reference(RELATIVES[name])
        written, expected = save(model, folder, RELATIVES[name]), run_model(model, TOKENS)
        return SimpleNamespace(folder=folder, model=model, written=written, expected=expected)

    return make


logits = functools.partial(logits_of, TOKENS)


def spec_of(config):
    return describe_config(Fields(config, "config.json"))


@pytest.mark.parametrize("name", RELATIVES)
def test_logits_are_those_of_transformers(case, tmp_path, name):
    made = case(name)
    for model in (made.folder, write_relative_gguf(tmp_path / "m.gguf", name, made.model)):
        assert relative_error(logits(model), made.expected) < FLOAT_TOLERANCE


@pytest.mark.parametrize("name", RELATIVES)
def test_a_config_means_the_same_once_transformers_has_filled_it_in(case, name):
    assert spec_of(case(name).written) == spec_of(RELATIVES[name])


@pytest.mark.parametrize("name", RELATIVES)
def test_quantizing_costs_no_more_than_ggufs_rounding_does_in_transformers(case, name):
    made, model = case(name), round_like_gguf(build_reference(RELATIVES[name]))
    # Two roundings of one size give errors that differ by chance, so the limit has a margin.
    limit = 1.5 * relative_error(run_model(model, TOKENS), made.expected)
    assert relative_error(logits(made.folder, "int8", "int8"), made.expected) < limit


def without_factors(op):
    return {"experts": tuple(replace(each, factor=1.0) for each in op.experts)}


MUTATIONS = {
    "no layer scalar": ("gemma4 dense", Scale, lambda op: {"factor": 1.0}),
    "one input for all layers": ("gemma4 e", Scale, lambda op: {"first": 0}),
    "no projected input": ("gemma4 e", Scale, lambda op: {"accumulate": False}),
    "no factor on the embedding": ("gemma4 e", Embed, lambda op: {"factor": 1.0}),
    "no factor on the second table": ("gemma4 e", EmbedStored, lambda op: {"factor": 1.0}),
    "another activation": ("gemma4 e", Gate, lambda op: {"activation": "sigmoid"}),
    "no factors on experts": ("gemma4 experts", Experts, without_factors),
    "no factor on a branch": ("granite", Scale, lambda op: {"factor": 1.0}),
    "no factor on Q": (
        "muse_glimmer",
        Norm,
        lambda op: {} if op.is_learned else {"weight": np.ones_like(op.weight)},
    ),
    "queries that do not grow": ("ministral3", ScaleByPosition, lambda op: {"strength": 0.0}),
    "another period": ("ministral3", ScaleByPosition, lambda op: {"period": op.period - 1}),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_mutated_operation_is_far_from_the_reference(case, monkeypatch, mutation):
    name, kind, changes = MUTATIONS[mutation]
    mutate(monkeypatch, kind, changes)
    assert relative_error(logits(case(name).folder), case(name).expected) > 20 * FLOAT_TOLERANCE


def test_the_per_layer_table_stays_on_disk(case):
    facts = gather_facts(str(case("gemma4 e").folder), "none")
    assert facts["table_bytes"] == N_TOKENS * 6 * 24 * 4
    with LLM(case("gemma4 e").folder, quant="none", threads=1) as llm:
        assert llm.loaded.engine.backend.weight_bytes == facts["weight_bytes"]
    config = resolve_config(open_checkpoint(case("gemma4 e").folder), check_options())
    assert not [tensor for tensor in config.storages if "tokens_per_layer" in tensor.name]


def test_prompt_tokens_skip_the_layers_that_share_kv(case):
    checkpoint = open_checkpoint(case("gemma4 e").folder)
    spec = describe(checkpoint)
    plan = build_plan(spec, checkpoint)
    assert [each.kv_layer for each in spec.blocks(Attention)] == [None] * 4 + [3, 1]
    assert plan.layer_starts[3] < plan.row_selection < plan.layer_starts[4]
    with LLM(case("gemma4 e").folder, quant="none", activations="float") as llm:
        reply = llm.generate(TOKENS, max_tokens=1, temperature=0, ignore_eos=True)
    assert reply.tokens == [case("gemma4 e").expected[-1].argmax()]


def test_keys_and_values_that_a_sharing_layer_still_stores_are_left_out(case, tmp_path):
    made = case("gemma4 e")
    folder = shutil.copytree(made.folder, tmp_path / "model")
    tensors = load_file(made.folder / "model.safetensors")
    for part in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.language_model.layers.5.self_attn.{part}.weight"] = ONES
    save_file(tensors, folder / "model.safetensors")
    spare = {f"blk.4.attn_{part}.weight": ONES for part in ("k", "v", "k_norm")}
    path = write_relative_gguf(
        tmp_path / "m.gguf", "gemma4 e", made.model, edit=lambda t: t.update(spare)
    )
    for model in (folder, path):
        assert relative_error(logits(model), made.expected) < FLOAT_TOLERANCE


def as_ollamas_gemma4(tensors):
    for layer in (f"blk.{index}." for index in range(3)):
        gate, up = np.split(tensors.pop(f"{layer}ffn_gate_up_exps.weight"), 2, axis=1)
        tensors |= {f"{layer}ffn_gate_exps.weight": gate, f"{layer}ffn_up_exps.weight": up}
        tensors[f"{layer}ffn_gate_inp.per_expert_scale"] = tensors.pop(
            f"{layer}ffn_down_exps.scale"
        )
    tensors |= dict.fromkeys(["v.std_bias", "a.blk.0.ln1.weight", "mm.a.fc.weight"], ONES)


OTHER_LAYOUTS = {  # Ollama's, and the last is that of Granite 4.0's sizes without Mamba layers.
    "gemma4 experts": {
        "metadata": {
            "vision.block_count": 1,
            "audio.block_count": 1,
            "feed_forward_length": [96] * 3,
        },
        "edit": as_ollamas_gemma4,
    },
    "ministral3": {
        "metadata": dict.fromkeys(
            ["rope.scaling.yarn_log_multiplier", "attention.temperature_scale"]
        )
        | {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.7}
        | {"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0, "spatial_merge_size": 2}
        | {"vision.block_count": 1, "image_token_index": 10, "mm.projector_bias": False},
        "edit": lambda tensors: tensors.update({"v.encoder_norm.weight": ONES}),
    },
    "olmo3": {
        "architecture": "olmo3",
        "metadata": {"rope.scaling.yarn_attn_factor": None, "rope.scaling.attn_factor": 1.3},
    },
    "granite": {
        "metadata": {"attention.head_count_kv": [2, 2], "ssm.conv_kernel": 4, "expert_count": 0}
        | {"expert_shared_feed_forward_length": 96, "rope.scaling.finetuned": True}
    },
}


@pytest.mark.parametrize("name", OTHER_LAYOUTS)
def test_other_writers_keys_and_names(case, tmp_path, name):
    path = write_relative_gguf(tmp_path / "m.gguf", name, case(name).model, **OTHER_LAYOUTS[name])
    assert relative_error(logits(path), case(name).expected) < FLOAT_TOLERANCE


def test_inspect_counts_the_parameters_and_only_the_kv_that_is_stored(case):
    made = case("gemma4 e")
    facts = gather_facts(str(made.folder), "none")
    parameters = made.model.model.language_model.parameters()
    assert facts["parameters"] == sum(each.numel() for each in parameters)
    assert facts["kv_bytes_per_token"] <= 4 * 2 * 2 * 32 * 2  # The core pads heads to 32.


def test_a_published_config_gives_its_sizes():
    path = outside.shared("data", "current", "configs", "gemma-4-26B-A4B-it.json")
    spec = spec_of(json.loads(path.read_bytes()))
    found, (local, *_, full) = summarize_layers(spec), spec.blocks(Attention)
    assert (spec.n_layers, spec.head.tied, spec.head.logit_cap) == (30, True, 30)
    assert found["experts"] == {"count": 128, "chosen": 8, "width": 704}
    assert (local.n_kv_heads, local.head_size, local.window) == (8, 256, 1024)
    assert (full.n_kv_heads, full.head_size, full.value_from_key) == (2, 512, True)
    assert np.count_nonzero(full.rope.frequencies) == 64


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma4 dense", {"use_bidirectional_attention": "all"}),
        ("gemma4 dense", {"num_kv_shared_layers": 1}),
        ("gemma4 dense", {"num_kv_shared_layers": 3, "layer_types": [FULL, SLIDING, FULL]}),
        ("gemma4 dense", {"per_layer_config": {"last": {}}}),
        ("gemma4 dense", {"per_layer_config": {"2": {"intermediate_size": 8}}}),
        ("gemma4 dense", {"vocab_size_per_layer_input": 9, "hidden_size_per_layer_input": 8}),
        ("smollm3", {"no_rope_layers": [1]}),
        ("granite", {"logits_scaling": 0}),
    ],
)
def test_a_setting_that_cannot_be_run_is_named(name, changes):
    with pytest.raises(NybbleError, match=f"config.json: {next(iter(changes))}"):
        spec_of(RELATIVES[name] | changes)


def test_divisors_that_are_not_gemma_4s_are_named(case, tmp_path):
    name, wrong = "gemma4 experts", {"rope_freqs.weight": np.full(16, 2)}
    path = write_relative_gguf(
        tmp_path / "m.gguf", name, case(name).model, edit=lambda t: t.update(wrong)
    )
    with pytest.raises(CheckpointError, match=r"rope_freqs\.weight must hold 16 numbers"):
        describe(open_checkpoint(path))
