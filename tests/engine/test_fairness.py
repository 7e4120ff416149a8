"""One caller cannot keep another from starting. These tests count steps, not seconds."""

import pytest
from engine.fake import FakeBackend, Gate, expected_reply, fake_llm, in_thread

from nybble.engine import batching, step
from nybble.engine.options import Options
from nybble.engine.requests import Request, RequestGroup


class Callers:
    """Submits groups and runs the steps by hand."""

    def __init__(self, llm):
        self.engine, self.groups = llm.loaded.engine, []

    def submit(self, prompts, max_tokens=None, key=None):
        options = Options(max_tokens=max_tokens, fair_share_key=key)
        group = RequestGroup([Request(list(prompt), options, context=4096) for prompt in prompts])
        self.engine.submit(group)
        self.groups.append(group)
        return group

    def run(self, n_steps):
        for _ in range(n_steps):
            self.engine._core.step(None)

    def check_replies(self):
        for request in (request for group in self.groups for request in group.requests):
            prompt, reply = request.tokens[: request.n_prompt], request.tokens[request.n_prompt :]
            assert reply == expected_reply(prompt, len(reply))


@pytest.mark.parametrize("pages", [None, 40])
@pytest.mark.parametrize("n_choices", [1, 32, 128])
@pytest.mark.parametrize("n_large", [1, 2])
def test_a_small_request_runs_at_once_beside_endless_ones(folder, pages, n_choices, n_large):
    callers = Callers(fake_llm(folder, FakeBackend(max_step_tokens=256), pages=pages))
    for key in range(n_large):
        for _ in range(n_choices):  # A server submits each choice by itself.
            callers.submit([[key + 1] * 150], key=key)
    callers.run(8)
    small = callers.submit([[9] * 6], max_tokens=4)
    callers.run(5)
    assert small.requests[0].finish == "length"
    callers.run(3)
    callers.check_replies()


def test_two_large_callers_share_the_places_evenly(folder):
    callers = Callers(fake_llm(folder, FakeBackend(max_step_tokens=256)))
    first = callers.submit([[token] for token in range(100)])
    callers.run(2)
    callers.submit([[token] for token in range(100, 200)])
    callers.run(2)
    assert list(callers.engine._core.scheduler.running.values()).count(first) == 32
    callers.check_replies()


def test_two_requests_that_do_not_fit_together_do_not_keep_preempting_each_other(folder, backend):
    callers = Callers(fake_llm(folder, backend, pages=60))
    groups = [callers.submit([[token] * 100], max_tokens=100) for token in (1, 2)]
    callers.run(220)
    assert [group.requests[0].finish for group in groups] == ["length"] * 2
    assert backend.n_computed < 1.5 * 400
    callers.check_replies()


def test_a_stream_of_small_requests_does_not_starve_a_large_one(folder, backend):
    callers = Callers(fake_llm(folder, backend, pages=20))
    callers.submit([[1] * 4], max_tokens=4)
    large = callers.submit([[2] * 78], max_tokens=1)
    for token in range(200):
        callers.submit([[token] * 4], max_tokens=4)
        callers.run(2)
    assert large.requests[0].finish == "length"
    callers.check_replies()


def test_a_long_step_is_stopped_for_a_newcomer_but_only_once(folder, monkeypatch):
    monkeypatch.setattr(step, "PATIENCE_SECONDS", 0.001)
    backend = FakeBackend(max_step_tokens=256)
    llm = fake_llm(folder, backend)
    gate = backend.during_step = Gate(lambda chunks: not gate.stopped.is_set())
    monkeypatch.setattr("nybble.engine.batching.SHARED_STEP_SECONDS", 0)
    with in_thread(llm.generate, [1] * 600, max_tokens=1) as long:
        gate.reached.wait()
        assert llm.generate([2] * 5, max_tokens=1).tokens == expected_reply([2] * 5, 1)
    assert long[0].tokens == expected_reply([1] * 600, 1)
    assert (0, 5) in backend.steps[0]
    assert max(n_tokens for chunks in backend.steps for _, n_tokens in chunks) == 16


def test_with_sparsity_a_prompt_does_not_wait_for_a_reply_that_it_contains(folder, backend):
    backend.is_sparse = True
    callers = Callers(fake_llm(folder, backend))
    running = callers.submit([[1] * 18])
    callers.run(60)
    later = callers.submit([running.requests[0].tokens[:50]], max_tokens=1)
    callers.run(4)
    assert later.requests[0].finish == "length"


def test_after_a_stop_for_a_newcomer_steps_grow_back_in_two_stages(folder, monkeypatch):
    backend, now = FakeBackend(max_step_tokens=2048), [0.0]
    monkeypatch.setattr(batching, "perf_counter", lambda: now[0])
    monkeypatch.setattr(batching, "SHARED_STEP_SECONDS", 0)
    callers = Callers(fake_llm(folder, backend))
    callers.submit([[1] * 3000], max_tokens=1)
    callers.engine._core.scheduler.batcher.shorten_steps()
    for now[0] in (1, 100, 1000):
        callers.run(1)
    assert backend.steps == [[(0, 16)], [(16, 256)], [(272, 2048)]]


@pytest.mark.parametrize("length", [256, 1024])  # A tight budget leaves steps at their shortest.
def test_a_prompt_that_waits_for_the_disk_keeps_long_steps_and_takes_turns(
    folder, monkeypatch, length
):
    backend, now = FakeBackend(max_step_tokens=length), [0.0]
    for module in batching, step:
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    callers = Callers(fake_llm(folder, backend))
    batcher = callers.engine._core.scheduler.batcher
    batcher.keeps_long_steps = True
    callers.submit([[2]], max_tokens=6)
    callers.run(1)
    callers.submit([[1] * (3 * length - 72)], max_tokens=1)
    for _ in range(7):
        callers.run(1)
        if (n_tokens := sum(n for _, n in backend.steps[-1])) > 1:
            batcher.record(n_tokens, 2.5)
        now[0] += 1
    sizes = [[n for _, n in chunks] for chunks in backend.steps[1:]]
    assert sizes == [[1, length - 1], [1], [1], [1, length - 1], [1], [length - 70]]


def test_the_rate_of_a_long_step_can_only_shorten_shared_steps():
    batcher = batching.Batcher(FakeBackend(max_step_tokens=2048))
    batcher.record(50, 50 * batching.SHARED_STEP_SECONDS / 40.5)
    batcher.record(2048, 2048 * batching.SHARED_STEP_SECONDS / 120.5)
    assert batcher.shared_tokens == 40
    batcher.record(2048, 2048 * batching.SHARED_STEP_SECONDS / 30.5)
    assert batcher.shared_tokens == 30
