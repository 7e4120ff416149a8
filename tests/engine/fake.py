"""A back end whose pages hold the history itself, so that any mix-up of pages shows at once."""

import itertools
import random
import threading
import time
from contextlib import contextmanager
from unittest import mock

from support.tiny import IM_END, N_TOKENS

from nybble import LLM, loading
from nybble.backends.base import NO_STATE, CacheGroup
from nybble.engine.cache import Footprint
from nybble.errors import ResourceError

LETTERS = range(ord("a"), ord("z") + 1)
STATES = -1
# These are options for FakeBackend, one set for each mix of the kinds of state.
LAYOUTS = {
    "paged": {},
    "windowed": {"windows": (6,)},
    "mixed": {"windows": (None, 5, 11)},
    "hybrid": {"recurrent": True},
    "recurrent": {"windows": (), "recurrent": True},
    "everything": {"windows": (7, None), "recurrent": True},
}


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
    """Each position of a page, and each recurrent state, stores a digest of all tokens so far.

    `windows` has an entry for each cache group. The likeliest next token is a letter that depends
    on the digest, or `script[position]`. `during_step(chunks, should_stop)` runs while the step's
    positions and next states are undefined, and returns true to stop the step.
    """

    isa, threads, n_vocab, hidden_size, page_bytes = "fake", 1, N_TOKENS, 3, 1000
    experts = give_way = rows = None  # The loader asks a CpuBackend for these.
    is_sparse = False

    def __init__(
        self,
        *,
        page_tokens=4,
        max_step_tokens=32,
        machine_pages=None,
        windows=(None,),
        recurrent=False,
    ):
        self.page_tokens, self.max_step_tokens = page_tokens, max_step_tokens
        self.segment_tokens = 2 * page_tokens
        self.groups = [CacheGroup(self.page_bytes, window) for window in windows]
        self.state_bytes = self.page_bytes * recurrent
        self.machine_pages = machine_pages
        self.pages = {}  # by group and id. The recurrent states are the group STATES.
        self.script, self.steps = {}, []
        self.most_pages = 0
        self.during_step = None
        self.closed = False
        self._chunks = []
        self._busy = threading.Lock()

    @property
    def n_computed(self):
        return sum(n_tokens for step in self.steps for _, n_tokens in step)

    def say(self, tokens, *, after, then=IM_END):
        self.script = dict(enumerate([*tokens, then], start=after - 1))

    def allocate_page(self, group):
        assert not self._busy.locked()
        if len(self.pages) == self.machine_pages:
            raise ResourceError("out of memory")
        page = next(page for page in itertools.count() if (group, page) not in self.pages)
        if group != STATES and page == self.groups[group].n_pages:
            raise ResourceError("the pool is full")
        self.pages[group, page] = [None] * self.page_tokens
        self.most_pages = max(self.most_pages, len(self.pages))
        return page

    def free_page(self, group, page):
        assert not self._busy.locked()
        del self.pages[group, page]

    def copy_page(self, group, source, target):
        assert source != target
        self.pages[group, target][:] = self.pages[group, source]

    def allocate_state(self):
        return self.allocate_page(STATES)

    def free_state(self, state):
        self.free_page(STATES, state)

    def step(self, chunks, out, should_stop, output="logits"):
        assert not self.closed
        assert not self._busy.locked()
        with self._busy:
            assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.max_step_tokens
            assert sum(chunk.n_outputs for chunk in chunks) <= len(out)
            assert out.shape[1] == (self.n_vocab if output == "logits" else self.hidden_size)
            for chunk in chunks:
                assert chunk.tokens
                for position in range(chunk.start, chunk.start + len(chunk.tokens)):
                    self._write(chunk, position, None)
            if self.during_step and self.during_step(chunks, should_stop):
                return False
            rows = iter(out)
            for chunk in chunks:
                self._compute(chunk, rows, output)
            self._chunks = chunks
            self.steps.append([(chunk.start, len(chunk.tokens)) for chunk in chunks])
            return True

    def rewind_state(self, chunk_index, n_tokens):
        chunk = self._chunks[chunk_index]
        assert chunk.is_draft
        digest = digest_of(chunk.tokens[:n_tokens], self._read_state(chunk))
        self.pages[STATES, chunk.next_state][0] = (chunk.start + n_tokens - 1, None, digest)

    def close(self):
        assert not self._busy.locked()
        self.closed = True
        self.pages.clear()

    def _write(self, chunk, position, cell):
        for group, table in enumerate(chunk.page_tables):
            page = self.pages[group, table[position // self.page_tokens]]
            page[position % self.page_tokens] = cell
        if self.state_bytes:
            self.pages[STATES, chunk.next_state][0] = cell

    def _read_state(self, chunk):
        if chunk.state == NO_STATE:
            assert chunk.start == 0
            return 0
        position, _, digest = self.pages[STATES, chunk.state][0]
        assert position == chunk.start - 1, "a state from another position"
        return digest

    def _read_pages(self, chunk, group):
        """Reads from the start of the window's first segment, as the kernel does."""
        window, table = self.groups[group].window, chunk.page_tables[group]
        first = max(0, chunk.start + 1 - window) if window else 0
        first -= first % self.segment_tokens
        digest = None if first else 0
        for position in range(first, chunk.start):
            page = self.pages[group, table[position // self.page_tokens]]
            stored_position, before, after = page[position % self.page_tokens]
            assert stored_position == position, "a page from another position"
            assert digest in (None, before), "a page from another history"
            digest = after
        return digest

    def _compute(self, chunk, rows, output):
        digests = {self._read_pages(chunk, group) for group in range(len(self.groups))}
        if self.state_bytes:
            digests.add(self._read_state(chunk))
        (digest,) = digests  # Every kind of state has seen the same tokens.
        for position, token in enumerate(chunk.tokens, chunk.start):
            before, digest = digest, hash((digest, token))
            self._write(chunk, position, (position, before, digest))
            if position >= chunk.start + len(chunk.tokens) - chunk.n_outputs:
                row = next(rows)
                if output == "hidden":
                    row[:] = position, token, next_letter(digest)
                else:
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


def fake_llm(folder, backend, *, pages=None, speculate=False, **options):
    """Without drafts, whose lengths follow the clock, a test knows what each step holds."""
    budget = pages and pages * backend.page_bytes
    with mock.patch.object(loading.engines, "CpuBackend", return_value=backend):
        return LLM(folder, quant="none", cache_budget=budget, speculate=speculate, **options)


def pages_for(backend, n_tokens):
    return Footprint(backend).bytes_for(n_tokens) // backend.page_bytes


def pages_in_use(llm):
    return llm.loaded.engine._core.cache.pool.used_bytes // FakeBackend.page_bytes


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


def some_tokens(n_tokens, seed=0):
    return random.Random(seed).choices(range(200), k=n_tokens)


def n_cached(llm, prompt, **options):
    reply = llm.generate(prompt, **{"max_tokens": 1} | options)
    assert reply.tokens == expected_reply(prompt, len(reply.tokens))
    return reply.timings.cached_tokens
