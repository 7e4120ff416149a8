"""A model with experts reads a lone prompt in long steps, which change no bit."""

import numpy as np
import pytest
from support.hybrids import save_hybrid
from support.qwen3_5 import FULL, LINEAR, MOE, tiny_qwen3_5
from support.streaming import streamed
from support.tiny import tiny_gguf, tiny_mixtral

from nybble import LLM, _core
from nybble.backends.cpu import steps
from nybble.checkpoints import open_checkpoint
from nybble.loading import check_options, resolve_config
from nybble.loading.budget import MemoryNeeds
from nybble.models.operations import Experts

# With 3 experts chosen, its first step has more choices than one batch of experts takes.
PROMPT = np.random.default_rng(0).integers(0, 256, _core.MAX_STEP_TOKENS + 75).tolist()
LONG = {"max_position_embeddings": 8192}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "activations"),
    [("qwen3_5", "int8"), ("qwen3_5", "float"), ("nemotron_h", "int8"), ("gpt_oss", "int8")],
)
def test_the_longest_steps_keep_the_bits(tmp_path, monkeypatch, family, activations):
    for name in "USUAL_STEP_TOKENS", "_MOST_RESIDENT_TOKENS":
        monkeypatch.setattr(steps, name, _core.MAX_STEP_TOKENS)
    if family == "qwen3_5":
        tiny_qwen3_5(tmp_path, layer_types=[LINEAR, FULL], **MOE, **LONG)
    else:
        save_hybrid(family, tmp_path, **LONG)
    with LLM(tmp_path, quant="int8", activations=activations, threads=2, context=8192) as llm:
        backend = llm.loaded.engine.backend
        assert backend.max_step_tokens == _core.MAX_STEP_TOKENS
        in_long_steps = llm.logits(PROMPT)
    with LLM(tmp_path, quant="int8", activations=activations, threads=1, context=8192) as llm:
        llm.loaded.engine.backend.max_step_tokens = 101
        assert llm.logits(PROMPT).tobytes() == in_long_steps.tobytes()
    assert np.isfinite(in_long_steps).all()


@pytest.mark.slow
def test_a_streamed_prompt_reads_each_expert_once(tmp_path):
    save_hybrid("gpt_oss", tmp_path, **LONG)
    prompt, options = PROMPT[:3000], {"max_tokens": 1, "logprobs": 3, "temperature": 0}
    with LLM(tmp_path, context=4096) as whole, streamed(tmp_path, context=4096) as llm:
        reply = llm.generate(prompt, **options)
        assert reply.logprobs == whole.generate(prompt, **options).logprobs
    with open_checkpoint(tmp_path) as checkpoint:
        operations = resolve_config(checkpoint, check_options()).plan.operations
    # The last token may have a step of its own, before which a snapshot is taken.
    layers = [op for op in operations if isinstance(op, Experts)]
    assert reply.timings.expert_misses <= sum(len(op.experts) + op.n_chosen for op in layers)


@pytest.mark.parametrize(
    ("n_experts", "n_chosen", "n_tokens"), [(0, 0, 256), (4, 4, 256), (8, 2, 512), (32, 1, 2048)]
)
def test_a_step_grows_with_the_experts_and_its_memory_counts(
    tmp_path, n_experts, n_chosen, n_tokens
):
    path = tmp_path / "m.gguf"
    tiny_mixtral(path, n_experts=n_experts, n_chosen=n_chosen) if n_experts else tiny_gguf(path)
    with open_checkpoint(path) as checkpoint:
        config = resolve_config(checkpoint, check_options(context=2048))
    assert steps.step_tokens(config.plan) == n_tokens
    residual_bytes = 4 * config.spec.width * (n_tokens - 256)
    assert config.fixed_bytes - config.weight_bytes >= residual_bytes
    assert (config.fixed_bytes == config.weight_bytes) == (n_tokens == 256)


def test_a_streamed_step_grows_with_the_budget_and_leaves_most_of_it_to_experts(tmp_path):
    with open_checkpoint(tiny_mixtral(tmp_path / "m.gguf", n_experts=32, n_chosen=1)) as checkpoint:
        needs = MemoryNeeds([resolve_config(checkpoint, check_options(context=4096))])
    n_more = 2 * 10**9  # as if the experts were those of a large model
    needs.expert_bytes += n_more
    needs.weight_bytes += n_more
    spares = [0, 10**6, 10**7, 10**8, 10**9]
    allotments = [needs.allot("m", needs.least_bytes + spare) for spare in spares]
    lengths = [each.step_tokens for each in allotments]
    assert (lengths[0], lengths[-1]) == (256, 4096)
    assert lengths == sorted(lengths)
    for spare, each in zip(spares, allotments, strict=True):
        assert each.expert_bounds.room_bytes >= 0.2 * spare
    assert needs.allot("m", 10**10).step_tokens == 2048
