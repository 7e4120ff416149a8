"""LoRA adapters: every pairing of formats, mixed batches, the caches, and what is refused."""

import asyncio

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import quantized
from support.encoders import tiny_bert
from support.lora import draw_factors, llama_factors, merging, write_gguf_lora, write_peft
from support.quantized_cases import AWQ, GPTQ
from support.qwen3_5 import tiny_qwen3_5, tiny_qwen3_5_gguf
from support.same_bits import choose_longest_drafts, load, outcome
from support.stores import hub_snapshot, ollama_model
from support.tiny import tiny_gguf, tiny_llama, write_safetensors

from nybble import LLM
from nybble.errors import CheckpointError, OptionError, UnsupportedError

TOKENS = np.random.default_rng(0).integers(0, 256, 70).tolist()
EXACT = {"quant": "none", "activations": "float", "threads": 1}
REPLY = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2}


def logits(model, **options):
    with LLM(model, **EXACT | options) as llm:
        return llm.logits(TOKENS)


def assert_close(found, expected):
    """Rounding K and V to 11 bits moves a logit by a few thousandths."""
    assert np.abs(found - expected).max() < 0.01 * expected.std()


@pytest.fixture
def base(tmp_path):
    return tiny_llama(tmp_path / "base")


@pytest.fixture
def adapters(tmp_path):
    first, second = llama_factors(1, rank=5), llama_factors(2, rank=18)
    return {
        "a": write_peft(tmp_path / "a", first),
        "b": write_gguf_lora(tmp_path / "b.gguf", second),
    }


@pytest.mark.parametrize("base_is_gguf", [False, True])
@pytest.mark.parametrize("adapter_is_gguf", [False, True])
def test_either_format_fits_either_base(tmp_path, base, base_is_gguf, adapter_is_gguf):
    factors = llama_factors() | draw_factors({"lm_head": np.empty((260, 64))}, wanted="")
    factors |= draw_factors({"model.embed_tokens": np.empty((64, 260))}, wanted="")
    write = write_gguf_lora if adapter_is_gguf else write_peft
    model = tiny_gguf(tmp_path / "base.gguf", kind="F32") if base_is_gguf else base
    expected = logits(tiny_llama(tmp_path / "merged", edit=merging(factors)))
    assert_close(logits(model, lora=write(tmp_path / "adapter", factors)), expected)


@pytest.mark.parametrize("form", ["folder", "gguf", "fused gguf"])
def test_a_delta_net_takes_a_peft_adapter(tmp_path, form):
    model = tiny_qwen3_5(tmp_path / "base")
    factors = draw_factors(load_file(model / "model.safetensors"))
    if form != "folder":
        model = tiny_qwen3_5_gguf(tmp_path / "base.gguf", fused=form != "gguf")
    expected = logits(tiny_qwen3_5(tmp_path / "merged", edit=merging(factors)))
    assert_close(logits(model, lora=write_peft(tmp_path / "adapter", factors)), expected)


@pytest.mark.parametrize(
    ("packer", "settings"),
    [(quantized.awq(), AWQ), (quantized.gptq(order=True), GPTQ | {"desc_act": True})],
)
def test_a_quantized_folder_takes_an_adapter(tmp_path, packer, settings):
    written = quantized.write_quantized(tmp_path / "base", packer, settings)
    twin = quantized.write_float_twin(tmp_path / "twin", written)
    adapter = write_peft(tmp_path / "adapter", draw_factors(load_file(twin / "model.safetensors")))
    assert_close(logits(tmp_path / "base", lora=adapter), logits(twin, lora=adapter))


