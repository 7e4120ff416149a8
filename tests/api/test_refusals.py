"""Bad input gets a NybbleError that names the cause, at the call, and the model works after it."""

import asyncio
import copy
import itertools
import math
import pickle
import threading

import numpy as np
import pytest
from support.tiny import N_TOKENS, tiny_gguf, tiny_gpt2, tiny_llama

from nybble import LLM, NybbleError, loading
from nybble.errors import (
    CheckpointError,
    ContextOverflowError,
    InputError,
    OptionError,
    TemplateError,
)

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Hi"}]
NEVER_A_NUMBER = ["1", True, math.nan, math.inf, [1], 1j]
BAD_OPTIONS = {
    "max_tokens": [-2, 1.5, -(10**5000), *NEVER_A_NUMBER],
    "temperature": [-0.1, 10**400, *NEVER_A_NUMBER],
    "top_k": [-2, 2.0, *NEVER_A_NUMBER],
    "top_p": [-0.1, 1.1, *NEVER_A_NUMBER],
    "min_p": [-0.1, 1.1, *NEVER_A_NUMBER],
    **{
        name: [-0.1, 1.1, *NEVER_A_NUMBER]
        for name in ("typical_p", "xtc_probability", "xtc_threshold")
    },
    **{name: [-2, *NEVER_A_NUMBER] for name in ("top_n_sigma", "dry_multiplier", "dry_base")},
    **{name: [-2, 1.5] for name in ("dry_allowed_length", "dry_penalty_last_n")},
    "dry_sequence_breakers": ["a", [1], ["a" * 257], ["a"] * 257],
    "repeat_penalty": [0, -1, *NEVER_A_NUMBER],
    "presence_penalty": [1e300, *NEVER_A_NUMBER],
    "frequency_penalty": [-math.inf, *NEVER_A_NUMBER],
    "seed": [-2, 2**64, *NEVER_A_NUMBER],
    "logit_bias": [
        [(1, 1.0)],
        {"1": 1},
        {-1: 1},
        {N_TOKENS: 1},
        dict.fromkeys(range(N_TOKENS), -math.inf),
        *({1: bias} for bias in NEVER_A_NUMBER),
    ],
    "stop": ["", [""], ["a", 1], b"a", 1, {"a": 1}],
    "ignore_eos": [1, "no"],
    "temperature_first": [1, "no"],
    "repeat_last_n": [-2, 1.5, *NEVER_A_NUMBER],
    "suppress_tokens": [1, "12", [-1], [1.0], {1: 1}],
    "end_tokens": [1, "12", [-1]],
    "process_logits": [1, "f"],
    "logprobs": [-1, 1.0, "1", N_TOKENS + 1],
    "speculate": [1, "lookup"],
    "cancel": [True, threading.Event, lambda: True],
    "response_format": [1, {}, {"type": "xml"}, {"type": "json_schema"}, {"type": "text", "a": 1}],
    **{name: [1] for name in ("json_schema", "grammar", "max_new_tokens")},
}
BAD_LOAD_OPTIONS = {
    "quant": ["int7", "fp4", None, 8, ["int8"]],
    "activations": ["int4", None],
    "kv": ["int4", None],
    "threads": [0, -1, 10**6, 1.0, *NEVER_A_NUMBER],
    "context": [0, -1, 2**40, *NEVER_A_NUMBER],
    "cache_budget": [-1, 0, 100, "lots", True, math.nan],
    "chat_template": [1, b"chatml"],
    "speculate": [1, 0, True, "", b"lookup", ["lookup"]],
    "sparsity": [-0.1, 0.91, 1, 40, False, 10**400, *NEVER_A_NUMBER],
    "device": ["cuda", "GPU", "", None, 0],
    "vram_budget": [
        -1,
        3.5,
        "3.5",
        "lots",
        "",
        True,
        math.nan,
        "-2 layers",
        "1.5 layers",
        "layers",
    ],
    "cpu_moe": [-1, 1.5, "all"],
    **{name: [1] for name in ("n_gpu_layers", "n_ctx")},
}


