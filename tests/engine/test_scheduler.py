import random
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
from engine.fake import (
    LAYOUTS,
    FakeBackend,
    Gate,
    eventually,
    expected_reply,
    fake_llm,
    in_thread,
    pages_for,
    pages_in_use,
)

from nybble import reporting
from nybble.engine import batching, step
from nybble.engine.scheduler import MAX_RUNNING, MAX_UNREAD
from nybble.errors import ContextOverflowError, ResourceError

pytestmark = pytest.mark.slow


def random_prompt(rng):
    return [rng.randint(1, 3)] * rng.randint(0, 25) + rng.choices([1, 2], k=rng.randint(1, 15))


def check_logits(llm, tokens):
    best = llm.logits(tokens).argmax(axis=1).tolist()
    assert best == [expected_reply(tokens[: end + 1], 1)[0] for end in range(len(tokens))]


def act_at_random(llm, rng, n_actions):
    """Open, read and abandon streams between other calls, checking every token."""
    streams = []
    for _ in range(n_actions):
        action, prompt, n_new = rng.random(), random_prompt(rng), rng.randint(0, 40)
        if action < 0.2:
            streams.append((llm.stream(prompt, max_tokens=n_new), expected_reply(prompt, n_new)))
        elif action < 0.65 and streams:
            stream, expected = rng.choice(streams)
            for _ in range(rng.randint(1, 20)):
                piece = next(stream, None)
                assert (piece and piece.token) == (expected.pop(0) if expected else None)
        elif action < 0.75 and streams:
            del streams[rng.randrange(len(streams))]
        elif action < 0.82:
            check_logits(llm, prompt)
        elif action < 0.9:
            whole = bytes(expected_reply(prompt, n_new)).decode()
            assert llm.generate(prompt, max_tokens=n_new, stop="e").text == whole.split("e")[0]
        else:
            prompts = [random_prompt(rng) for _ in range(rng.randint(1, 6))]
            completions = llm.generate_many(prompts, max_tokens=n_new)
            assert [c.tokens for c in completions] == [expected_reply(p, n_new) for p in prompts]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_calls_gives_each_what_it_gets_alone(folder, seed, layout):
    rng = random.Random(f"{seed}{layout}")
    backend = FakeBackend(
        page_tokens=rng.choice([1, 4, 16]),
        max_step_tokens=rng.choice([1, 3, 7, 512]),
        **LAYOUTS[layout],
    )
    n_pages = int(pages_for(backend, 80) * rng.choice([1, 1, 1.6, 12]))  # for the longest request
    backend.during_step = lambda chunks, should_stop: rng.random() < 0.05
    if seed % 4:
        llm = fake_llm(folder, backend, pages=n_pages)
    else:
        backend.machine_pages = n_pages
        llm = fake_llm(folder, backend)
    act_at_random(llm, rng, 100)
    assert backend.most_pages <= n_pages
    assert pages_in_use(llm) == 0
    llm.loaded.engine.forget_prefixes()
    assert not backend.pages


@pytest.mark.parametrize("n_pages", [20, 50, 1000])
def test_threads_share_steps_and_each_gets_what_it_gets_alone(folder, backend, n_pages):
    llm = fake_llm(folder, backend, pages=n_pages)
    backend.during_step = lambda chunks, should_stop: time.sleep(0) or should_stop()
    with ExitStack() as stack:
        outcomes = [
            stack.enter_context(in_thread(act_at_random, llm, random.Random(seed), 40))
            for seed in range(6)
        ]
    assert outcomes == [[None]] * 6
    assert max(map(len, backend.steps)) > 1
    assert backend.most_pages <= n_pages
    llm.generate([1], max_tokens=1)
    assert pages_in_use(llm) == 0


