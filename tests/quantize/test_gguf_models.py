"""A GGUF file is the model that it was made from, or is refused."""

import json
from importlib import metadata

import gguf
import numpy as np
import pytest
from support.families import CONFIGS, N_POSITIONS, build_reference, longrope, save
from support.gguf_writing import (
    copy_on_the_grid,
    on_the_grid,
    plan_gguf,
    round_matrices,
    write_q8_0,
)
from support.reference import FLOAT_TOLERANCE, random_tokens, relative_error, run_model
from support.tiny import CHATML, GPT2, LLAMA, edit_json, tiny_gguf, tiny_llama, tiny_mixtral

from nybble import LLM
from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.generation import default_options
from nybble.errors import OptionError, UnsupportedError
from nybble.models import describe

pytestmark = pytest.mark.slow

TOKENS = random_tokens(N_POSITIONS)
TEXT = "It's 12 <|im_start|>user\nGrüße<|im_end|>"
USUAL_SCALE = {"query_pre_attn_scalar": 32}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
ORIGINAL = {"original_max_position_embeddings": 32}
UNCHANGED = ("llama yarn", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "phi3 partial, short")
WRITTEN = {name: CONFIGS[name] for name in UNCHANGED} | {
    "llama biased": LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "llama3": LLAMA | {"rope_scaling": LLAMA3_ROPE | ORIGINAL, "tie_word_embeddings": True},
    "llama in F16": LLAMA | {"hidden_size": 48},
    "gpt2": GPT2,
    "gemma2": CONFIGS["gemma2"] | USUAL_SCALE,
    "gemma3": CONFIGS["gemma3"] | USUAL_SCALE | {"rope_local_base_freq": 300.0},
    "gemma3 with vision": CONFIGS["gemma3 with vision"]
    | {"text_config": CONFIGS["gemma3"] | USUAL_SCALE},
    "mpt": CONFIGS["mpt"] | {"attn_config": {"clip_qkv": 1.0}},
    **{name: CONFIGS[name] for name in ("falcon 7b", "falcon 40b", "falcon one norm")},
}
SHORTENED = {
    "mistral": (9, "sliding window"),
    "qwen2 windowed": (9, "sliding window"),
    "llama dynamic": (32, "dynamic RoPE scaling"),
}
YARN = CONFIGS["llama yarn"]["rope_scaling"]
REFUSED = [
    (CONFIGS["opt"], "the architecture opt"),
    (CONFIGS["gemma2"], "query_pre_attn_scalar"),
    (WRITTEN["gemma2"], "add_bos_token"),
    (WRITTEN["gemma2"] | {"final_logit_softcapping": None}, "final_logit_softcapping"),
    (WRITTEN["gemma2"] | {"tie_word_embeddings": False}, "tie_word_embeddings of false"),
    (WRITTEN["gemma3"] | {"sliding_window_pattern": 2}, "layers with a sliding window"),
    (CONFIGS["mpt clipped"], "scale of attention scores"),
    (CONFIGS["falcon serial"] | {"bias": False}, "parallel_attn"),
    (CONFIGS["falcon 7b"] | {"bias": True}, "biases beyond those of Q, K and V for falcon"),
    (CONFIGS["qwen3_moe mixed"], "experts in only some layers"),
    (CONFIGS["qwen3_moe"] | {"norm_topk_prob": False}, "norm_topk_prob"),
    (CONFIGS["qwen2"] | {"head_dim": 32}, "a head size of 32"),
    (CONFIGS["qwen3"] | {"rope_scaling": LLAMA3_ROPE | ORIGINAL}, r"RoPE scaling \(llama3\)"),
    (LLAMA | {"hidden_act": "relu"}, "the activation relu"),
    (LLAMA | {"rope_scaling": YARN | {"attention_factor": 2.0}}, r"RoPE scaling \(yarn\)"),
    (LLAMA | {"rope_scaling": YARN | {"beta_slow": 0.1}}, r"RoPE scaling \(yarn\)"),
    (LLAMA | {"rope_scaling": longrope(8) | ORIGINAL}, r"RoPE scaling \(longrope\)"),
]


def save_on_the_grid(config, folder):
    model = build_reference(config)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data = on_the_grid(parameter.data)
    save(model, folder, config)
    edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>", add_bos_token=True)
    return model


def run(model, n_tokens=N_POSITIONS):
    options = {} if model.name == "out.gguf" else {"quant": "none"}
    with LLM(model, context=n_tokens, activations="float", **options) as llm:
        return llm.logits(TOKENS[:n_tokens]), llm.tokenize(TEXT)


@pytest.mark.parametrize("name", WRITTEN)
def test_each_family_gives_the_logits_of_transformers(tmp_path, name, notices):
    model = save_on_the_grid(WRITTEN[name], tmp_path / "model")
    logits, ids = run(write_q8_0(tmp_path / "model", tmp_path / "out.gguf"))
    assert relative_error(logits, run_model(model, TOKENS)) < FLOAT_TOLERANCE
    assert ids == [256, *b"It's 12 ", 257, *"user\nGrüße".encode(), 258]
    # Every reader of GGUF strips the white space after Phi-3's tokens, unlike this tokenizer.
    told = ["beside an added token" in notice for notice in notices() if "GGUF" in notice]
    assert told == [True] * name.startswith("phi3")