@pytest.mark.parametrize("name", ["tools", "tool_choice", "parallel_tool_calls", "thinking"])
def test_an_option_of_chats_is_refused_elsewhere(llm, name):
    for method in prompt_methods(llm):
        with pytest.raises(OptionError, match=f"{name}.*Use chat"):
            method("Hi", **{name: True})
    with pytest.raises(NybbleError, match=name):
        llm.chat([{"role": "user", "content": "Hi"}], **{name: 7})


def test_options_that_contradict_a_grammar_are_refused(llm):
    grammar = 'root ::= "a"'
    with pytest.raises(OptionError, match="json_schema and grammar"):
        llm.generate("Hi", grammar=grammar, json_schema={})
    with pytest.raises(OptionError, match="ignore_eos"):
        llm.generate("Hi", grammar=grammar, ignore_eos=True)
    (token,) = llm.generate("Hi", grammar=grammar).tokens
    with pytest.raises(OptionError, match="bans every token that the grammar allows"):
        llm.generate("Hi", grammar=grammar, logit_bias={token: -math.inf})


def prompt_methods(llm):
    return [
        llm.generate,
        llm.stream,
        llm.astream,
        lambda prompt, **options: llm.generate_many(["Hi", prompt], **options),
        lambda prompt, **options: asyncio.run(llm.agenerate(prompt, **options)),
    ]


def assert_works(llm):
    assert len(llm.generate("Hi", max_tokens=2, ignore_eos=True).tokens) == 2


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_a_bad_option_is_named_at_the_call(llm, name):
    for value in BAD_OPTIONS[name]:
        for method in prompt_methods(llm):
            with pytest.raises(OptionError, match=name):
                method("Hi", **{name: value})
        for method in (llm.chat, llm.achat):
            with pytest.raises(OptionError, match=name):
                method(MESSAGES, stream=True, **{name: value})
    assert_works(llm)


def test_every_method_names_an_unknown_option(llm):
    for method, argument in [(llm.tokenize, "Hi"), (llm.detokenize, [1]), (llm.logits, [1])]:
        with pytest.raises(OptionError, match="special"):
            method(argument, special=True)
    with pytest.raises(OptionError, match="Did you mean 'temperature'"):
        llm.generate("Hi", temprature=1)
    with pytest.raises(OptionError, match="stream"):
        llm.chat(MESSAGES, stream="yes")


def test_options_at_their_limits_work(llm):
    for options in [
        {"temperature": 1e9, "top_k": 10**30},
        {"temperature": 1e-300},
        {"temperature": 1e-9, "repeat_penalty": 1e-9, "logit_bias": {72: 1e20}},
        {"temperature": 1e-9, "repeat_penalty": 1e9, "logit_bias": {72: -1e20}},
        {"temperature": np.float32(1), "presence_penalty": -1e9, "frequency_penalty": -1e9},
    ]:
        assert len(llm.generate("Hi", max_tokens=5, ignore_eos=True, **options).tokens) == 5


@pytest.mark.parametrize(
    "prompt",
    [
        *("", [], None, 5, b"Hi", {1, 2}, {"role": "user"}, MESSAGES, "\ud800"),
        *([-1], [N_TOKENS], [2**70], [1.0], [True], ["Hi"], [[1]]),
        *(np.array(1), np.ones(2), np.ones((2, 2), int)),
    ],
    ids=ascii,
)
def test_a_bad_prompt_is_refused_at_the_call(llm, prompt):
    for method in [*prompt_methods(llm), llm.logits]:
        with pytest.raises(InputError):
            method(prompt)
    assert_works(llm)


