"""Qwen4, from a folder and from GGUF, against transformers."""

import functools
import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import outside
from support.family_checks import logits_of, make_cases, mutate
from support.qwen3_5 import FULL, LINEAR, with_layers
from support.qwen4 import (
    CONSTANTS,
    DENSE,
    END,
    QWEN4,
    reference_logits,
    tiny_qwen4,
    tiny_qwen4_gguf,
)
from support.reference import (
    FLOAT_TOLERANCE,
    INT8_TOLERANCE,
    random_tokens,
    relative_error,
)

from nybble import LLM
from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.fields import Fields
from nybble.cli.facts import gather_facts
from nybble.errors import CheckpointError, NybbleError, UnsupportedError
from nybble.loading import check_options, resolve_config
from nybble.models import describe_config
from nybble.models import operations as ops
from nybble.models.summary import summarize_layers
from nybble.quantize.source import check_plain, read_source

pytestmark = pytest.mark.slow

TOKENS = random_tokens(90)  # The budget of 16 tokens is passed in the first of two pages.
TOKENS[20], TOKENS[40:42], TOKENS[60:63] = END, [END, END], [END, 9, END]
SHAPES = {
    "usual": {},
    "three streams, with a delta net last": {"hc_count": 3, "layer_types": [FULL, LINEAR]},
    "dense": {"base": DENSE, "output_gate_type": None, "layer_types": [LINEAR, FULL]},
}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return make_cases(tmp_path_factory, tiny_qwen4, SHAPES, reference_logits, TOKENS)


logits = functools.partial(logits_of, TOKENS)


@pytest.mark.parametrize("name", SHAPES)
def test_logits_are_those_of_transformers(case, tmp_path, name):
    folder, expected = case(name)
    assert relative_error(logits(folder), expected) < FLOAT_TOLERANCE
    for fused in (False, True) if name != "dense" else ():
        path = tiny_qwen4_gguf(tmp_path / f"{fused}.gguf", fused=fused, **SHAPES[name])
        assert relative_error(logits(path), expected) < FLOAT_TOLERANCE


@pytest.mark.parametrize("ratios", [[0, 0, 0], None])
def test_attention_is_sparse_although_the_converter_lost_its_ratios(case, tmp_path, ratios):
    path = tiny_qwen4_gguf(tmp_path / "m.gguf", metadata={"attention.compress_ratios": ratios})
    assert relative_error(logits(path), case()[1]) < FLOAT_TOLERANCE


def test_layers_that_draft_tokens_are_left_out(case, tmp_path):
    keys = {
        "block_count": 4,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [True, True, False, False],
        "attention.compress_ratios": [0, 0, 0, 4],
    }
    added = {"blk.3.nextn.hc_head_norm.weight": np.ones(256, "float32")}
    path = tiny_qwen4_gguf(tmp_path / "m.gguf", metadata=keys, edit=lambda t: t.update(added))
    assert relative_error(logits(path), case()[1]) < FLOAT_TOLERANCE


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", "IQ4_NL"])
def test_a_quantized_table_gives_the_rows_that_gguf_dequantizes(tmp_path, kind):
    import gguf

    name = "per_layer_token_embd.weight"
    path = tiny_qwen4_gguf(tmp_path / "a.gguf", kind=lambda each: kind if each == name else "F32")
    (table,) = (each for each in gguf.GGUFReader(path).tensors if each.name == name)
    floats = {name: gguf.dequantize(table.data, table.tensor_type)}
    same = tiny_qwen4_gguf(tmp_path / "b.gguf", edit=lambda tensors: tensors.update(floats))
    assert np.array_equal(logits(path), logits(same))


@pytest.mark.parametrize("options", [{"quant": "int8", "activations": "int8"}, {"kv": "int8"}])
def test_rounding_moves_the_typical_logit_little(case, options):
    """It also changes some tokens' experts and blocks, which moves those tokens far."""
    folder, expected = case()
    errors = np.abs(logits(folder, **options) - expected)
    assert np.median(errors) < INT8_TOLERANCE * expected.std()


def rehashed(**changes):
    return lambda op: {"hashing": replace(op.hashing, **changes)}


_REVERSED = tuple(CONSTANTS["layer_multipliers"][::-1].tolist())
MUTATIONS = {
    "one norm for all streams": (ops.Norm, lambda _: {"n_groups": 1}),
    "streams gate themselves": (ops.MixStreams, lambda op: {"gates": op.source}),
    "streams replaced": (ops.WriteStreams, lambda _: {"gates": None}),
    "keys as queries": (ops.GateByKeys, lambda op: {"queries": op.keys}),
    "no end token": (ops.EmbedNgrams, rehashed(end_token=259)),
    "multipliers reversed": (ops.EmbedNgrams, rehashed(multipliers=_REVERSED)),
    "shards reversed": (ops.EmbedNgrams, lambda op: {"table": op.table[::-1]}),
    "rows halved": (ops.EmbedNgrams, lambda _: {"factor": 0.5}),
    "index keys not rotated": (ops.StoreIndex, lambda op: {"rope": still(op.rope)}),
    "index queries not rotated": (ops.ChooseBlocks, lambda op: {"rope": still(op.rope)}),
}


