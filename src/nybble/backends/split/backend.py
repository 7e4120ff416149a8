"""A back end that runs a Split's stages on a GPU and the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from nybble.backends.base import NO_STATE, CacheGroup, Chunk, Output
from nybble.backends.cpu import CpuBackend
from nybble.backends.gpu.backend import GpuBackend
from nybble.backends.gpu.states import is_logged, run_again
from nybble.backends.gpu.steps import cut_by_outputs
from nybble.backends.gpu.timing import ShaderTime
from nybble.backends.split.experts import SplitExperts
from nybble.backends.split.pages import SplitPages
from nybble.backends.split.stages import Rows, Segment, Stage
from nybble.models.operations import Buffer, Expert


class SplitBackend:
    """Implements Backend."""

    is_sparse = False

    def __init__(
        self,
        gpu: GpuBackend,
        cpu: CpuBackend,
        stages: Sequence[Stage],
        stored: Sequence[Expert] = (),
    ) -> None:
        """`stored` are the experts of the CPU's store."""
        self._gpu, self._cpu, self._stages = gpu, cpu, stages
        self._pages = SplitPages(gpu, cpu)
        is_routed = any(stage.routing for stage in stages)
        self.mixtures = SplitExperts(gpu, cpu, stages, stored) if is_routed else None
        self._held: dict[Buffer, Rows] = {}  # after the last step that had outputs
        self._cpu_states: dict[int, int] = {}  # by the GPU's
        self._spare_state = NO_STATE
        self.state_bytes = gpu.state_bytes + cpu.state_bytes
        self._last_chunks: Sequence[Chunk] = ()
        self.n_vocab, self.hidden_size = cpu.n_vocab, cpu.hidden_size
        self.page_tokens, self.segment_tokens = cpu.page_tokens, cpu.segment_tokens
        self.groups: Sequence[CacheGroup] = self._pages.groups
        self.max_step_tokens = min(gpu.max_step_tokens, cpu.max_step_tokens)

    @property
    def allocated_bytes(self) -> int:
        """The most bytes that have been allocated on the GPU at once."""
        return self._gpu.allocated_bytes

    @property
    def cpu(self) -> CpuBackend:
        return self._cpu

    def allow_sending(self, machine: str) -> None:
        """Time a stage that has slots for sent experts, unless this machine has done so before."""
        stage = next((stage for stage in self._stages if stage.sent), None)
        if stage is None or self.mixtures is None:
            return
        with ExitStack() as stack:
            pages = [self.allocate_page(group) for group in range(len(self.groups))]
            for group, page in enumerate(pages):
                stack.callback(self.free_page, group, page)
            state = self.allocate_state() if self.state_bytes else NO_STATE
            if self.state_bytes:
                stack.callback(self.free_state, state)

            def begin(n_rows: int) -> None:
                """Only experts will run, so one page and one position can stand for them all."""
                chunk = Chunk([0] * n_rows, 0, [[page] * n_rows for page in pages], 0)
                chunk.next_state = state
                self._gpu.begin(
                    [self._pages.on_gpu(chunk)], np.empty((0, self.n_vocab), np.float32)
                )
                self._cpu.begin([self._on_cpu(chunk)], None)

            self.mixtures.find_rates(stage, begin, machine)

    def finish_loading(self) -> None:
        self._cpu.finish_loading()

    def give_way(self, n_bytes: int) -> None:
        self._cpu.give_way(n_bytes)

    def rows(self, buffer: Buffer) -> Rows:
        """The output rows of the buffer that the placement was asked to keep."""
        return self._held[buffer]

    def allocate_page(self, group: int) -> int:
        return self._pages.allocate(group)

    def free_page(self, group: int, page: int) -> None:
        self._pages.free(group, page)

    def copy_page(self, group: int, source: int, target: int) -> None:
        self._pages.copy(group, source, target)

    def allocate_state(self) -> int:
        state = self._gpu.allocate_state()
        try:
            if self._cpu.state_bytes:
                self._cpu_states[state] = self._cpu.allocate_state()
        except BaseException:
            self._gpu.free_state(state)
            raise
        return state

    def free_state(self, state: int) -> None:
        self._gpu.free_state(state)
        if state in self._cpu_states:
            self._cpu.free_state(self._cpu_states.pop(state))

    def rewind_state(self, chunk_index: int, n_tokens: int) -> None:
        chunks = self._last_chunks
        if not is_logged(chunks):
            run_again(self, chunks[chunk_index], n_tokens)
            self._last_chunks = chunks
            return
        for side in (self._gpu, self._cpu):
            if side.state_bytes:
                side.rewind_state(chunk_index, n_tokens)

    def step(
        self,
        chunks: Sequence[Chunk],
        out: Rows,
        should_stop: Callable[[], bool],
        output: Output = "logits",
    ) -> bool:
        self._last_chunks = chunks
        hidden = self._cpu.hidden if output == "hidden" else None
        stages = (
            _without_head(self._stages, hidden, not self._gpu.is_encoder)
            if hidden
            else self._stages
        )
        for some in cut_by_outputs(chunks, self._gpu.max_logit_rows):
            n_outputs = sum(chunk.n_outputs for chunk in some)
            if self.mixtures:
                self.mixtures.begin()
            self._gpu.begin(list(map(self._pages.on_gpu, some)), out[:n_outputs])
            self._cpu.begin(list(map(self._on_cpu, some)), None if hidden else out[:n_outputs])
            held: dict[Buffer, Rows] = {}
            if not self._run_stages(stages, n_outputs, held, should_stop):
                return False
            if self.mixtures:
                self.mixtures.finish(sum(len(chunk.tokens) for chunk in some))
            if n_outputs:
                self._held = held
            if hidden and n_outputs:
                out[:n_outputs] = held[hidden]
            out = out[n_outputs:]
        return True

    def _on_cpu(self, chunk: Chunk) -> Chunk:
        tables = self._pages.cpu_tables(chunk)
        states = self._cpu_states
        state = states.get(chunk.state, NO_STATE)
        if states and chunk.state == chunk.next_state:
            # This is the rest of a chunk that was cut, and the core updates no state in place.
            if self._spare_state == NO_STATE:
                self._spare_state = self._cpu.allocate_state()
            states[chunk.state], self._spare_state = self._spare_state, state
        next_state = states.get(chunk.next_state, NO_STATE)
        is_draft = chunk.is_draft and is_logged(self._last_chunks)
        return replace(
            chunk, page_tables=tables, state=state, next_state=next_state, is_draft=is_draft
        )

    def _run_stages(
        self,
        stages: Sequence[Stage],
        n_outputs: int,
        held: dict[Buffer, Rows],
        should_stop: Callable[[], bool],
    ) -> bool:
        """`held` gets the buffers that the devices hand to the host."""
        n_cpu_done, mixtures = 0, self.mixtures
        for stage in stages:
            is_last = stage.drops_rows and n_outputs == 0
            pending = batches = None
            if mixtures and stage.routing:
                batches = mixtures.route(stage, stage.routing, held)
            if on := stage.gpu:
                inputs = {buffer: held[buffer] for buffer in on.inputs}
                pending = self._gpu.submit(on.start, on.stop, inputs, () if is_last else on.outputs)
                if not (on.outputs or is_last or stage is stages[-1]):
                    pending = None  # The GPU's queue keeps the order, so nothing has to wait.
            if stage.cpu:
                run = partial(self._run_cpu, n_cpu_done, stage.cpu, held, should_stop)
                if mixtures and batches:
                    run = partial(mixtures.send_during, run, stage, batches, should_stop)
                if not run():
                    return False
                n_cpu_done = stage.cpu.stop
            if pending is not None:
                outputs = pending.wait(should_stop)
                if outputs is None:
                    return False
                held |= outputs
            if is_last:
                break
            if join := stage.join:
                held[join.out] = join(held[join.hot], held[join.cold])
            # A device calls `should_stop` only during a long piece, and every piece may be short.
            if stage is not stages[-1] and should_stop():
                return False
        return True

    def _run_cpu(
        self,
        n_done: int,
        segment: Segment,
        held: dict[Buffer, Rows],
        should_stop: Callable[[], bool],
    ) -> bool:
        cpu = self._cpu
        # Only the CPU's SelectOutputRows can lie between two segments.
        if n_done < segment.start and not cpu.run(n_done, segment.start, should_stop):
            return False
        for buffer in segment.inputs:
            cpu.rows(buffer)[:] = held[buffer]
        if not cpu.run(segment.start, segment.stop, should_stop):
            return False
        for buffer in segment.outputs:
            held[buffer] = cpu.rows(buffer).copy()
        return True

    def weight_counts(self) -> tuple[float, float]:
        """The counts of `CpuBackend.weight_counts`, for the CPU's share of the model."""
        return self._cpu.weight_counts()

    def operation_seconds(self) -> dict[str, float]:
        """Both devices' times, which overlap where neurons or experts are split."""
        totals = self._cpu.operation_seconds()
        for label, seconds in self._gpu.operation_seconds().items():
            totals[label] = totals.get(label, 0.0) + seconds
        return totals

    def timing_shaders(self) -> AbstractContextManager[dict[tuple[str, str], ShaderTime]]:
        return self._gpu.timing_shaders()

    def close(self) -> None:
        if self.mixtures:
            self.mixtures.sender.close()
        self.mixtures = None
        self._cpu.close()
        self._gpu.close()


def _without_head(stages: Sequence[Stage], hidden: Buffer, has_head: bool) -> list[Stage]:
    """Stages that end before any head, and hand the hidden states to the host."""

    def shorten(segment: Segment | None) -> Segment | None:
        return segment and replace(segment, stop=segment.stop - has_head, outputs=[hidden])

    last = stages[-1]
    return [*stages[:-1], replace(last, gpu=shorten(last.gpu), cpu=shorten(last.cpu))]
