"""gpt-oss, LFM, Nemotron-H, Granite 4.0 and GLM-4.7-Flash against transformers."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import outside
from support.family_checks import logits_of, mutate
from support.hybrids import HYBRIDS, hybrid_gguf_parts, save_hybrid, write_hybrid_gguf
from support.reference import (
    FLOAT_TOLERANCE,
    INT8_TOLERANCE,
    random_tokens,
    relative_error,
    run_model,
)
from support.tiny import write_gguf

from nybble.backends.cpu.cache import kv_bytes_per_token
from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.fields import Fields
from nybble.cli.facts import gather_facts
from nybble.errors import UnsupportedError
from nybble.models import build_plan, describe, describe_config
from nybble.models import operations as ops
from nybble.models.summary import summarize_layers
from nybble.quantize.source import check_plain, read_source

pytestmark = pytest.mark.slow

# With this seed, no choice of experts is so close that rounding the cache could change it.
TOKENS = random_tokens(70, seed=3)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("hybrid")
        return folder, run_model(save_hybrid(name, folder), TOKENS)

    return make


logits = functools.partial(logits_of, TOKENS)


@pytest.mark.parametrize("name", HYBRIDS)
def test_logits_are_those_of_transformers(case, tmp_path, name):
    folder, expected = case(name)
    for model in [folder, write_hybrid_gguf(tmp_path / "m.gguf", name, folder)]:
        assert relative_error(logits(model), expected) < FLOAT_TOLERANCE, model.name


@pytest.mark.parametrize("name", HYBRIDS)
def test_weights_and_the_cache_can_be_quantized_on_load(case, name):
    folder, expected = case(name)
    # Rounding now and then changes a token's experts, so the typical token is compared.
    errors = np.abs(logits(folder, "int8", "int8", kv="int8") - expected)
    assert np.median(errors) < INT8_TOLERANCE * expected.std()


@pytest.mark.parametrize("name", HYBRIDS)
def test_inspect_counts_every_parameter(case, name):
    folder, _ = case(name)
    stored = load_file(folder / "model.safetensors").values()
    assert gather_facts(str(folder), "none")["parameters"] == sum(each.size for each in stored)


def _experts_with(**changes):
    return lambda op: {"experts": tuple(replace(each, **changes) for each in op.experts)}


def _routing_with(**changes):
    return lambda op: {"sigmoid": replace(op.sigmoid, **changes)}


def _reversed(field):
    return lambda op: {field: getattr(op, field)[::-1].copy()}


NEMOTRON = "nemotron_h experts"
MUTATIONS = {
    "no sinks": ("gpt_oss", ops.Attend, lambda _: {"sinks": None}),
    "a shorter window": ("gpt_oss", ops.Attend, lambda op: {"window": op.window and 8}),
    "no clamps": ("gpt_oss", ops.Experts, lambda _: {"activation": "silu"}),
    "no gate bias": ("gpt_oss", ops.Experts, _experts_with(gate_bias=None)),
    "no up bias": ("gpt_oss", ops.Experts, _experts_with(up_bias=None)),
    "no down bias": ("gpt_oss", ops.Experts, _experts_with(down_bias=None)),
    "an activated gate": ("lfm2", ops.Gate, lambda _: {"activation": "silu"}),
    "reversed taps": ("lfm2", ops.Convolve, _reversed("taps")),
    "a softmax": ("lfm2_moe", ops.Experts, lambda _: {"sigmoid": None}),
    "no routing bias": ("lfm2_moe", ops.Experts, _routing_with(bias=None)),
    "no renormalizing": ("lfm2_moe", ops.Experts, lambda _: {"renormalize": False}),
    "no head gates": ("lfm3", ops.Gate, lambda op: {"gate": op.source} if op.activation else {}),
    "no routing factor": (NEMOTRON, ops.Experts, _routing_with(factor=1.0)),
    "no square": (NEMOTRON, ops.Experts, lambda _: {"activation": "relu"}),
    "one group": (NEMOTRON, ops.Norm, lambda _: {"n_groups": 1}),
    "reversed decays": (NEMOTRON, ops.SelectiveScan, _reversed("decay")),
    "reversed step biases": (NEMOTRON, ops.SelectiveScan, _reversed("step_bias")),
    "reversed skips": (NEMOTRON, ops.SelectiveScan, _reversed("skip")),
    "reversed heads": ("glm", ops.HeadLinear, lambda op: {"heads": op.heads[::-1]}),
    "values from the start": ("glm", ops.HeadLinear, lambda _: {"first": 0}),
    "no rotation": ("glm", ops.StoreKV, lambda _: {"rope": None}),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_mutated_operation_is_far_from_the_reference(case, monkeypatch, mutation):
    name, kind, changes = MUTATIONS[mutation]
    mutate(monkeypatch, kind, changes)
    folder, expected = case(name)
    assert relative_error(logits(folder), expected) > 10 * FLOAT_TOLERANCE


def test_gpt_oss_keeps_its_unrounded_ramp_in_a_file_that_does_not_mention_it(case, tmp_path):
    folder, expected = case("gpt_oss")
    for truncate, is_right in [(None, True), (True, False)]:
        keys = {"rope.scaling.yarn_truncate": truncate}
        path = write_hybrid_gguf(tmp_path / f"{truncate}.gguf", "gpt_oss", folder, metadata=keys)
        assert (relative_error(logits(path), expected) < FLOAT_TOLERANCE) == is_right


def test_glm_is_routed_by_sigmoids_in_a_file_that_does_not_say_so(case, tmp_path):
    folder, expected = case("glm")
    keys = {"expert_gating_func": None, "block_count": 3, "nextn_predict_layers": 1}
    entries, tensors = hybrid_gguf_parts("glm", folder, metadata=keys)
    tensors["blk.2.nextn.enorm.weight"] = np.ones(64, "float32")
    path = write_gguf(tmp_path / "m.gguf", entries, tensors)
    assert relative_error(logits(path), expected) < FLOAT_TOLERANCE


def test_glm_caches_only_its_latent(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    expected = run_model(save_hybrid("glm", tmp_path, **sizes), TOKENS)
    assert relative_error(logits(tmp_path), expected) < FLOAT_TOLERANCE
    with open_checkpoint(tmp_path) as checkpoint:
        plan = build_plan(describe(checkpoint), checkpoint)
    assert kv_bytes_per_token(plan, "float16") == 2 * 576 * 2  # two layers of two-byte values


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gpt_oss", "swiglu_limit", 5.0),
        ("granite", "time_step_limit", [0.0, 1.0]),
        (NEMOTRON, "moe_latent_size", 32),
        (NEMOTRON, "n_group", 2),
        (NEMOTRON, "n_groups", 8),
        ("glm", "q_lora_rank", None),
        ("glm", "kv_lora_rank", 48),
        ("glm", "rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
    ],
)
def test_other_arithmetic_is_refused_by_its_key(name, key, value):
    with pytest.raises(UnsupportedError, match=key):
        describe_config(Fields(HYBRIDS[name] | {key: value}, "config.json"))


@pytest.mark.parametrize(
    "keys", [{"rope.scaling.type": "yarn"}, {"expert_gating_func": 1}, {"expert_group_count": 2}]
)
def test_deepseeks_own_files_are_refused(case, tmp_path, keys):
    path = write_hybrid_gguf(tmp_path / "m.gguf", "glm", case("glm")[0], metadata=keys)
    with pytest.raises(UnsupportedError, match=next(iter(keys))):
        logits(path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gpt_oss", "with sinks"),
        ("lfm2", "Convolve"),
        (NEMOTRON, "Convolve"),
        ("glm", "latent cache"),
    ],
)
def test_the_quantizer_refuses_by_name(case, name, cause):
    checkpoint = open_checkpoint(case(name)[0])
    with pytest.raises(UnsupportedError, match=f"quantizer.*{cause}"):
        check_plain(read_source(checkpoint))


@pytest.mark.parametrize(
    ("file", "sizes"),
    [
        ("gpt-oss-20b", {"window": {"tokens": 128, "layers": 12}, "ffn_width": 2880}),
        ("LFM2-1.2B", {"ffn_width": 8192, "head_size": 64}),
        (
            "Nemotron-3-Nano-30B-A3B",
            {
                "positions": "none",
                "mamba": {"layers": 23, "heads": 64, "head_size": 64, "state_size": 128},
            },
        ),
    ],
)
def test_a_published_config_gives_its_sizes(file, sizes):
    path = outside.shared("data", "current", "configs", f"{file}.json")
    found = summarize_layers(describe_config(Fields(json.loads(path.read_bytes()), "config.json")))
    assert {key: found[key] for key in sizes} == sizes
