"""Inkling 2, from a folder and from both layouts of GGUF, against transformers."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import outside
from support.family_checks import logits_of, make_cases, mutate, round_like_gguf
from support.inkling import (
    INKLING,
    LOOP,
    N_SPARE_ROWS,
    SHORT,
    load_reference,
    reference_logits,
    tiny_inkling,
    tiny_inkling_gguf,
)
from support.reference import FLOAT_TOLERANCE, random_tokens, relative_error, run_model
from support.tiny import edit_json, tiny_llama

from nybble import LLM
from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.fields import Fields
from nybble.cli.facts import gather_facts
from nybble.errors import NybbleError, UnsupportedError
from nybble.models import describe_config
from nybble.models import operations as ops
from nybble.models.summary import summarize_layers
from nybble.quantize.source import check_plain, read_source

pytestmark = pytest.mark.slow

TOKENS = random_tokens(70)
SHAPES = {
    "usual": {},
    "a loop at the end": SHORT | {"n_routed_experts": 6},
    "one pass": SHORT | {"loop_config": SHORT["loop_config"] | {"num_passes": 1}},
    "no loop": SHORT | {"loop_config": None, "layer_types": ["hybrid", "hybrid_sliding", "hybrid"]},
}
logits = functools.partial(logits_of, TOKENS)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return make_cases(tmp_path_factory, tiny_inkling, SHAPES, reference_logits, TOKENS)


@pytest.mark.parametrize("name", SHAPES)
def test_logits_are_those_of_transformers(case, tmp_path, name):
    folder, expected = case(name)
    for model in (
        folder,
        tiny_inkling_gguf(tmp_path / "mainline.gguf", **SHAPES[name]),
        tiny_inkling_gguf(tmp_path / "unsloth.gguf", unsloths=True, **SHAPES[name]),
    ):
        assert relative_error(logits(model), expected) < FLOAT_TOLERANCE, model.name


def test_a_checkpoint_and_a_config_as_transformers_saves_them(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(outside.shared("tools"))
    import tiny_families

    folder = tiny_families.build("inkling2_loop", tmp_path / "model", tiny_llama(tmp_path / "t"))
    model = tiny_families.load(folder)
    released = json.loads((folder / "config.json").read_bytes())
    saved = json.loads(model.config.to_json_string())
    del saved["text_config"]["loop_config"]
    first, second = (describe_config(Fields(each, "config.json")) for each in (released, saved))
    assert first == second
    expected = tiny_families.reference_logits(folder, TOKENS)
    # Rounding the cache now and then changes a token's experts, so the typical token is compared.
    assert np.median(np.abs(logits(folder) - expected)) < FLOAT_TOLERANCE * expected.std()


def test_the_releases_nvfp4_and_mxfp8_experts_are_those_that_transformers_unpacks(tmp_path):
    import torch
    from safetensors import torch as files

    torch.manual_seed(0)
    folder, fp8 = tiny_inkling(tmp_path, intermediate_size=64, **SHORT), torch.float8_e4m3fn
    tensors = {k: v.clone() for k, v in files.load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if ".experts." in name]:
        count, n_out, n_in = tensors[name].shape
        if "layers.2." in name:
            tensors[name] = (tensors[name] * 64).to(fp8)
            tensors[f"{name}_scale"] = torch.randint(120, 123, (count, n_out, n_in // 32)).byte()
        else:
            tensors[name] = torch.randint(256, (count, n_out, n_in // 2)).byte()
            tensors[f"{name}_scale"] = (torch.rand(count, n_out, n_in // 16) * 448).to(fp8)
            tensors[f"{name}_amax"] = (torch.rand(count) + 1) / 3
            tensors[f"{name}_outer_scale_denominator"] = torch.tensor([6 * 448.0])
    files.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    expected = reference_logits(folder, TOKENS)
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    edit_json(folder / "config.json", quantization_config=settings)
    assert relative_error(logits(folder), expected) < FLOAT_TOLERANCE


def test_quantizing_costs_no_more_than_ggufs_rounding_does_in_transformers(case, tmp_path):
    folder, expected = case()
    rounded = run_model(round_like_gguf(load_reference(folder)), TOKENS)
    # Two roundings of one size give errors that differ by chance, so the limit has a margin.
    limit = 1.5 * relative_error(rounded, expected)
    path = tiny_inkling_gguf(tmp_path / "m.gguf", kind="Q8_0")
    for model, quant in ((folder, "int8"), (path, "none")):
        assert relative_error(logits(model, quant, "int8", kv="int8"), expected) < limit


def with_profiles(change):
    return lambda op: {"relative": replace(op.relative, profiles=change(op.relative.profiles))}


MUTATIONS = {
    "no sinks": (ops.Attend, lambda _: {"sink_scores": None}),
    "no relative bias": (ops.Attend, lambda _: {"relative": None}),
    "distances reversed": (ops.Attend, with_profiles(lambda each: each[:, ::-1])),
    "the farthest distance lost": (ops.Attend, with_profiles(lambda each: each[:, :-1])),
    "no clip": (ops.ClipHeads, lambda _: {"limit": 1e6}),
    "no scales": (ops.ClipHeads, lambda _: {"scales": None}),
    "queries that do not grow": (ops.ClipHeads, lambda _: {"log_strength": 0.0}),
    "growth from the start": (ops.ClipHeads, lambda _: {"log_floor": 1}),
    "taps reversed": (ops.Convolve, lambda op: {"taps": op.taps[::-1].copy()}),
    "the same taps for every token": (ops.Convolve, lambda _: {"tap_offsets": None}),
    "no cap on the gate": (ops.Experts, lambda op: {"soft_caps": (50, op.soft_caps[1])}),
    "no cap on up": (ops.Experts, lambda op: {"soft_caps": (op.soft_caps[0], 50)}),
    "blocks mixed evenly": (ops.MixBlocks, lambda op: {"query": 0 * op.query}),
    "a block lost": (ops.MixBlocks, lambda op: {"blocks": op.blocks[-2:]}),
    "a large epsilon": (ops.MixBlocks, lambda _: {"epsilon": 1.0}),
    "gates swapped": (ops.BlendMessage, lambda op: {"forget": op.gain, "gain": op.forget}),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutated_operation_is_far_from_the_reference(case, monkeypatch, name):
    mutate(monkeypatch, *MUTATIONS[name])
    folder, expected = case()
    assert relative_error(logits(folder), expected) > 10 * FLOAT_TOLERANCE


def test_inspect_counts_a_looped_layers_weights_once_and_its_state_in_each_pass(case):
    folder, _ = case()
    facts, stored = gather_facts(str(folder), "none"), load_file(folder / "model.safetensors")
    assert facts["parameters"] == sum(t.size for t in stored.values()) - 2 * N_SPARE_ROWS * 64
    assert facts["layers"] == 7 + 2 * 4
    assert facts["state_bytes"] == 15 * 4 * 3 * 64 * 4  # Each visit has four convolutions.
    with LLM(folder, quant="none", threads=1) as llm:
        assert llm.loaded.engine.backend.weight_bytes == facts["weight_bytes"]
        assert llm.loaded.engine.bytes_for(512) == facts["kv_bytes"]


def test_the_published_config_gives_its_sizes():
    path = outside.shared("data", "current", "configs", "Inkling-2-Mini.json")
    spec = describe_config(Fields(json.loads(path.read_bytes()), "config.json"))
    found = summarize_layers(spec)
    assert [layer.number for layer in spec.layers] == [
        *range(6),
        *[*range(6, 18)] * 3,
        *range(18, 24),
    ]
    assert (spec.n_vocab, spec.context, found["positions"]) == (200_058, 1 << 20, "relative")
    assert found["window"] == {"tokens": 1024, "layers": 40}
    assert found["experts"] == {"count": 128, "chosen": 8, "width": 1152}


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("n_shared_experts", {"n_shared_experts": 2}),
        ("q_bias", {"q_bias": True}),
        ("head_dim", {"head_dim": 48}),
        ("unpadded_vocab_size", {"unpadded_vocab_size": 999}),
        ("loop_config.core_start", {"loop_config": LOOP | {"core_start": 3}}),
        ("loop_config.core_end", {"loop_config": LOOP | {"core_end": 8}}),
        ("loop_config.num_passes", {"loop_config": LOOP | {"num_passes": 10**6}}),
    ],
)
def test_a_setting_that_cannot_be_run_is_named(key, change):
    with pytest.raises(NybbleError, match=f"config.json: {key} is"):
        describe_config(Fields(INKLING | change, "config.json"))


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("num_loops", 9, "block_count"),
        ("loop.core_end", 2, "core_end"),
        ("attention.head_count_kv", 3, "head_count_kv"),
        ("attention.sliding_window_pattern", None, "sliding_window_pattern"),
    ],
)
def test_a_key_that_does_not_fit_its_file_is_named(tmp_path, key, value, named):
    with pytest.raises(NybbleError, match=f"{named} is"):
        LLM(tiny_inkling_gguf(tmp_path / "m.gguf", unsloths=True, metadata={key: value}))


def test_the_quantizer_refuses_it_by_name(case):
    with pytest.raises(UnsupportedError, match="Convolve operation"):
        check_plain(read_source(open_checkpoint(case()[0])))
