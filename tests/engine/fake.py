"""A back end whose pages hold the history itself, so that any mix-up of pages shows at once."""

import itertools
import threading
import time
from contextlib import contextmanager
from unittest import mock

from support.tiny import IM_END, N_TOKENS

from nybble import LLM, loading
from nybble.errors import ResourceError

LETTERS = range(ord("a"), ord("z") + 1)


def digest_of(tokens, digest=0):
    for token in tokens:
        digest = hash((digest, token))
    return digest


def next_letter(digest):
    return LETTERS[digest % len(LETTERS)]


def expected_reply(prompt, n_tokens):
    """What a FakeBackend with no script must give, worked out with no cache or scheduler."""
    digest, reply = digest_of(prompt), []
    for _ in range(n_tokens):
        reply.append(next_letter(digest))
        digest = digest_of(reply[-1:], digest)
    return reply


class FakeBackend:
    """Each position stores its token and a digest of all tokens up to it.

    The likeliest next token is a letter that depends on the digest, or `script[position]`.
    `during_step(chunks, should_stop)` runs while the step's positions are undefined, and returns
    true to stop the step.
    """

    isa, threads, n_vocab, page_bytes = "fake", 1, N_TOKENS, 1000
    is_sparse = False

    def __init__(self, *, page_tokens=4, max_step_tokens=32, machine_pages=None):
        self.page_tokens, self.max_step_tokens = page_tokens, max_step_tokens
        self.machine_pages = machine_pages
        self.pages, self.script, self.steps = {}, {}, []
        self.most_pages = 0
        self.during_step = None
        self.closed = False
        self._freed, self._new_ids = [], itertools.count()
        self._busy = threading.Lock()

    @property
    def n_computed(self):
        return sum(n_tokens for step in self.steps for _, n_tokens in step)

    def say(self, tokens, *, after, then=IM_END):
        self.script = dict(enumerate([*tokens, then], start=after - 1))

    def allocate_page(self):
        assert not self._busy.locked()
        if len(self.pages) == self.machine_pages:
            raise ResourceError("out of memory")
        page = self._freed.pop() if self._freed else next(self._new_ids)
        self.pages[page] = [None] * self.page_tokens
        self.most_pages = max(self.most_pages, len(self.pages))
        return page

    def free_page(self, page):
        assert not self._busy.locked()
        del self.pages[page]
        self._freed.append(page)

    def copy_page(self, source, target):
        assert source != target
        self.pages[target][:] = self.pages[source]

    def step(self, chunks, logits, should_stop):
        assert not self.closed
        assert not self._busy.locked()
        with self._busy:
            assert 0 < sum(len(chunk[0]) for chunk in chunks) <= self.max_step_tokens
            assert sum(chunk[3] for chunk in chunks) <= len(logits)
            for tokens, start, pages, _ in chunks:
                assert tokens
                for position in range(start, start + len(tokens)):
                    self._write(pages, position, None)
            if self.during_step and self.during_step(chunks, should_stop):
                return False
            rows = iter(logits)
            for chunk in chunks:
                self._compute(*chunk, rows)
            self.steps.append([(start, len(tokens)) for tokens, start, _, _ in chunks])
            return True

    def close(self):
        assert not self._busy.locked()
        self.closed = True
        self.pages.clear()

    def _write(self, pages, position, value):
        self.pages[pages[position // self.page_tokens]][position % self.page_tokens] = value

    def _compute(self, tokens, start, pages, n_logits, rows):
        digest = 0
        for token, stored in [cell for page in pages for cell in self.pages[page]][:start]:
            digest = hash((digest, token))
            assert stored == digest, "a page from another history"
        for position, token in enumerate(tokens, start):
            digest = hash((digest, token))
            self._write(pages, position, (token, digest))
            if position >= start + len(tokens) - n_logits:
                row = next(rows)
                row.fill(0)
                row[self.script.get(position, next_letter(digest))] = 20


class Gate:
    """For `during_step`: holds the steps that `wanted` picks until stopped or opened."""

    def __init__(self, wanted=lambda chunks: True):
        self.wanted = wanted
        self.reached, self.opened, self.stopped = (threading.Event() for _ in range(3))

    def __call__(self, chunks, should_stop):
        deadline = time.monotonic() + 20
        while self.wanted(chunks) and not self.opened.is_set():
            self.reached.set()
            if should_stop():
                self.stopped.set()
                return True
            assert time.monotonic() < deadline, "nobody stopped this step"
            time.sleep(0.001)
        return False


def fake_llm(folder, backend, *, pages=None, **options):
    budget = pages and pages * backend.page_bytes
    with mock.patch.object(loading.loader, "CpuBackend", return_value=backend):
        return LLM(folder, quant="none", cache_budget=budget, **options)


def pages_in_use(llm):
    return llm._model.engine._scheduler.cache.n_in_use


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextmanager
def in_thread(function, *args, **options):
    """Yields a list that holds the result, or the exception, once the block has ended."""
    outcome = []

    def run():
        try:
            outcome.append(function(*args, **options))
        except BaseException as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    yield outcome
    thread.join(30)
    assert outcome, "the thread hangs"