def still(rope):
    return replace(rope, frequencies=0 * rope.frequencies)


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutated_operation_is_far_from_the_reference(case, monkeypatch, name):
    mutate(monkeypatch, *MUTATIONS[name])
    folder, expected = case()
    assert relative_error(logits(folder), expected) > 20 * FLOAT_TOLERANCE


def test_dense_attention_is_exact_only_within_the_budget_and_one_unfinished_block(case, tmp_path):
    dense, expected = logits(tiny_qwen4(tmp_path, indexer_budget=128)), case()[1]
    assert relative_error(dense[:19], expected[:19]) < FLOAT_TOLERANCE
    assert relative_error(dense[19:], expected[19:]) > 20 * FLOAT_TOLERANCE


def test_inspect_counts_the_table_as_parameters_but_not_as_memory(case, tmp_path):
    folder, _ = case()
    facts, stored = gather_facts(str(folder), "none"), load_file(folder / "model.safetensors")
    assert facts["parameters"] == sum(t.size for t in stored.values() if t.dtype.kind == "f")
    assert facts["table_bytes"] == 432 * 32 * 4
    assert facts["kv_bytes_per_token"] == 2 * 2 * 32 * 2 + 32 * 2 // 4  # K, V and the index

    def lengthen(tensors):
        tensors["per_layer_token_embd.weight"] = np.zeros((9000, 32), "float32")

    longer = tiny_qwen4_gguf(tmp_path / "m.gguf", edit=lengthen)
    with LLM(longer, quant="none", threads=1) as llm:
        assert llm.loaded.engine.backend.weight_bytes == facts["weight_bytes"]
        assert llm.loaded.engine.bytes_for(512) == facts["kv_bytes"]


def test_past_the_budget_a_token_reads_more_of_the_index_alone(case):
    costs = resolve_config(open_checkpoint(case()[0]), check_options()).costs
    assert costs.kv_read_bytes(500) - costs.kv_read_bytes(100) == 400 * 32 * 2 // 4


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file shrink.")
@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_table_that_changes_while_the_model_runs_is_named(tmp_path, is_truncated):
    path = tiny_qwen4_gguf(tmp_path / "m.gguf")
    os.utime(path, (0, 0))  # The system's clock may not tick between the two writes.
    with LLM(path, threads=1) as llm:
        llm.logits(TOKENS[:5])
        if is_truncated:
            os.truncate(path, 1000)
        else:
            path.write_bytes(path.read_bytes()[::-1])
        with pytest.raises(CheckpointError, match=r"m\.gguf was truncated"):
            llm.logits(TOKENS)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_rows_that_were_read_do_not_stay_resident(tmp_path):
    path = tiny_qwen4_gguf(tmp_path / "m.gguf")
    with LLM(path, threads=1) as llm:
        llm.logits(TOKENS)
        with open("/proc/self/smaps", encoding="utf-8") as mappings:
            mapping = mappings.read().partition(str(path))[2]
    assert mapping.partition("Rss:")[2].split()[0] == "0"


def test_the_published_config_gives_its_sizes():
    path = outside.shared("data", "current", "configs", "Qwen3.8-Flash-Next.json")
    found = summarize_layers(describe_config(Fields(json.loads(path.read_bytes()), "config.json")))
    assert found["sparse_attention"] == {"tokens": 2048, "layers": 12}
    assert (found["streams"], found["experts"]["count"], found["heads"]) == (4, 512, 24)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("indexer_compress_ratio", 8),
        ("indexer_kv_heads", 2),
        ("indexer_budget", 18),
        ("indexer_head_dim", 48),
        ("hc_count", 1),
        ("ple_layer_ids", [4]),
        ("ple_embed_dim", 130),
        ("ple_conv_kernel_size", 7),
        ("eos_token_id", None),
        ("output_gate_type", "relu"),
    ],
)
def test_a_setting_that_cannot_be_run_is_named(key, value):
    with pytest.raises(NybbleError, match=f"config.json: {key} is"):
        describe_config(Fields(with_layers(QWEN4 | {key: value}), "config.json"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.compress_ratios", [0, 0, 8], "compress_ratios is"),
        ("ple.layers", [3], r"ple\.layers is"),
        ("ple.head_offsets", [0, 1], "head_offsets is"),
        ("ple.head_offsets", [0, 1, 2, 400], "432 rows"),
        ("ple.head_vocab_sizes", [0, 1, 2, 3], "432 rows"),
    ],
)
def test_a_key_that_does_not_fit_its_file_is_named(tmp_path, key, value, message):
    with pytest.raises(NybbleError, match=message):
        LLM(tiny_qwen4_gguf(tmp_path / "m.gguf", metadata={key: value}))


@pytest.mark.parametrize(
    ("name", "message"), [("shard_11.weight", "396 rows"), ("layer_multipliers", "multipliers")]
)
def test_a_missing_part_of_the_table_is_named(tmp_path, name, message):
    def remove(tensors):
        del tensors[next(key for key in tensors if key.endswith(name))]

    with pytest.raises(CheckpointError, match=message):
        LLM(tiny_qwen4(tmp_path, edit=remove))


def test_the_quantizer_refuses_it_by_name(case):
    with pytest.raises(UnsupportedError, match="WriteStreams operation"):
        check_plain(read_source(open_checkpoint(case()[0])))