def test_an_embedder_takes_an_adapter(tmp_path):
    model, merged = (tiny_bert(tmp_path / name) for name in ("base", "merged"))
    tensors = load_file(model / "model.safetensors")
    factors = draw_factors(tensors, wanted=".layer.")
    merging(factors)(tensors)
    write_safetensors(merged / "model.safetensors", tensors)
    with LLM(merged, **EXACT) as llm:
        expected = llm.embed("a b c")
    with LLM(model, lora={"a": write_peft(tmp_path / "adapter", factors)}) as llm:
        error = np.linalg.norm(llm.embed("a b c", lora="a") - expected)
        assert error < 0.2 * np.linalg.norm(llm.embed("a b c") - expected)


def test_halves_and_rounded_inputs_cost_no_more_than_they_do_without_an_adapter(tmp_path):
    model, factors = tiny_gguf(tmp_path / "base.gguf", kind="Q4_0"), llama_factors(rank=32)
    # Unscaled, the first factors would overflow a float16, and the second would vanish in one.
    extreme = {module: (down * 2.0**30, up / 2.0**30) for module, (down, up) in factors.items()}
    adapter = write_peft(tmp_path / "adapter", extreme)
    exact = logits(model, lora=adapter)
    error = (logits(model, lora=adapter, activations="int8") - exact).std()
    assert error < 1.5 * (logits(model, activations="int8") - logits(model)).std()
    in_q8_0 = logits(model, lora=write_gguf_lora(tmp_path / "q8.gguf", factors, kind="Q8_0"))
    assert (in_q8_0 - exact).std() < 0.03 * (logits(model) - exact).std()


@pytest.mark.parametrize("quant", ["none", "int4"])
def test_a_mixed_batch_has_the_bits_of_each_request_alone(base, adapters, monkeypatch, quant):
    prompts = [TOKENS[:n] * 2 for n in (35, 35, 35, 3, 20, 1)]
    choices = ["a", "b", False, "b", "a", "a"]
    expected = []
    for prompt, choice in zip(prompts, choices, strict=True):
        with load(base, quant=quant, lora=adapters.get(choice), speculate=False) as llm:
            expected.append(outcome(llm.generate(prompt, **REPLY)))
    assert expected[0] != expected[1] != expected[2] != expected[0]

    async def together(llm):
        pairs = zip(prompts, choices, strict=True)
        return await asyncio.gather(*(llm.agenerate(p, lora=c, **REPLY) for p, c in pairs))

    choose_longest_drafts(monkeypatch)
    with load(base, threads=3, chunk_tokens=23, quant=quant, lora=adapters) as llm:
        for _ in range(2):  # The second round starts from cached prefixes.
            assert list(map(outcome, asyncio.run(together(llm)))) == expected


def test_cached_prefixes_belong_to_an_adapters_contents(base, adapters, tmp_path):
    def n_cached(llm, **options):
        return llm.generate(TOKENS, max_tokens=1, **options).timings.cached_tokens

    options = {"cache_dir": tmp_path / "cache", "threads": 1}
    with LLM(base, lora=adapters, **options) as llm:
        assert [n_cached(llm, lora=name) for name in ("a", "b", None)] == [0, 0, 0]
        assert n_cached(llm, lora="a") >= 64
    with LLM(base, lora={"renamed": adapters["a"]}, **options) as llm:
        assert n_cached(llm, lora="renamed") >= 64
    write_peft(adapters["a"], llama_factors(1), lora_alpha=11)
    with LLM(base, lora=adapters, **options) as llm:
        assert n_cached(llm, lora="a") == 0


