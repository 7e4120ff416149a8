"""Lets any number of threads share one EngineCore.

There is no engine thread. A caller that has to wait becomes the step owner and runs a step for
everyone. If there is an owner already, the caller sleeps until it has updates or the owner is done.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock, Thread, current_thread, get_ident
from types import FrameType
from typing import NamedTuple
from weakref import WeakSet

from nybble.backends.base import Backend
from nybble.engine.cache import CacheLimits
from nybble.engine.fetches import FetchCounter
from nybble.engine.pace import PaceWatch
from nybble.engine.requests import RequestGroup
from nybble.engine.speculation import Drafter
from nybble.engine.step import EngineCore
from nybble.errors import ClosedError, NybbleError, ResourceError

POLL_SECONDS = 0.05  # A cancel event cannot wake anyone, so sleepers look at it this often.
_THREAD = 0


class Occupancy(NamedTuple):
    n_running: int
    n_waiting: int
    cache_bytes: int  # This includes the prefix cache.
    cache_budget: int


class Engine:
    """Owns the back end and the drafters, which `close` or the last reference to it closes.

    Without `pace` it gives no notices about speed.
    """

    def __init__(
        self,
        backend: Backend,
        limits: CacheLimits,
        pace: PaceWatch | None = None,
        drafters: Sequence[Drafter] = (),
        fetches: FetchCounter | None = None,
    ) -> None:
        self._core: EngineCore | None = None
        self.n_vocab = backend.n_vocab
        self.drafter_names = [drafter.name for drafter in drafters]
        self.hidden_size = backend.hidden_size
        self.fault: str | None = None  # what the machine refused a step, until another succeeds
        self.refusal: str | None = None  # why the engine can no longer be used
        # This is {_THREAD: thread id} while there is a step owner. Unlike a lock, it tells whether
        # an interrupted thread got as far as taking it. It never blocks, so finalizers are safe.
        self._owner: dict[int, int] = {}
        self._sleepers: dict[RequestGroup, None] = {}
        self._awaited: dict[RequestGroup, None] = {}
        self._driver: Thread | None = None
        self._driver_active = False
        self._driver_lock = Lock()
        self._core = EngineCore(backend, limits, pace, drafters, fetches)
        self.capacity = self._core.cache.capacity  # the longest sequence that fits
        if limits.account is not None:
            limits.account.on_shortage(self.shrink)
        self._inbox = self._core.inbox
        _engines.add(self)

    def __del__(self) -> None:
        if self._core is not None and not self._owner:
            self._core.close()

    def check(self, group: RequestGroup | None = None) -> None:
        """Raise if the engine is closed or the group has failed."""
        if self.refusal is not None:
            raise ClosedError(self.refusal)
        if group is not None and group.failure is not None:
            if group.raised is not None:
                try:
                    raise group.raised
                finally:
                    group.raised = None  # Otherwise it forms a cycle through its traceback.
            raise group.failure[0](group.failure[1])

    @property
    def backend(self) -> Backend:
        """Any thread may read the back end's counters, but only the step owner may call it."""
        return self._open_core().backend

    def bytes_for(self, n_tokens: int) -> int:
        """The cache budget that one sequence of this length needs."""
        return self._open_core().cache.budget_for(n_tokens)

    def occupancy(self) -> Occupancy:
        """Any thread may ask."""
        core = self._open_core()
        n_waiting = sum(map(len, list(core.scheduler.waiting.values())))
        pool = core.cache.pool
        return Occupancy(len(core.scheduler.running), n_waiting, pool.n_bytes, pool.max_bytes)

    def forget_prefixes(self) -> None:
        """Empty the prefix cache before the next request starts. Any thread may ask."""
        self.shrink(sys.maxsize)

    def shrink(self, n_bytes: int) -> None:
        """Free memory that no running request needs, now or after this step. It never blocks."""
        if (core := self._core) is not None:
            core.bytes_to_free = max(core.bytes_to_free, n_bytes)
            self._settle()

    def submit(self, group: RequestGroup) -> None:
        """Start a group, or resume a paused one. It must be dropped in the end."""
        self._inbox.append(group)

    def drop(self, group: RequestGroup) -> None:
        """Free what a group holds. It never blocks, so it may run on any thread at any time."""
        group.dropped = True
        group.notify()
        if self.refusal is None:
            self._inbox.append(group)
        self._settle()

    def advance(self, group: RequestGroup) -> None:
        """Run one step or, if another thread is running one, wait a moment for updates."""
        if not self._own_step(group, step=True):
            self._sleep(group)
        if group.updates and (self._sleepers or self._inbox):
            self._settle()  # This thread may not be back for a long time.
        if self.refusal is not None or group.failure is not None:
            self.check(group)

    def await_updates(self, group: RequestGroup) -> None:
        """A coroutine cannot run steps, so the driver thread runs them until `end_await`."""
        self._awaited[group] = None
        self.check(group)
        with self._driver_lock:
            if self._driver_active and self._driver and self._driver.is_alive():
                return
            self._driver_active = True
            thread = Thread(target=self._run_driver, name="nybble-steps", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                raise ResourceError(f"The machine refused another thread: {error}.") from None
            self._driver = thread

    def end_await(self, group: RequestGroup) -> None:
        self._awaited.pop(group, None)

    def close(self) -> None:
        """Stop all work and free the back end. From inside a step, that happens when it ends."""
        if self.refusal is None:
            self.refusal = "This model has been closed. Load it again with LLM(...)."
        if (core := self._core) is not None:
            core.stopping = True
        for group in [*self._sleepers.copy(), *self._awaited.copy()]:
            group.notify()
        if self._owner.get(_THREAD) == get_ident() and self._is_inside_step(sys._getframe()):
            return
        while self._core is not None:
            if not self._own_step(None, step=False):
                time.sleep(0.002)
        if self._driver is not None and self._driver is not current_thread():
            self._driver.join(1)  # A signal handler may be holding up the driver's lock.

    def _open_core(self) -> EngineCore:
        core = self._core
        self.check()
        assert core is not None
        return core

    def _own_step(self, group: RequestGroup | None, *, step: bool) -> bool:
        """Become the step owner and run a step or tidy up. False if another thread is the owner."""
        owner, me = self._owner, get_ident()
        if owner and (owner.get(_THREAD) != me or self._is_inside_step(sys._getframe().f_back)):
            return False
        try:
            if owner.setdefault(_THREAD, me) != me:
                return False
            if (core := self._core) is None:
                pass
            elif self.refusal is not None:
                self._inbox.clear()
                core.close()
                self._core = None
            elif step:
                self._step(core, group)
            else:
                core.tidy()
            del owner[_THREAD]
        except BaseException:
            # This block makes no calls: Python delivers signals at calls, and a second Ctrl-C would
            # leave the owner set. Python 3.10 delivers them anywhere, so a thread that finds itself
            # still the owner simply goes on.
            try:
                if owner[_THREAD] == me:
                    del owner[_THREAD]
            except KeyError:
                pass
            raise
        return True

    def _step(self, core: EngineCore, group: RequestGroup | None) -> None:
        try:
            if core.step(group):
                self.fault = None
        except ResourceError as error:
            self.fault = str(error)
            raise

    def _is_inside_step(self, frame: FrameType | None) -> bool:
        while frame is not None:
            if frame.f_code is Engine._own_step.__code__ and frame.f_locals["self"] is self:
                return True
            frame = frame.f_back
        return False

    def _settle(self) -> None:
        """Do what was left for the step owner, and wake a sleeper to be the next one."""
        while (core := self._core) and (self._inbox or core.bytes_to_free or self.refusal):
            if not self._own_step(None, step=False):
                return
        with suppress(StopIteration, RuntimeError):  # A sleeper that misses this polls.
            next(iter(self._sleepers)).notify()

    def _sleep(self, group: RequestGroup) -> None:
        if self._owner.get(_THREAD) == get_ident():
            raise NybbleError(
                "A model cannot be used from a signal handler or finalizer that has interrupted "
                "one of its own steps. Set a flag there, and make the call afterwards."
            )
        bell: SimpleQueue[None] = SimpleQueue()
        try:
            group.wake = partial(bell.put, None)
            self._sleepers[group] = None
            if self._owner and not group.updates and not group.dropped and self.refusal is None:
                with suppress(Empty):
                    bell.get(timeout=POLL_SECONDS)
        finally:
            group.wake = None
            self._sleepers.pop(group, None)

    def _run_driver(self) -> None:
        own = RequestGroup([])
        while True:
            with self._driver_lock:
                if not self._needs_driver():
                    self._driver_active = False
                    break
            try:
                if not self._own_step(None, step=True):
                    self._sleep(own)
            except Exception as error:
                kind = type(error) if isinstance(error, NybbleError) else NybbleError
                message = str(error) if isinstance(error, NybbleError) else repr(error)
                with self._driver_lock:
                    self._driver_active = False
                    for group in self._awaited.copy():
                        group.fail(kind, message)
                break
        self._settle()

    def _needs_driver(self) -> bool:
        core = self._core
        if core is None or self.refusal is not None:
            return False
        # has_work can be wrong while another thread owns the step, but the second test cannot.
        return core.has_work or any(
            not (group.updates or group.dropped or group.failure) for group in self._awaited.copy()
        )

    def _after_fork(self) -> None:
        """Only the thread that forked exists in the child."""
        me = get_ident()
        self._driver, self._driver_lock = None, Lock()
        self._sleepers.clear()
        self._awaited.clear()
        if self._core is None:
            return
        if self._owner.get(_THREAD, me) != me:
            _stranded.append(self._core)
            self._core = None
            self._owner.clear()
            self.refusal = (
                "This process was forked while another thread was running the model. "
                "Fork while the model is idle, or load it after the fork."
            )
        else:
            for group in [*self._core.scheduler.groups, *self._inbox]:
                if group.thread != me and not group.paced:
                    group.dropped = True
                    self._inbox.append(group)


_engines: WeakSet[Engine] = WeakSet()
_stranded: list[EngineCore] = []  # A fork cut these off in mid-step, so they cannot be freed.


def _after_fork() -> None:
    for engine in list(_engines):
        engine._after_fork()


@atexit.register
def _stop_busy_engines() -> None:
    """A daemon thread that is inside the core when the interpreter ends would abort the process."""
    for engine in list(_engines):
        if engine._owner or engine._driver_active:
            engine.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
