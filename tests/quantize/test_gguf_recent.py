"""Today's families as GGUF files, beside the layouts of llama.cpp's converter."""

import functools
import re

import gguf
import numpy as np
import pytest
from support import hybrids, inkling, qwen3_5, qwen4, relatives
from support.families import N_POSITIONS, build_reference, save
from support.gguf_writing import plan_gguf
from support.mtp import FAMILIES as WITH_MTP
from support.reference import FLOAT_TOLERANCE, random_tokens, relative_error
from support.tiny import edit_json
from support.written import RECENT, SQUARE_HEADS, quantize, with_mtp, write_floats

from nybble import LLM
from nybble.errors import UnsupportedError

pytestmark = pytest.mark.slow

TOKENS = random_tokens(N_POSITIONS)
# The converter writes these even for models in which they have no effect.
IDLE_KEYS = re.compile(
    r"vocab_size|full_attention_interval|(expert_(shared_)?)?feed_forward_length|ple.image_token_id"
    r"|expert_(group_)?(used_)?count|rope.(dimension_count|freq_base|scaling.finetuned)"
)


def read(path):
    file = gguf.GGUFReader(path)
    prefix = file.fields["general.architecture"].contents()
    keys = {k: f.contents() for k, f in file.fields.items() if k.startswith(f"{prefix}.")}
    return keys, {tensor.name: tensor for tensor in file.tensors}


def logits_of(model):
    with LLM(model, quant="none", activations="float", context=N_POSITIONS, threads=1) as llm:
        return llm.logits(TOKENS)


def assert_same_file(path, expected_path):
    (keys, tensors), (expected_keys, expected) = read(path), read(expected_path)
    assert tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        # GGUF lists the last axis first, and llama.cpp pads shapes with ones.
        shapes = [np.trim_zeros(each.shape - 1, "b").tolist() for each in (tensors[name], tensor)]
        assert shapes[0] == shapes[1], name
        values = tensors[name].data.ravel()
        np.testing.assert_allclose(values, tensor.data.ravel(), 1e-6, 1e-7, err_msg=name)
    for key, value in expected_keys.items():
        if not IDLE_KEYS.fullmatch(key.partition(".")[2]):
            np.testing.assert_allclose(*np.broadcast_arrays(keys[key], value), 1e-6, err_msg=key)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def make(name):
        RECENT[name](folder := tmp_path_factory.mktemp("family") / "model")
        return folder

    return make


@pytest.mark.parametrize("name", RECENT)
def test_a_file_of_floats_is_the_same_model_and_so_is_one_made_from_it(folder_of, name, tmp_path):
    """Other tests compare each folder's logits with those of transformers."""
    expected = logits_of(folder_of(name))
    first = write_floats(folder_of(name), tmp_path / "first.gguf")
    second = write_floats(first, tmp_path / "second.gguf")
    assert relative_error(logits_of(first), expected) < FLOAT_TOLERANCE
    assert relative_error(logits_of(second), expected) < FLOAT_TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4 e", "lfm2_moe", "inkling loop"])
def test_the_whole_job_keeps_the_logits_and_leaves_small_tensors_as_floats(
    folder_of, name, tmp_path
):
    path = quantize(folder_of(name), tmp_path / "out.gguf")
    errors = map(relative_error, logits_of(path), logits_of(folder_of(name)))
    assert np.median(list(errors)) < 0.15  # Qwen's tiny states magnify the rounding.
    for key, tensor in read(path)[1].items():
        if re.search(r"conv(1d)?\.weight|ffn_gate_inp|ssm_[ad]|norm|query|bias", key):
            assert tensor.tensor_type.name == "F32", key
        elif re.search(r"_exps|attn_(q|output)\.|^token_embd\.", key):
            assert tensor.tensor_type.name == "Q8_0", key


def test_a_table_is_rounded_a_shard_at_a_time(folder_of, tmp_path, monkeypatch):
    whole = write_floats(folder_of("gemma4 e"), tmp_path / "whole.gguf")
    monkeypatch.setattr("nybble.quantize.source._SHARD_WEIGHTS", 144 * 100)
    shapes = [each.shape for each in plan_gguf(whole)[0].plan.tables_on_disk]
    assert shapes == [(100, 144), (100, 144), (60, 144)]
    cut = write_floats(folder_of("gemma4 e"), tmp_path / "cut.gguf")
    assert cut.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("family", WITH_MTP)
