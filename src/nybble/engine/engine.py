"""Lets any number of threads share one scheduler.

There is no engine thread. A caller that has to wait takes the turn and runs a step for everyone;
if the turn is taken, it sleeps until there is news for it or the turn is free.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock, Thread, current_thread, get_ident
from types import FrameType
from typing import NamedTuple
from weakref import WeakSet

from nybble.backends.base import Backend
from nybble.engine.pace import PaceWatch
from nybble.engine.requests import Call
from nybble.engine.scheduler import Scheduler
from nybble.engine.speculation import Drafter
from nybble.errors import ClosedError, NybbleError, ResourceError

POLL_SECONDS = 0.05  # a cancel event cannot wake anyone, so sleepers look at it this often
_HOLDER = 0


class Occupancy(NamedTuple):
    n_running: int
    n_waiting: int
    cache_bytes: int  # saved prefixes included
    cache_budget: int


class Engine:
    """Owns the back end and the drafter, which `close` or the last reference to it closes.

    Without `pace` it gives no notices about speed.
    """

    def __init__(
        self,
        backend: Backend,
        max_pages: int,
        max_saved: int,
        pace: PaceWatch | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self._scheduler: Scheduler | None = None
        self.n_vocab = backend.n_vocab
        self.has_drafter = drafter is not None
        self.capacity = max_pages * backend.page_tokens  # the longest sequence that fits
        self.bytes_per_token = backend.page_bytes / backend.page_tokens
        self.refusal: str | None = None  # why the engine can no longer be used
        # {_HOLDER: thread id} while taken. Unlike a lock, this tells whether an interrupted
        # thread got as far as taking it, and nothing ever blocks on it, so finalizers are safe.
        self._turn: dict[int, int] = {}
        self._sleepers: dict[Call, None] = {}
        self._awaited: dict[Call, None] = {}
        self._stand_in: Thread | None = None
        self._stand_in_active = False
        self._stand_in_lock = Lock()
        self._scheduler = Scheduler(backend, max_pages, max_saved, pace, drafter)
        self._inbox = self._scheduler.inbox
        _engines.add(self)

    def __del__(self) -> None:
        if self._scheduler is not None and not self._turn:
            self._scheduler.close()

    def check(self, call: Call | None = None) -> None:
        """Raise if the engine is closed or the call has failed."""
        if self.refusal is not None:
            raise ClosedError(self.refusal)
        if call is not None and call.failure is not None:
            if call.raised is not None:
                try:
                    raise call.raised
                finally:
                    call.raised = None  # or it would form a cycle through its traceback
            raise call.failure[0](call.failure[1])

    @property
    def backend(self) -> Backend:
        """For reading its counters. Its other methods belong to the holder of the turn."""
        scheduler = self._scheduler
        self.check()
        assert scheduler is not None
        return scheduler.backend

    @property
    def fault(self) -> str | None:
        """What the machine refused the last step, if anything."""
        return scheduler.fault if (scheduler := self._scheduler) else None

    def occupancy(self) -> Occupancy:
        """A glance from any thread."""
        scheduler = self._scheduler
        self.check()
        assert scheduler is not None
        n_waiting = sum(map(len, list(scheduler.roster.waiting.values())))
        n_bytes = scheduler.cache.n_allocated * scheduler.backend.page_bytes
        budget = round(self.capacity * self.bytes_per_token)
        return Occupancy(len(scheduler.roster.running), n_waiting, n_bytes, budget)

    def forget_prefixes(self) -> None:
        """Drop the saved prefixes before the next call starts. Any thread may ask."""
        if (scheduler := self._scheduler) is not None:
            scheduler.forgetting = True

    def submit(self, call: Call) -> None:
        """Start a call, or resume a paused one. It must be dropped in the end."""
        self._inbox.append(call)

    def drop(self, call: Call) -> None:
        """Free what a call holds. Never blocks, so it may run on any thread at any time."""
        call.dropped = True
        call.ring()
        if self.refusal is None:
            self._inbox.append(call)
        self._settle()

    def advance(self, call: Call) -> None:
        """Run one step or, if another thread is running one, wait a moment for news."""
        if not self._take_turn(call, step=True):
            self._sleep(call)
        if call.news and (self._sleepers or self._inbox):
            self._settle()  # this thread may not be back for a long time
        if self.refusal is not None or call.failure is not None:
            self.check(call)

    def await_news(self, call: Call) -> None:
        """Have a thread stand in for a coroutine, which cannot run steps, until `end_await`."""
        self._awaited[call] = None
        self.check(call)
        with self._stand_in_lock:
            if self._stand_in_active and self._stand_in and self._stand_in.is_alive():
                return
            self._stand_in_active = True
            thread = Thread(target=self._run_stand_in, name="nybble-steps", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                raise ResourceError(f"The machine refused another thread: {error}.") from None
            self._stand_in = thread

    def end_await(self, call: Call) -> None:
        self._awaited.pop(call, None)

    def close(self) -> None:
        """Stop all work and free the back end. From inside a step, that happens when it ends."""
        if self.refusal is None:
            self.refusal = "This model has been closed. Load it again with LLM(...)."
        if (scheduler := self._scheduler) is not None:
            scheduler.stopping = True
        for call in [*self._sleepers.copy(), *self._awaited.copy()]:
            call.ring()
        if self._turn.get(_HOLDER) == get_ident() and self._is_inside_turn(sys._getframe()):
            return
        while self._scheduler is not None:
            if not self._take_turn(None, step=False):
                time.sleep(0.002)
        if self._stand_in is not None and self._stand_in is not current_thread():
            self._stand_in.join(1)  # bounded: a signal handler may be holding up its lock

    def _take_turn(self, driver: Call | None, *, step: bool) -> bool:
        turn, me = self._turn, get_ident()
        if turn and (turn.get(_HOLDER) != me or self._is_inside_turn(sys._getframe().f_back)):
            return False
        try:
            if turn.setdefault(_HOLDER, me) != me:
                return False
            if (scheduler := self._scheduler) is None:
                pass
            elif self.refusal is not None:
                self._inbox.clear()
                scheduler.close()
                self._scheduler = None
            elif step:
                scheduler.step(driver)
            else:
                scheduler.tidy()
            del turn[_HOLDER]
        except BaseException:
            # No calls here: Python delivers signals at calls, and a second Ctrl-C would leave the
            # turn taken. 3.10 delivers them anywhere, so a thread takes up a turn that it left.
            try:
                if turn[_HOLDER] == me:
                    del turn[_HOLDER]
            except KeyError:
                pass
            raise
        return True

    def _is_inside_turn(self, frame: FrameType | None) -> bool:
        while frame is not None:
            if frame.f_code is Engine._take_turn.__code__ and frame.f_locals["self"] is self:
                return True
            frame = frame.f_back
        return False

    def _settle(self) -> None:
        """Do what was left for the holder of the turn, and pass the turn on."""
        while self._scheduler is not None and (self._inbox or self.refusal is not None):
            if not self._take_turn(None, step=False):
                return
        with suppress(StopIteration, RuntimeError):  # a sleeper that misses this polls
            next(iter(self._sleepers)).ring()

    def _sleep(self, call: Call) -> None:
        if self._turn.get(_HOLDER) == get_ident():
            raise NybbleError(
                "A model cannot be used from a signal handler or finalizer that has interrupted "
                "one of its own steps. Set a flag there, and make the call afterwards."
            )
        bell: SimpleQueue[None] = SimpleQueue()
        try:
            call.wake = partial(bell.put, None)
            self._sleepers[call] = None
            if self._turn and not call.news and not call.dropped and self.refusal is None:
                with suppress(Empty):
                    bell.get(timeout=POLL_SECONDS)
        finally:
            call.wake = None
            self._sleepers.pop(call, None)

    def _run_stand_in(self) -> None:
        own = Call([])
        while True:
            with self._stand_in_lock:
                if not self._needs_stand_in():
                    self._stand_in_active = False
                    break
            try:
                if not self._take_turn(None, step=True):
                    self._sleep(own)
            except Exception as error:
                kind = type(error) if isinstance(error, NybbleError) else NybbleError
                message = str(error) if isinstance(error, NybbleError) else repr(error)
                with self._stand_in_lock:
                    self._stand_in_active = False
                    for call in self._awaited.copy():
                        call.fail(kind, message)
                break
        self._settle()

    def _needs_stand_in(self) -> bool:
        scheduler = self._scheduler
        if scheduler is None or self.refusal is not None:
            return False
        # has_work can be wrong while another thread holds the turn; the second test cannot.
        return scheduler.has_work or any(
            not (call.news or call.dropped or call.failure) for call in self._awaited.copy()
        )

    def _after_fork(self) -> None:
        """Only the thread that forked exists in the child."""
        me = get_ident()
        self._stand_in, self._stand_in_lock = None, Lock()
        self._sleepers.clear()
        self._awaited.clear()
        if self._scheduler is None:
            return
        if self._turn.get(_HOLDER, me) != me:
            _stranded.append(self._scheduler)
            self._scheduler = None
            self._turn.clear()
            self.refusal = (
                "This process was forked while another thread was running the model. "
                "Fork while the model is idle, or load it after the fork."
            )
        else:
            for call in [*self._scheduler.roster.calls, *self._inbox]:
                if call.thread != me and not call.paced:
                    call.dropped = True
                    self._inbox.append(call)


_engines: WeakSet[Engine] = WeakSet()
_stranded: list[Scheduler] = []  # cut off in mid-step by a fork: not even safe to free


def _after_fork() -> None:
    for engine in list(_engines):
        engine._after_fork()


@atexit.register
def _stop_busy_engines() -> None:
    """A daemon thread that is inside the core when the interpreter ends would abort the process."""
    for engine in list(_engines):
        if engine._turn or engine._stand_in_active:
            engine.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