def test_a_hub_name_and_an_ollama_layer_are_found(base, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    hub_snapshot(tmp_path / "hub", "owner/tuned", adapters["a"])
    assert np.array_equal(logits(base, lora="owner/tuned"), logits(base, lora=adapters["a"]))

    model = tiny_gguf(tmp_path / "base.gguf")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    ollama_model(tmp_path / "store", model=model, adapter=adapters["b"])
    assert np.array_equal(logits("ollama:tiny"), logits(model, lora=adapters["b"]))


def test_the_stand_in_takes_lora_path_and_lora_scale(tmp_path):
    from nybble.compat.llama_cpp import Llama

    def scores(**options):
        llama = Llama(str(model), logits_all=True, verbose=False, n_threads=1, **options)
        llama.eval(TOKENS)
        return llama.scores[: len(TOKENS)]

    model, factors = tiny_gguf(tmp_path / "base.gguf", kind="F32"), llama_factors()
    adapter = str(write_gguf_lora(tmp_path / "adapter.gguf", factors))
    merged = tiny_llama(tmp_path / "merged", edit=merging(factors, alpha=5))
    assert_close(scores(lora_path=adapter, lora_scale=0.5), logits(merged))


_PAIR = np.ones((2, 64), "float32"), np.ones((64, 2), "float32")


@pytest.mark.parametrize(
    ("settings", "factors", "error", "words"),
    [
        ({"use_dora": True}, {}, UnsupportedError, "DoRA"),
        ({"peft_type": "IA3"}, {}, UnsupportedError, "IA3"),
        ({"init_lora_weights": "pissa"}, {}, UnsupportedError, "pissa"),
        ({"alora_invocation_tokens": [1]}, {}, UnsupportedError, "alora_invocation_tokens"),
        ({"alpha_pattern": {"(": 1}}, {}, CheckpointError, "alpha_pattern"),
        ({"others": {"lm_head.weight": _PAIR[0]}}, {}, UnsupportedError, "modules_to_save"),
        ({}, {"model.layers.0.mlp.experts.0.up_proj": _PAIR}, UnsupportedError, "experts"),
        ({}, {"model.layers.2.self_attn.q_proj": _PAIR}, CheckpointError, "another base"),
        ({}, {"model.layers.0.mlp.up_proj": _PAIR}, CheckpointError, r"another base.*\[96, 64\]"),
        ({}, {"lm_head": (_PAIR[0], _PAIR[0])}, CheckpointError, "ranks 2 and 64"),
        ({}, {"lm_head": (_PAIR[0] * np.nan, _PAIR[1])}, CheckpointError, "NaN"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_by_name(
    base, tmp_path, settings, factors, error, words
):
    with pytest.raises(error, match=words):
        LLM(base, lora=write_peft(tmp_path / "adapter", llama_factors() | factors, **settings))


def test_other_mistakes_are_refused(base, adapters, tmp_path):
    model = tiny_gguf(tmp_path / "base.gguf")
    other = write_gguf_lora(
        tmp_path / "other.gguf", llama_factors(), metadata={"general.architecture": "qwen2"}
    )
    deeper = tiny_llama(tmp_path / "deeper", num_hidden_layers=3)
    for given, options, error, words in [
        (deeper, {"lora": adapters["a"]}, CheckpointError, "it has 2 layers, and the model 3"),
        (model, {"lora": other}, CheckpointError, "another base.*qwen2"),
        (model, {"lora": model}, CheckpointError, "a model, not an adapter"),
        (model, {"lora": base}, CheckpointError, "holds no LoRA adapter"),
        (model, {"lora": tmp_path / "absent"}, CheckpointError, "Check the path"),
        (model, {"lora": [adapters["a"]]}, OptionError, "lora must be"),
        (base, {"lora": adapters, "sparsity": 0.5}, UnsupportedError, "sparsity"),
        (adapters["b"], {}, UnsupportedError, "--lora"),
    ]:
        with pytest.raises(error, match=words):
            LLM(given, **options)
    with LLM(base, lora=adapters) as llm, pytest.raises(OptionError, match="'a' or 'b'"):
        llm.generate("a", lora="c")


def test_an_untrained_update_of_a_vision_tower_is_left_out(base, adapters, tmp_path):
    factors = llama_factors() | {"vision_tower.layers.0.q_proj": (_PAIR[0], _PAIR[1] * 0)}
    adapter = write_peft(tmp_path / "adapter", factors)
    assert np.array_equal(logits(base, lora=adapter), logits(base, lora=adapters["a"]))