def test_qwen_and_glm_with_their_mtp_layer_are_laid_out_as_by_the_converter(family, tmp_path):
    converted = with_mtp(family)(tmp_path / "model")
    assert_same_file(write_floats(tmp_path / "model", tmp_path / "a.gguf"), converted)
    assert_same_file(write_floats(converted, tmp_path / "b.gguf"), converted)


@pytest.mark.parametrize(
    "name", ["lfm2_moe", "lfm3", "nemotron_h", "nemotron_h experts", "granite", "granite experts"]
)
def test_hybrids_are_laid_out_as_by_the_converter(name, folder_of, tmp_path):
    folder = folder_of(name.replace("granite", "granite hybrid"))
    converted = hybrids.write_hybrid_gguf(tmp_path / "theirs.gguf", name, folder)
    assert_same_file(write_floats(folder, tmp_path / "ours.gguf"), converted)


@pytest.mark.parametrize("name", ["gemma4 unified", "muse_glimmer", "granitemoe", "qwen2_moe"])
def test_relatives_have_the_names_of_the_gguf_package(name, folder_of, tmp_path):
    model = build_reference(relatives.RELATIVES[name])
    converted = relatives.write_relative_gguf(tmp_path / "theirs.gguf", name, model)
    assert_same_file(write_floats(folder_of(name), tmp_path / "ours.gguf"), converted)


@pytest.mark.parametrize(
    "write",
    [
        functools.partial(qwen3_5.tiny_qwen3_5_gguf, fused=True, **qwen3_5.NEXT),
        functools.partial(qwen4.tiny_qwen4_gguf, fused=True),
        functools.partial(inkling.tiny_inkling_gguf, unsloths=True, **inkling.SHORT),
    ],
    ids=["rows by key head", "fused matrices", "scaled experts and spare rows"],
)
def test_a_gguf_source_keeps_its_layout(write, tmp_path):
    source = write(tmp_path / "source.gguf")
    path = write_floats(source, tmp_path / "out.gguf")
    assert read(path)[1].keys() == {name for name in read(source)[1] if "exps.scale" not in name}
    assert relative_error(logits_of(path), logits_of(source)) < FLOAT_TOLERANCE


def relative(name):
    config = relatives.RELATIVES[name]
    return lambda folder: save(build_reference(config), folder, config)


@pytest.mark.parametrize(
    ("write", "trait"),
    [
        (qwen3_5.tiny_qwen3_5, "linear_value_head_dim"),
        (functools.partial(qwen4.tiny_qwen4, base=qwen4.DENSE), "without any experts"),
        (functools.partial(qwen4.tiny_qwen4, **SQUARE_HEADS), "ple_embed_dim"),
        (functools.partial(RECENT["qwen4"], output_gate_type="silu"), "gate_activation"),
        (functools.partial(RECENT["qwen3_next"], norm_topk_prob=False), "norm_topk_prob"),
        (functools.partial(hybrids.save_hybrid, "lfm2"), "conv_bias"),
        (functools.partial(RECENT["lfm2_moe"], routed_scaling_factor=2.0), "factor of 2"),
        (functools.partial(RECENT["glm"], rope_interleave=False), "rope_interleave"),
        (relative("gemma4 e"), "layers that share keys and values"),
    ],
)
def test_what_llama_cpp_would_not_run_alike_is_refused_by_name(write, trait, tmp_path):
    write(tmp_path)
    with pytest.raises(UnsupportedError, match=f"cannot be written as GGUF.*{trait}"):
        plan_gguf(tmp_path)


def test_gemma_4_gets_the_start_token_that_only_its_template_writes(tmp_path):
    RECENT["gemma4 unified"](tmp_path / "model")
    edit_json(tmp_path / "model" / "tokenizer_config.json", add_bos_token=False)
    fields = gguf.GGUFReader(write_floats(tmp_path / "model", tmp_path / "out.gguf")).fields
    assert fields["tokenizer.ggml.add_bos_token"].contents()
    assert fields["tokenizer.ggml.bos_token_id"].contents() == 256