def test_other_bad_arguments_are_refused(llm):
    for method, argument in [
        (llm.tokenize, None),
        (llm.tokenize, b"Hi"),
        (llm.detokenize, "Hi"),
        (llm.detokenize, [N_TOKENS]),
        (llm.logits, "Hi"),
        (llm.logits, itertools.repeat(1)),
        (llm.generate_many, "Hi"),
        (llm.generate_many, [1, 2]),
        *((llm.chat, messages) for messages in ("Hi", [], None, ["Hi"], [{"role": "user"}])),
    ]:
        with pytest.raises(InputError):
            method(argument)
    with pytest.raises(InputError, match=r"prompts\[1\]"):
        llm.generate_many(["Hi", ""])
    assert_works(llm)


@pytest.mark.parametrize("name", BAD_LOAD_OPTIONS)
def test_a_bad_load_option_is_named(folder, name):
    for value in BAD_LOAD_OPTIONS[name]:
        with pytest.raises(OptionError, match=name):
            LLM(folder, **{name: value})


def test_a_missing_truncated_or_unsupported_model_is_refused(tmp_path):
    for model in (None, 5, b"model"):
        with pytest.raises(OptionError, match="model"):
            LLM(model)
    with pytest.raises(CheckpointError, match="absent"):
        LLM(tmp_path / "absent")
    weights = tiny_llama(tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        LLM(weights.parent)
    with pytest.raises(NybbleError, match=r"(?i)mamba"):
        LLM(tiny_llama(tmp_path / "other", model_type="mamba", architectures=["MambaForCausalLM"]))


def test_an_unknown_kernel_set_is_refused(folder, monkeypatch):
    monkeypatch.setenv("NYBBLE_ISA", "abacus")
    with pytest.raises(NybbleError, match="abacus"):
        LLM(folder)


def test_chat_without_a_template_names_the_fix(tmp_path):
    with LLM(tiny_gpt2(tmp_path)) as llm:
        with pytest.raises(TemplateError, match="chat_template"):
            llm.chat(MESSAGES)
        assert_works(llm)


def test_a_quantized_checkpoint_is_never_quantized_again(tmp_path, notices):
    path = tiny_gguf(tmp_path / "model.gguf")
    assert (
        LLM(path).loaded.settings.quant == LLM(path, quant="none").loaded.settings.quant == "none"
    )
    assert not notices()
    for quant in ("int8", "int4"):
        with pytest.raises(OptionError, match="already quantized"):
            LLM(path, quant=quant)


def test_a_context_beyond_training_is_refused_or_warned_about(folder, tmp_path, notices):
    with pytest.raises(OptionError, match=r"513.*512"):
        LLM(tiny_gpt2(tmp_path), context=513)
    assert LLM(folder, quant="none").loaded.settings.context == 512
    with LLM(folder, quant="none", context=600) as llm:
        assert np.isfinite(llm.logits([1] * 600)).all()
    (notice,) = notices()
    assert "trained on 512" in notice


def test_too_many_threads_and_too_little_memory_get_warnings(folder, notices, monkeypatch):
    monkeypatch.setattr(loading.loader, "usable_cpus", lambda: 2)
    monkeypatch.setattr(loading.memory, "available_memory", lambda: 1_000_000)
    with LLM(folder, quant="none", threads=8, context=100_000) as llm:
        assert_works(llm)
    threads, _, memory = notices()
    assert "8 threads" in threads
    assert "1 MB is free. A context of" in memory


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_model_is_not_copied(llm, duplicate):
    with pytest.raises(NybbleError, match="cannot be copied or pickled"):
        duplicate(llm)


def test_a_huge_chat_is_refused_before_it_is_tokenized_wherever_its_bulk_lies(llm):
    short, huge = {"role": "user", "content": "Hi"}, "word " * 1_000_000
    tool = {"type": "function", "function": {"name": "f", "description": huge}}
    for messages, options in [
        ([{"role": "user", "content": huge}, short], {}),
        ([{"role": "user", "content": [{"type": "text", "text": huge}]}], {}),
        ([short], {"tools": [tool]}),
    ]:
        with pytest.raises(ContextOverflowError, match="has more than"):
            llm.chat(messages, **options)
    with pytest.raises(ContextOverflowError, match="200000 messages"):
        llm.chat([short] * 200_000)