def test_a_huge_batch_runs_a_bounded_number_at_a_time(folder):
    backend = FakeBackend(max_step_tokens=512)
    prompts = [[index // 100, index % 100] for index in range(5000)]
    completions = fake_llm(folder, backend).generate_many(prompts, max_tokens=2)
    assert [c.tokens for c in completions] == [expected_reply(p, 2) for p in prompts]
    assert 16 <= max(map(len, backend.steps)) <= MAX_RUNNING
    assert len(backend.steps) < 400


def test_a_huge_batch_does_not_keep_another_caller_waiting(llm, backend):
    cancel = threading.Event()
    backend.during_step = lambda chunks, should_stop: time.sleep(0.001)
    prompts = [[token] for token in range(200)]
    with in_thread(llm.generate_many, prompts, max_tokens=3000, cancel=cancel) as outcome:
        eventually(lambda: len(backend.steps) > 3)
        backend.max_step_tokens = 512
        assert llm.generate([201], max_tokens=3).tokens == expected_reply([201], 3)
        cancel.set()
    assert {completion.finish_reason for completion in outcome[0]} == {"cancelled"}


def test_a_paused_stream_stays_near_its_reader(llm, backend):
    stream = llm.stream([1], max_tokens=200)
    assert not backend.steps
    first = next(stream)
    assert backend.n_computed == 1
    llm.generate([2], max_tokens=100)
    assert backend.n_computed == 1 + 100 + MAX_UNREAD
    assert [piece.token for piece in (first, *stream)] == expected_reply([1], 200)


def test_many_paused_streams_block_nobody(folder, backend):
    llm = fake_llm(folder, backend, pages=30)
    streams = [llm.stream([token] * 5, max_tokens=25) for token in range(2 * MAX_RUNNING)]
    firsts = [next(stream) for stream in streams]
    assert llm.generate([200] * 100, max_tokens=20).tokens == expected_reply([200] * 100, 20)
    for token, (first, stream) in enumerate(zip(firsts, streams, strict=True)):
        assert [piece.token for piece in (first, *stream)] == expected_reply([token] * 5, 25)


def test_prompt_chunks_are_sized_by_time_only_while_others_decode(folder, monkeypatch):
    backend = FakeBackend(max_step_tokens=512)
    seconds_per_token = batching.SHARED_STEP_SECONDS / 50.5
    monkeypatch.setattr(step, "perf_counter", lambda: backend.n_computed * seconds_per_token)
    llm = fake_llm(folder, backend)
    llm.generate([1] * 600, max_tokens=1)
    assert backend.steps == [[(0, 512)], [(512, 88)]]

    stream = llm.stream([2], max_tokens=100)
    next(stream)
    backend.steps.clear()
    llm.generate([3] * 120, max_tokens=1)
    assert backend.steps == [[(1, 1), (0, 50)], [(2, 1), (50, 50)], [(3, 1), (100, 20)]]


def test_a_short_prompt_does_not_wait_for_a_long_one(llm, backend):
    gate = backend.during_step = Gate()
    with in_thread(llm.generate, [1] * 1000, max_tokens=1):
        gate.reached.wait()
        with in_thread(llm.generate, [2] * 5, max_tokens=1):
            eventually(lambda: llm.loaded.engine._sleepers)
            gate.opened.set()
    assert (0, 5) in backend.steps[1]


def test_logits_share_steps_with_a_stream(folder):
    backend = FakeBackend(max_step_tokens=512)
    llm = fake_llm(folder, backend)
    stream = llm.stream([1], max_tokens=30)
    first = next(stream)
    check_logits(llm, list(range(200)))
    assert len(backend.steps[1]) == 2
    assert [piece.token for piece in (first, *stream)] == expected_reply([1], 30)


def test_a_prompt_that_can_never_fit_the_budget_is_refused(folder, backend, notices):
    llm = fake_llm(folder, backend, pages=5)
    with pytest.raises(ContextOverflowError, match=r"21 tokens.* 20.*cache_budget.*memory_budget"):
        llm.generate([1] * 21)
    completion = llm.generate([1] * 15)
    assert (completion.tokens, completion.finish_reason) == (expected_reply([1] * 15, 5), "length")
    assert "cache_budget" in notices()[0]


def test_a_machine_out_of_memory_fails_only_what_cannot_fit(folder):
    llm = fake_llm(folder, FakeBackend(machine_pages=5))
    for n_prompt in (30, 10):
        with pytest.raises(ResourceError, match="no memory left"):
            llm.generate([1] * n_prompt, max_tokens=50)
    assert llm.generate([1] * 10, max_tokens=5).tokens == expected_reply([1] * 10, 5)


@pytest.mark.parametrize(
    "run",
    [
        lambda llm, prompt: llm.generate(prompt, max_tokens=3),
        lambda llm, prompt: list(llm.stream(prompt, max_tokens=3)),
        lambda llm, prompt: llm.generate_many([prompt[:100], prompt[100:]], max_tokens=3),
        lambda llm, prompt: llm.logits(prompt),
    ],
)
def test_a_long_prompt_reports_progress_in_the_calling_thread(llm, run):
    bars = []

    @contextmanager
    def display(description, total, unit):
        bars.append((total, unit, amounts := []))
        yield amounts.append

    llm.generate([1] * 50, max_tokens=1)
    with reporting.showing_progress(display):
        llm.generate([2] * 20, max_tokens=1)
        run(llm, [1] * 300)
    ((total, unit, amounts),) = bars
    assert (total, unit, sum(amounts)) == (300, "tokens", 300)
    assert len(amounts) > 3
