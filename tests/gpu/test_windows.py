"""Layers with a sliding window give their old pages back."""

import numpy as np
import pytest
from support.families import CONFIGS, build_reference, save
from support.reference import random_tokens

from nybble import LLM
from nybble.backends.lone_sequence import LoneSequence
from nybble.errors import ContextOverflowError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]

EXACT = {"quant": "none", "activations": "float", "threads": 1, "speculate": False}
GREEDY = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 1}
PROMPT = random_tokens(1000)
CONTEXT = 1280


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its first layer has no window, and its second has one of 9."""
    config = CONFIGS["qwen2 windowed"] | {"max_position_embeddings": 4096}
    save(build_reference(config), folder := tmp_path_factory.mktemp("windows"), config)
    return folder


@pytest.mark.parametrize("share", ["all layers", "1 layers"])
def test_long_texts_pass_through_a_smaller_pool(folder, share):
    prompts = [PROMPT, [*PROMPT, 5, 6], *(PROMPT[i:][:260] for i in range(1, 5))]
    with LLM(folder, **EXACT) as cpu:
        expected = cpu.generate_many(prompts, **GREEDY)
    with LLM(folder, vram_budget=share, context=CONTEXT, **EXACT) as gpu:
        whole, windowed = gpu.loaded.engine.backend.groups
        assert 64 * windowed.n_pages < len(PROMPT) < 64 * whole.n_pages
        replies = [gpu.generate(prompt, **GREEDY) for prompt in prompts[:2]]
        replies += gpu.generate_many(prompts[2:], **GREEDY)  # They take turns in the small pool.
    assert replies[1].timings.cached_tokens == len(PROMPT)
    for pair in zip(replies, expected, strict=True):
        assert pair[0].tokens == pair[1].tokens
        chosen = [[each.logprob for each in reply.logprobs] for reply in pair]
        np.testing.assert_allclose(*chosen, atol=2e-3)


def test_a_cache_budget_buys_the_tokens_that_windows_save(folder):
    with LLM(folder, **EXACT) as cpu:
        budget = 1600 * cpu.loaded.settings.kv_bytes
    with LLM(folder, device="gpu", cache_budget=budget, **EXACT) as gpu:
        engine = gpu.loaded.engine
        assert gpu.loaded.settings.gpu.facts["gpu_kv_bytes"] <= budget
        assert engine.capacity == 64 * engine.backend.groups[0].n_pages > 1600
        LoneSequence(engine.backend, engine.capacity).close()
        with pytest.raises(ContextOverflowError, match="cache_budget"):
            gpu.generate([1] * (engine.capacity + 1))
