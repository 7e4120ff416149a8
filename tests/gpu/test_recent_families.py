"""Today's families through the public API, against the CPU's exact path."""

import numpy as np
import pytest
from support.families import CONFIGS
from support.recent import RECENT_FAMILIES, save_recent
from support.reference import INT8_TOLERANCE, random_tokens, relative_error
from support.same_bits import load, script_drafts

from nybble import LLM, NybbleError
from nybble.backends.gpu import states
from nybble.backends.gpu.products.jobs import FEW_ROWS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]

EXACT = {"quant": "none", "activations": "float", "threads": 1, "context": 128}
PROMPT = random_tokens(70)  # It reaches a second page, and has more logits than a step returns.
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 1}


def assert_close(got, expected, n_layers):
    """test_backend.py derives this limit."""
    assert np.abs(got - expected).max() <= 2.0**-10 * n_layers**0.5 * np.abs(expected).max()


@pytest.mark.parametrize("family", [each for each in RECENT_FAMILIES if each not in CONFIGS])
def test_a_family_matches_the_cpu(tmp_path, family):
    with LLM(save_recent(family, tmp_path), device="cpu", **EXACT) as cpu:
        expected = cpu.logits(PROMPT)
    # Shaders for many rows differ only in their products, and take seconds each to compile.
    with load(tmp_path, device="gpu", chunk_tokens=FEW_ROWS[-1], **EXACT) as gpu:
        assert_close(gpu.logits(PROMPT), expected, gpu.loaded.settings.gpu.facts["layers"])


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = save_recent("qwen3_5_moe", tmp_path_factory.mktemp("hybrid"))
    with LLM(folder, device="cpu", speculate=False, **EXACT) as cpu:
        yield folder, cpu


def test_a_gate_rounds_the_next_products_inputs(hybrid):
    options = EXACT | {"quant": "int8", "activations": "int8"}
    with LLM(hybrid[0], device="gpu", **options) as gpu:
        error = relative_error(gpu.logits(PROMPT[:3]), hybrid[1].logits(PROMPT[:3]))
    assert error < INT8_TOLERANCE


def assert_same_reply(got, expected):
    assert got.tokens == expected.tokens
    chosen = [[each.logprob for each in reply.logprobs] for reply in (got, expected)]
    np.testing.assert_allclose(*chosen, atol=2e-3)


@pytest.mark.parametrize("share", ["all layers", "1 layers"])
@pytest.mark.parametrize("n_logged", [1, states.LOGGED_ROWS])
def test_prefixes_retries_and_rejected_drafts_keep_the_state(hybrid, monkeypatch, share, n_logged):
    folder, cpu = hybrid
    expected = cpu.generate(PROMPT, **GREEDY)
    script_drafts(monkeypatch, PROMPT, expected.tokens)
    with LLM(folder, vram_budget=share, speculate="lookup", **EXACT) as gpu:
        monkeypatch.setattr(states, "LOGGED_ROWS", n_logged)
        assert_close(gpu.logits(PROMPT), cpu.logits(PROMPT), 2)
        gpu.generate(PROMPT[:40], max_tokens=1)
        replies = [gpu.generate(PROMPT, **GREEDY), gpu.generate(PROMPT, speculate=False, **GREEDY)]
    for reply in replies:
        assert_same_reply(reply, expected)
    assert [reply.timings.cached_tokens for reply in replies] == [40, len(PROMPT) - 1]
    assert 0 < replies[0].timings.accepted_tokens < replies[0].timings.drafted_tokens


def test_sequences_take_turns_within_a_cache_budget(hybrid):
    folder, cpu = hybrid
    sizes = cpu.loaded.settings
    budget = 4 * sizes.state_bytes + 3 * 64 * sizes.kv_bytes
    prompts = [PROMPT[i:62] for i in range(5)]  # Each grows into a second page.
    with LLM(folder, device="gpu", cache_budget=budget, **EXACT) as gpu:
        assert gpu.loaded.settings.gpu.facts["gpu_kv_bytes"] <= budget
        replies = gpu.generate_many(prompts, **GREEDY)
    for reply, expected in zip(replies, cpu.generate_many(prompts, **GREEDY), strict=True):
        assert_same_reply(reply, expected)
    with pytest.raises(NybbleError, match="cache_budget"):
        LLM(folder, device="gpu", cache_budget=2 * sizes.state_bytes, **EXACT)
