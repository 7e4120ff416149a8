"""Each family against transformers, from the picture's bytes to the logits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.images import logits_of, picture, question
from support.streaming import streamed
from support.towers import CASES, Reference

from nybble import LLM

pytestmark = pytest.mark.slow

EXACT = {"quant": "none", "activations": "float"}
PICTURES = [picture(83, 51, 1), picture(9, 23, 2)]
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hello, there." * 14}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Hi."}]},
    question(PICTURES[0], " and then ", PICTURES[1], "Which is larger?"),
]
# The KV cache's float16 moves a logit by a few thousandths of their spread. Any wrong trait of a
# tower moves it by a tenth or more.
TOLERANCE = 0.02


@pytest.fixture(scope="module", params=CASES)
def reference(request, tmp_path_factory):
    return Reference(CASES[request.param], tmp_path_factory.mktemp("model"))


def test_logits_match_transformers_from_a_folder_and_an_mmproj_file(reference, tmp_path):
    with LLM(reference.folder, **EXACT) as llm:
        logits, reply = logits_of(llm, MESSAGES, 6)
    parts = [p if p["type"] == "text" else {"type": "image"} for p in MESSAGES[2]["content"]]
    messages = [*MESSAGES[:2], {"role": "user", "content": parts}]
    n_prompt, expected = reference.run(messages, PICTURES, reply.tokens)
    assert reply.timings.prompt_tokens == n_prompt
    assert np.abs(logits - expected).max() < TOLERANCE * expected.std()

    mmproj = reference.write_mmproj(tmp_path / "mmproj.gguf")
    most = reference.case.processor.get("max_soft_tokens")
    with LLM(reference.folder, mmproj=mmproj, image_tokens=most, **EXACT) as llm:
        assert np.abs(logits_of(llm, MESSAGES, 6)[0] - expected).max() < TOLERANCE * expected.std()


def test_an_image_may_be_longer_than_the_usual_step(tmp_path):
    Reference(CASES["gemma4"], tmp_path)
    with LLM(tmp_path, image_tokens=280, threads=1) as llm:
        logits, reply = logits_of(llm, [question(picture(83, 51, 1), "?")])
    assert reply.timings.prompt_tokens > 256
    assert np.isfinite(logits).all()


def test_bits_do_not_depend_on_threads_chunks_neighbours_or_the_cache(reference):
    with LLM(reference.folder, threads=1, speculate=False) as llm:
        expected, _ = logits_of(llm, MESSAGES)
    with LLM(reference.folder, threads=3) as llm:
        llm.loaded.engine.backend.max_step_tokens = 75
        other = [*MESSAGES[:2], question(picture(83, 51, 3), "?")]
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda chat: logits_of(llm, chat), [other, MESSAGES] * 2))
        cached, reply = logits_of(llm, MESSAGES)
    assert reply.timings.cached_tokens == reply.timings.prompt_tokens - 1
    for logits in (results[1][0], results[3][0], cached):
        np.testing.assert_array_equal(logits, expected)


def test_a_model_that_streams_its_experts_sees_the_same(tmp_path):
    folder = Reference(CASES["qwen4"], tmp_path).folder
    with LLM(folder) as whole, streamed(folder) as llm:
        assert logits_of(llm, MESSAGES)[0].tobytes() == logits_of(whole, MESSAGES)[0].tobytes()
