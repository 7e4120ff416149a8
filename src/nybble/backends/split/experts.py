"""Running the stages in which both devices have some of a mixture's experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from timeit import repeat

import numpy as np

from nybble.backends.cpu import CpuBackend
from nybble.backends.gpu.backend import GpuBackend
from nybble.backends.split.routing import NOBODY, Choices, HotExperts, HotSet
from nybble.backends.split.sending import LEAST_ROWS, Batch, Cost, Rates, Sender, stored_rates
from nybble.backends.split.stages import Routing, Rows, Stage
from nybble.models.operations import Buffer, Expert

_POLL_S = 0.05
_N_TIMINGS = 4  # The first of them compiles shaders and touches memory.


class SplitExperts:
    """`stored` are the experts of the CPU's store, in its order."""

    def __init__(
        self, gpu: GpuBackend, cpu: CpuBackend, stages: Sequence[Stage], stored: Sequence[Expert]
    ) -> None:
        assert cpu.experts is not None
        self._gpu, self._cpu, self._packed = gpu, cpu, cpu.experts.packed
        routings = [stage.routing for stage in stages if stage.routing]
        self.hot_set = HotSet(routings, stored, self._upload)
        self.sender = Sender(gpu, self._packed)
        self.rates: Rates | None = None  # Without them, nothing is sent.
        self._choices: list[tuple[HotExperts, Choices]] = []  # of this step

    def begin(self) -> None:
        self._choices = []
        self.hot_set.review()

    def finish(self, n_tokens: int) -> None:
        self.hot_set.record(n_tokens, self._choices)

    def route(self, stage: Stage, routing: Routing, held: dict[Buffer, Rows]) -> list[Batch]:
        """Give `held` both devices' routes, and return what should be sent meanwhile."""
        mixture = self.hot_set.mixtures[routing]
        choices = mixture.choose(held[routing.whole.scores])
        self._choices.append((mixture, choices))
        if len(choices.experts) < LEAST_ROWS or not (self.rates and stage.sent and routing.sent):
            held[routing.hot], held[routing.cold] = mixture.routes(choices, mixture.places)
            return []
        n_tokens = np.bincount(choices.experts.ravel(), minlength=len(mixture.experts))
        sent = self.rates.choose(n_tokens * (mixture.places[0] == NOBODY))
        held[routing.hot], batches, held[routing.cold] = self.sender.divide(
            mixture, choices, sent, len(routing.sent.experts)
        )
        return batches

    def send_during(
        self,
        work: Callable[[], bool],
        stage: Stage,
        batches: list[Batch],
        should_stop: Callable[[], bool],
    ) -> bool:
        """False if the CPU's `work` or the sending was stopped."""
        assert stage.sent
        assert stage.routing
        assert stage.routing.sent
        with self.sender.sending(stage.sent, stage.routing.sent.experts, batches) as sending:
            if not work():
                return False
            while wait([sending], _POLL_S).not_done:
                if should_stop():
                    return False
            sending.result()
        return True

    def find_rates(self, stage: Stage, begin: Callable[[int], None], machine: str) -> None:
        """`begin` starts a step of so many tokens on both devices."""

        def measure() -> Rates:
            lengths = LEAST_ROWS, min(self._gpu.max_step_tokens, self._cpu.max_step_tokens)
            few, many = (self._time(stage, begin, n_rows) for n_rows in lengths)
            return Rates(*map(Cost.through, few, many))

        assert stage.routing
        op = stage.routing.whole
        shapes = [(tensor.encoding, tensor.shape) for tensor in op.experts[0].matrices]
        key = f"{machine}; {op.n_chosen} of {len(op.experts)} experts of {shapes}"
        self.rates = stored_rates(key, measure)
        self.sender.n_sent = 0

    def _time(
        self, stage: Stage, begin: Callable[[int], None], n_rows: int
    ) -> list[tuple[float, float]]:
        """An expert's tokens and seconds on the GPU and on the CPU, for one batch of them."""
        routing, on_cpu = stage.routing, stage.cpu
        assert routing
        assert routing.sent
        assert on_cpu
        mixture, n_slots = self.hot_set.mixtures[routing], len(routing.sent.experts)
        evenly = np.arange(n_rows * mixture.n_chosen).reshape(n_rows, -1) % len(mixture.experts)
        choices = Choices(evenly, np.ones(evenly.shape, np.float32))
        # Here each expert's slot equals its number, so the batch's routes suit the CPU too.
        _, batches, _ = self.sender.divide(mixture, choices, np.arange(n_slots), n_slots)
        begin(n_rows)
        self._cpu.rows(routing.cold)[:] = batches[0].routes

        def send() -> None:
            self.send_during(lambda: True, stage, batches, lambda: False)
            self._gpu.submit(0, 0, {}, ()).wait()

        def multiply() -> None:
            self._cpu.run(on_cpu.start, on_cpu.stop, lambda: False)

        n_tokens = np.count_nonzero(evenly < n_slots) / n_slots
        return [
            (n_tokens, min(repeat(work, number=1, repeat=_N_TIMINGS)) / n_slots)
            for work in (send, multiply)
        ]

    def _upload(self, slot: Expert, expert: Expert, number: int) -> None:
        self._gpu.replace_expert(slot, expert, self._packed(number))
