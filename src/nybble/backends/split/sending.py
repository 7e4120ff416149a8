"""Sending cold experts to the GPU for one step of a long prompt, while the CPU runs the others."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from threading import Event
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.backends.gpu.backend import GpuBackend
from nybble.backends.split.routing import NOBODY, Choices, HotExperts
from nybble.backends.split.stages import Rows, Segment
from nybble.machine.files import cache_folder
from nybble.models.operations import Expert

LEAST_ROWS = 65  # A shorter step may be one of decoding, and is not even considered.
# The thread that uploads takes a core and some bandwidth from the CPU's experts, so a predicted
# gain counts only if it is clear.
_MOST_SHARE_OF_TIME = 0.8
_MOST_STORED_RATES = 64


class Cost(NamedTuple):
    """Seconds on one device. On the GPU, those for an expert include its upload."""

    per_expert: float
    per_token: float

    def of(self, n_tokens: NDArray[np.int64]) -> NDArray[np.float64]:
        return self.per_expert + self.per_token * n_tokens

    @classmethod
    def through(cls, few: tuple[float, float], many: tuple[float, float]) -> Cost:
        """From two pairs of an expert's tokens and seconds."""
        slope = max(0.0, (many[1] - few[1]) / (many[0] - few[0]))
        return cls(max(0.0, many[1] - slope * many[0]), slope)


class Rates(NamedTuple):
    gpu: Cost
    cpu: Cost

    def choose(self, n_tokens: NDArray[np.int64]) -> NDArray[np.intp]:
        """The busiest experts, as many as let the slower of the two devices finish soonest."""
        busiest = np.argsort(-n_tokens, kind="stable")[: np.count_nonzero(n_tokens)]
        on_gpu, spared = (np.append(0, cost.of(n_tokens[busiest]).cumsum()) for cost in self)
        seconds = np.maximum(on_gpu, spared[-1] - spared)
        n_sent = int(seconds.argmin())
        return busiest[: n_sent if seconds[n_sent] < _MOST_SHARE_OF_TIME * seconds[0] else 0]


def stored_rates(key: str, measure: Callable[[], Rates]) -> Rates:
    """A machine measures once, because other rates would send other experts and round otherwise."""
    path = cache_folder() / "gpu" / "rates.json"
    stored = {}
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = dict(json.loads(path.read_bytes()))
        rates = Rates(*(Cost(*map(float, cost)) for cost in stored[key]))
        if all(0 <= seconds < math.inf for cost in rates for seconds in cost):
            return rates
    rates = stored[key] = measure()
    draft = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(dict(list(stored.items())[-_MOST_STORED_RATES:])))
        draft.replace(path)
    return rates


class Batch(NamedTuple):
    """As many experts as the slots for sent ones hold."""

    experts: list[tuple[Expert, NDArray[np.uint8]]]  # each with its packed matrices
    routes: Rows


class Sender:
    """`packed` gives an expert's matrices by its number in a store that never evicts."""

    def __init__(self, gpu: GpuBackend, packed: Callable[[int], NDArray[np.uint8]]) -> None:
        self.n_sent = 0  # in all steps so far
        self._gpu, self._packed = gpu, packed
        self._thread = ThreadPoolExecutor(1, "nybble-sending")

    def divide(
        self, mixture: HotExperts, choices: Choices, sent: NDArray[np.intp], n_slots: int
    ) -> tuple[Rows, list[Batch], Rows]:
        """The routes of the hot experts, the batches of the sent ones, and the rest's routes."""
        numbers, order = np.divmod(np.arange(len(sent)), n_slots)
        places = np.full((2 + -(-len(sent) // n_slots), len(mixture.experts)), NOBODY, np.float32)
        places[[0, -1]] = mixture.places
        places[1 + numbers, sent], places[-1, sent] = order, NOBODY
        hot, *routes, cold = mixture.routes(choices, places)
        experts = [
            (mixture.experts[n], self._packed(mixture.first_stored + n)) for n in sent.tolist()
        ]
        batches = [Batch(experts[n * n_slots :][:n_slots], each) for n, each in enumerate(routes)]
        return hot, batches, cold

    @contextmanager
    def sending(
        self, segment: Segment, slots: Sequence[Expert], batches: Sequence[Batch]
    ) -> Iterator[Future[None]]:
        """Nothing else may use the GPU in here. Leaving drops what has not been sent yet."""
        has_left = Event()

        def send() -> None:
            for batch in batches:
                for slot, (expert, packed) in zip(slots, batch.experts, strict=False):
                    if has_left.is_set():
                        return
                    self._gpu.replace_expert(slot, expert, packed)
                    self.n_sent += 1
                self._gpu.submit(segment.start, segment.stop, {segment.inputs[0]: batch.routes}, ())

        future = self._thread.submit(send)
        try:
            yield future
        finally:
            has_left.set()
            wait([future])

    def close(self) -> None:
        self._thread.shutdown()