@pytest.mark.parametrize("name", SHORTENED)
def test_the_context_ends_where_a_trait_without_a_key_begins(tmp_path, name, notices):
    model, (length, trait) = save_on_the_grid(CONFIGS[name], tmp_path / "model"), SHORTENED[name]
    path = write_q8_0(tmp_path / "model", tmp_path / "out.gguf")
    assert f"{trait}, so the file states a context of {length} tokens" in notices()[0]
    with open_checkpoint(path) as written:
        assert written.config[f"{written.config['general.architecture']}.context_length"] == length
    assert relative_error(run(path, length)[0], run_model(model, TOKENS[:length])) < FLOAT_TOLERANCE


@pytest.mark.parametrize("name", ["chatglm3", "qwen1"])
def test_families_that_transformers_lacks(tmp_path, name):
    folder = copy_on_the_grid(name, tmp_path / "model")
    (logits, ids), expected = run(write_q8_0(folder, tmp_path / "out.gguf"), 32), run(folder, 32)
    assert relative_error(logits, expected[0]) < FLOAT_TOLERANCE
    assert ids == expected[1]


@pytest.mark.parametrize(("config", "trait"), REFUSED)
def test_what_gguf_cannot_express_is_refused_by_name(tmp_path, config, trait):
    save(build_reference(config), tmp_path, config)
    with pytest.raises(UnsupportedError, match=f"cannot be written as GGUF.*{trait}.*AWQ or GPTQ"):
        plan_gguf(tmp_path)


def test_an_unknown_quant_is_refused(tmp_path):
    with pytest.raises(OptionError, match=r"Q4_K_M.*not 'IQ1_S'"):
        plan_gguf(tiny_llama(tmp_path), "IQ1_S")


def typed_keys(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (f.types, f.contents()) for key, f in fields.items() if key[:5] != "GGUF."}


def test_a_gguf_source_keeps_its_keys_and_names(tmp_path):
    def edit(tensors):
        round_matrices(tensors)
        tensors["rope_freqs.weight"] = np.linspace(1, 4, 8, dtype="float32")

    extra = {"general.license": "mit", "general.tags": ["a", "b"], "general.file_type": 1}
    options = {"kind": "F16", "edit": edit, "metadata": extra, "attention_bias": True}
    whole = tiny_gguf(tmp_path / "whole.gguf", **options)
    path = write_q8_0(tiny_gguf(tmp_path / "parts.gguf", split=9, **options), tmp_path / "out.gguf")
    uint32 = [gguf.GGUFValueType.UINT32]
    changed = {"general.file_type": (uint32, 7), "general.quantization_version": (uint32, 2)}
    text = [gguf.GGUFValueType.STRING]
    changed["general.quantized_by"] = (text, f"nybble {metadata.version('nybble')}")
    assert typed_keys(path) == typed_keys(whole) | changed | {"quantize.method": (text, "rtn")}
    before, after = (
        {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}
        for file in (whole, path)
    )
    assert after.keys() == before.keys()
    assert all(np.array_equal(after[name], before[name]) for name in before)


def test_stacked_experts_of_a_gguf_source(tmp_path):
    source = tiny_mixtral(tmp_path / "source.gguf", kind="F32")
    before, after = (
        {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}
        for file in (source, write_q8_0(source, tmp_path / "out.gguf"))
    )
    assert after.keys() == before.keys()
    assert np.array_equal(after["blk.1.ffn_gate_inp.weight"], before["blk.1.ffn_gate_inp.weight"])
    for name, values in before.items():  # half a step, which is at most twice the usual one
        assert np.abs(after[name] - values).max() <= np.abs(values).max() / 127


def test_sampling_defaults_end_tokens_and_template_are_kept(tmp_path):
    folder = tiny_llama(tmp_path / "model")
    settings = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}
    edit_json(folder / "generation_config.json", **settings, eos_token_id=[256, 257], min_p=0.125)
    keys = typed_keys(write_q8_0(folder, tmp_path / "out.gguf"))
    assert keys["general.sampling.top_k"] == ([gguf.GGUFValueType.INT32], 20)
    assert keys["tokenizer.chat_template"][1] == CHATML
    with open_checkpoint(folder) as before, open_checkpoint(tmp_path / "out.gguf") as after:
        expected = default_options(before.sampling_defaults, is_gguf=False)
        assert default_options(after.sampling_defaults, is_gguf=True) == expected
        assert after.end_tokens == {256, 257, 258}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2, 3]}))
    with pytest.raises(UnsupportedError, match="so many end tokens"):
        plan_gguf(folder)


@pytest.mark.parametrize("in_files", [False, True], ids=["listed", "in files"])
def test_every_named_chat_template_is_kept(tmp_path, in_files):
    folder, tool_use = tiny_llama(tmp_path / "model"), "{{ tools | tojson }}" + CHATML
    if in_files:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(tool_use)
        (folder / "chat_template.jinja").write_text(CHATML)
    else:
        listed = [
            {"name": "default", "template": CHATML},
            {"name": "tool_use", "template": tool_use},
        ]
        edit_json(folder / "tokenizer_config.json", chat_template=listed)
    keys = typed_keys(write_q8_0(folder, tmp_path / "out.gguf"))
    names = gguf.Keys.Tokenizer
    assert keys[names.CHAT_TEMPLATE][1] == CHATML
    assert keys[names.CHAT_TEMPLATE_N.format(name="tool_use")][1] == tool_use
    assert keys[names.CHAT_TEMPLATES][1] == ["tool_use"]


def test_a_mistral_without_a_window_is_not_taken_for_the_first_one(tmp_path):
    config = {"model_type": "mistral", "sliding_window": None, "max_position_embeddings": 32768}
    path = write_q8_0(tiny_llama(tmp_path / "my-mistral", **config), tmp_path / "out.gguf")
    with open_checkpoint(path) as written:
        assert describe(written).default_context == 32768
