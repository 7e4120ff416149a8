"""Windowed and recurrent state: what it holds, and from where a later prompt resumes."""

import random
from array import array

import pytest
from engine.fake import (
    LAYOUTS,
    FakeBackend,
    expected_reply,
    fake_llm,
    n_cached,
    pages_for,
    pages_in_use,
    some_tokens,
)

from nybble.backends.base import CacheGroup
from nybble.engine.embedding import PoolingJob
from nybble.engine.pooled_texts import PooledText
from nybble.models.pooling.pooler import Pooler

pytestmark = pytest.mark.slow

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def test_windowed_pages_stop_growing_with_the_length(folder):
    most = []
    for n_tokens in (100, 1000):
        backend = FakeBackend(windows=(10,))
        assert n_cached(fake_llm(folder, backend), some_tokens(n_tokens), max_tokens=n_tokens) == 0
        most.append(backend.most_pages)
    assert most[0] == most[1] <= pages_for(backend, 2000)


def test_a_budget_that_holds_the_window_holds_any_length(folder):
    backend = FakeBackend(windows=(10,))
    llm = fake_llm(folder, backend, pages=pages_for(backend, 100))
    assert llm.generate([1] * 500, max_tokens=500).tokens == expected_reply([1] * 500, 500)


@pytest.mark.parametrize("seed", range(5))
def test_sequences_take_turns_in_pools_of_fixed_sizes(folder, seed):
    """The pools are as small as on a GPU, and the budget in bytes never binds."""
    rng, backend = random.Random(seed), FakeBackend(windows=(None, 10))
    backend.groups = [CacheGroup(1000, None, 60), CacheGroup(1000, 10, rng.randint(13, 30))]
    llm = fake_llm(folder, backend, pages=1000)
    assert llm.loaded.engine.capacity == 60 * backend.page_tokens
    for _ in range(3):
        prompts = [[*some_tokens(rng.randint(1, 200)), rng.randint(1, 3)] for _ in range(8)]
        replies = llm.generate_many(prompts, max_tokens=39)
        assert [each.tokens for each in replies] == [expected_reply(each, 39) for each in prompts]
    assert pages_in_use(llm) == 0


@every_layout
def test_a_repeat_a_continuation_and_a_second_branch_read_only_what_is_new(folder, layout):
    llm, prompt = fake_llm(folder, FakeBackend(**LAYOUTS[layout])), some_tokens(101)
    assert n_cached(llm, prompt, max_tokens=50) == 0
    assert n_cached(llm, prompt) == 100
    assert n_cached(llm, prompt + expected_reply(prompt, 50) + [1, 2]) == 150
    n_cached(llm, prompt[:42] + [201] * 40)  # This leaves a snapshot where it branches off.
    assert n_cached(llm, prompt[:42] + [202] * 40) == 42
    assert pages_in_use(llm) == 0


@every_layout
@pytest.mark.parametrize("exact_reuse", [True, False])
def test_a_chat_that_drops_each_reply_still_reads_only_what_changed(folder, layout, exact_reuse):
    """Templates drop earlier thinking, so a turn differs from the start of the last reply on."""
    llm = fake_llm(folder, FakeBackend(**LAYOUTS[layout]))
    messages, n_before = [], 0
    for turn in range(10):
        messages.append({"role": "user", "content": f"Question {turn}?"})
        timings = llm.chat(messages, max_tokens=40, exact_reuse=exact_reuse).timings
        assert timings.cached_tokens >= n_before - len("<assistant\n")
        messages.append({"role": "assistant", "content": "Done."})
        n_before = timings.prompt_tokens


@every_layout
@pytest.mark.parametrize("exact_reuse", [True, False])
def test_a_batch_reads_a_common_prompt_once(folder, layout, exact_reuse):
    backend = FakeBackend(**LAYOUTS[layout])
    llm, prompt = fake_llm(folder, backend), some_tokens(103)
    replies = llm.generate_many([prompt] * 6, max_tokens=30, exact_reuse=exact_reuse)
    assert [reply.tokens for reply in replies] == [expected_reply(prompt, 30)] * 6
    assert [reply.timings.cached_tokens for reply in replies] == [0] + [102] * 5
    prompts = [[7] * 200 + [token] * 9 for token in range(10, 20)]
    replies = llm.generate_many(prompts, max_tokens=30, exact_reuse=exact_reuse)
    assert [reply.timings.cached_tokens for reply in replies] == [0] + [200] * 9


@every_layout
def test_without_exact_reuse_the_cached_count_does_not_spell_out_a_secret(folder, layout):
    """Right and wrong guesses get the same counts, in whatever order they come."""
    start, counts = some_tokens(40), []
    for secret in ([4, 8, 1, 7], [9, 9, 9, 9]):
        llm = fake_llm(folder, FakeBackend(page_tokens=16, **LAYOUTS[layout]))
        n_cached(llm, start + secret, exact_reuse=False)
        rng = random.Random(0)
        guesses = [
            start + [4, 8, 1][: rng.randint(0, 3)] + [5] * rng.randint(0, 2) for _ in range(30)
        ]
        counts.append([n_cached(llm, guess, exact_reuse=False) for guess in guesses])
        assert n_cached(llm, start + secret, exact_reuse=False) == 43
    assert counts[0] == counts[1]


@every_layout
def test_salts_keep_caches_apart(folder, layout):
    llm, prompt = fake_llm(folder, FakeBackend(**LAYOUTS[layout])), some_tokens(50)
    salts = ["a", "b", "", "a", "", "b"]
    assert [n_cached(llm, prompt, cache_salt=salt) for salt in salts] == [0, 0, 0, 49, 49, 49]
    llm.loaded.engine.forget_prefixes()
    assert not llm.loaded.engine._core.cache._tree._roots


@every_layout
def test_hidden_states_take_turns_with_a_stream(folder, layout):
    llm, tokens = fake_llm(folder, FakeBackend(**LAYOUTS[layout])), some_tokens(90)
    stream = llm.stream([1], max_tokens=30)
    first = next(stream)
    expected = [[at, tokens[at], *expected_reply(tokens[: at + 1], 1)] for at in range(90)]

    def embed(*modes):
        job = PoolingJob(
            llm.loaded,
            Pooler(purpose="embedding", modes=modes, size=3),
            [PooledText(array("i", tokens))],
        )
        return job.run_each()[0].tolist()

    assert embed() == expected
    assert embed("lasttoken") == expected[-1]
    assert embed("cls") == expected[0]
    assert embed("mean")[0] == 44.5
    assert [piece.token for piece in (first, *stream)] == expected_reply([1], 30)
