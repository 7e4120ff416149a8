"""Which requests wait, run or pause, and so which of them hold pages."""

from __future__ import annotations

from collections import OrderedDict, deque
from itertools import islice

from nybble.engine.options import Options
from nybble.engine.pages import PageCache
from nybble.engine.requests import Call, Request
from nybble.errors import ResourceError

MAX_RUNNING = 64
_MAX_RUNNING_FOR_BATCHES = 48  # so that a large batch leaves room for other callers


class Roster:
    """Not thread-safe.

    Pages go to the oldest running request first. It can take them from paused and younger ones,
    which are recomputed later, so some request always advances.
    """

    def __init__(self, cache: PageCache, page_tokens: int) -> None:
        self._cache = cache
        self._page_tokens = page_tokens
        self.calls: set[Call] = set()
        self._paused: dict[Request, None] = {}  # those that still hold their pages
        self.waiting: OrderedDict[Call, deque[Request]] = OrderedDict()  # calls take turns
        self.running: dict[Request, Call] = {}  # oldest first

    def review(self, call: Call) -> None:
        """Act on a call that is new, has been dropped, or wants to go on after a pause."""
        if call.dropped:
            self.waiting.pop(call, None)
            for request in call.requests:
                self.retire(request)
            self.calls.discard(call)
        elif call not in self.calls:
            self.calls.add(call)
            self._enqueue(call)
        elif call.paused:
            call.paused = False
            (request,) = call.requests
            if request in self._paused:
                del self._paused[request]
                self.running[request] = call
            else:
                self._enqueue(call)

    def admit(self) -> None:
        """Start waiting requests while places and pages last."""
        for call in list(islice(self.waiting, MAX_RUNNING)):
            queue = self.waiting[call]
            n_places = MAX_RUNNING if len(call.requests) == 1 else _MAX_RUNNING_FOR_BATCHES
            while queue and len(self.running) < n_places:
                request = queue[0]
                if not request.abandoned and not call.dropped:
                    if self._is_being_computed(request):
                        break
                    if not self._start(request, call):
                        return  # letting later calls by could starve this one
                queue.popleft()
                self.waiting.move_to_end(call)
            if not queue:
                del self.waiting[call]

    def extend(self, request: Request) -> bool:
        """Find a running request one more page. False if it had to make way itself."""
        while not self._cache.extend(request):
            if self._release_paused():
                continue
            youngest, call = self.running.popitem()
            self._cache.release(youngest)
            self.waiting.setdefault(call, deque()).appendleft(youngest)
            self.waiting.move_to_end(call, last=False)
            if youngest is request:
                return False
        return True

    def lend(self, request: Request, n_tokens: int) -> int:
        """Make room for up to `n_tokens` more, at no other request's cost, and say for how many."""
        while (room := len(request.pages) * self._page_tokens - len(request.tokens)) < n_tokens:
            if not self._cache.extend(request):
                return room
        return n_tokens

    def trim(self, request: Request) -> None:
        """Take back the pages that were lent and not needed."""
        n_needed = -(-len(request.tokens) // self._page_tokens)
        if len(request.pages) > n_needed:
            surplus = Request([], Options(), context=0)
            surplus.pages = request.pages[n_needed:]
            del request.pages[n_needed:]
            self._cache.release(surplus)

    def pause(self, request: Request) -> None:
        self.running.pop(request).paused = True
        self._paused[request] = None

    def retire(self, request: Request) -> None:
        self.running.pop(request, None)
        self._paused.pop(request, None)
        request.sampler = None
        if request.pages:
            self._cache.release(request)

    def rebuild(self) -> None:
        """Start again from the requests' tokens, trusting no other state."""
        self.running.clear()
        self._paused.clear()
        self.waiting.clear()
        self._cache.clear()
        for call in list(self.calls):
            for request in call.requests:
                request.pages = []
                request.n_indexed = request.n_computed = 0
                del request.logprobs[len(request.tokens) - request.n_prompt :]
                call.news[request] = None
            call.paused = False
            if call.dropped:
                self.calls.discard(call)
            else:
                self._enqueue(call)
                call.ring()

    def _enqueue(self, call: Call) -> None:
        self.waiting[call] = deque(request for request in call.requests if not request.finish)

    def _start(self, request: Request, call: Call) -> bool:
        while not self._cache.acquire(request):
            if not self._release_paused():
                if not self.running:
                    del self.waiting[call]
                    call.fail(
                        ResourceError,
                        f"The machine has no memory left for the KV cache of "
                        f"{len(request.tokens):,} tokens. Free some, or use a shorter text.",
                    )
                return False
        self.running[request] = call
        if request.n_cached is None:
            request.n_cached = request.n_prompt_done = request.n_computed
            call.n_prompt_done += request.n_computed
        return True

    def _release_paused(self) -> bool:
        if not self._paused:
            return False
        request = next(iter(self._paused))
        del self._paused[request]
        self._cache.release(request)
        return True

    def _is_being_computed(self, request: Request) -> bool:
        """Whether a running request is about to fill a page that this one could share."""
        if request.scores is not None:
            return False
        tokens, size = request.tokens, self._page_tokens
        for other in self.running:
            end = (other.n_indexed + 1) * size
            if (
                end < len(tokens)
                and other.scores is None
                and other.tokens[end - size : end] == tokens[end - size : end]
                and other.tokens[:end] == tokens[:end]
            ):
                return True
        return False
