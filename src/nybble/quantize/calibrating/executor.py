"""Threads and large arrays for calibration."""

from __future__ import annotations

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from nybble.backends.cpu.workers import Workers, start_workers
from nybble.machine import available_memory
from nybble.quantize.grids.kinds import Floats

Result = TypeVar("Result")

SPILL_BYTES = 200_000_000
_SHARE_OF_FREE_MEMORY = 1 / 12  # A larger array stays in memory too if it takes no more than this.


class ParallelExecutor:
    """Work is cut into pieces by its size alone, and BLAS gets one thread for each piece.

    So no sum depends on the number of threads, and numpy's other loops run in parallel too.
    """

    def __init__(self, scratch: Path, threads: int) -> None:
        from threadpoolctl import threadpool_limits

        self._scratch = scratch
        self._threads = threads
        self._limits = threadpool_limits(1, "blas")
        self._own = threading.local()
        self._pool = ThreadPoolExecutor(
            threads, "nybble-quantize", setattr, (self._own, "is_pooled", True)
        )

    def __enter__(self) -> ParallelExecutor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._limits.restore_original_limits()

    @property
    def workers(self) -> Workers:
        """The core's kernels, for work on the calling thread alone."""
        if not hasattr(self._own, "workers"):
            self._own.workers = start_workers(1)
        workers: Workers = self._own.workers
        return workers

    def results(self, work: Callable[[slice], Result], n: int, step: int) -> Iterator[Result]:
        """Of `work` on each `step` items of `n`, in order. Work within work stays on its thread."""
        pieces = (slice(start, min(n, start + step)) for start in range(0, n, step))
        if hasattr(self._own, "is_pooled"):
            yield from map(work, pieces)
            return
        running: deque[Future[Result]] = deque()
        for piece in pieces:
            running.append(self._pool.submit(work, piece))
            if len(running) > 2 * self._threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def run(self, work: Callable[[slice], object], n: int, step: int) -> None:
        deque(self.results(work, n, step), maxlen=0)

    def allocate(self, n_rows: int, width: int) -> Floats:
        """A new array of activations. A large one lies in a file that goes when it does."""
        n_bytes = 4 * n_rows * width
        if n_bytes < SPILL_BYTES or n_bytes < available_memory() * _SHARE_OF_FREE_MEMORY:
            return np.empty((n_rows, width), np.float32)
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            return np.asarray(np.memmap(file, np.float32, "w+", shape=(n_rows, width)))
