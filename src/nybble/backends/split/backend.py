"""A back end that runs a Split's stages on a GPU and the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from nybble.backends.base import NO_STATE, CacheGroup, Chunk, Output
from nybble.backends.cpu import CpuBackend, Workers
from nybble.backends.gpu.adapters import Adapter
from nybble.backends.gpu.backend import GpuBackend
from nybble.backends.gpu.states import rewind
from nybble.backends.gpu.steps import cut_by_outputs
from nybble.backends.split.pages import SplitPages
from nybble.backends.split.placement import Placement
from nybble.backends.split.stages import Rows, Segment, Side, Stage
from nybble.models.operations import Buffer


def start_backend(
    placement: Placement,
    adapter: Adapter,
    *,
    quant: str,
    kv: str,
    activations: str,
    threads: int,
    cpus: frozenset[int] | None,
    workers: Workers | None = None,
) -> GpuBackend | SplitBackend:
    """Reads the weights. After OutOfGpuMemory or any other error, nothing stays allocated."""
    parts = placement.parts
    side = parts if isinstance(parts, Side) else parts.gpu
    gpu = GpuBackend(
        side.plan,
        side.storages,
        adapter,
        kv=kv,
        activations=activations,
        n_pages=placement.n_pages,
        n_states=placement.n_states,
        threads=threads,
        exported=() if isinstance(parts, Side) else parts.exported,
    )
    if isinstance(parts, Side):
        return gpu
    with ExitStack() as on_failure:
        on_failure.callback(gpu.close)
        cpu = CpuBackend(
            parts.cpu.plan,
            quant=quant,
            activations=activations,
            threads=threads,
            workers=workers,
            kv=kv,
            cpus=cpus,
            storages=parts.cpu.storages,
        )
        on_failure.pop_all()
    return SplitBackend(gpu, cpu, parts.stages)


class SplitBackend:
    """Implements Backend."""

    is_sparse = False

    def __init__(self, gpu: GpuBackend, cpu: CpuBackend, stages: Sequence[Stage]) -> None:
        self._gpu, self._cpu, self._stages = gpu, cpu, stages
        self._pages = SplitPages(gpu, cpu)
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
        rewind(self, chunks[chunk_index], n_tokens)
        self._last_chunks = chunks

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
            self._gpu.begin(list(map(self._pages.on_gpu, some)), out[:n_outputs])
            self._cpu.begin(list(map(self._on_cpu, some)), None if hidden else out[:n_outputs])
            held: dict[Buffer, Rows] = {}
            if not self._run_stages(stages, n_outputs, held, should_stop):
                return False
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
        return replace(
            chunk, page_tables=tables, state=state, next_state=next_state, is_draft=False
        )

    def _run_stages(
        self,
        stages: Sequence[Stage],
        n_outputs: int,
        held: dict[Buffer, Rows],
        should_stop: Callable[[], bool],
    ) -> bool:
        """`held` gets the buffers that the devices hand to the host."""
        n_cpu_done = 0
        for stage in stages:
            is_last = stage.drops_rows and n_outputs == 0
            pending = None
            if on := stage.gpu:
                inputs = {buffer: held[buffer] for buffer in on.inputs}
                pending = self._gpu.submit(on.start, on.stop, inputs, () if is_last else on.outputs)
            if stage.cpu:
                if not self._run_cpu(n_cpu_done, stage.cpu, held, should_stop):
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
        """Both devices' times, which overlap where neurons are split."""
        totals = self._cpu.operation_seconds()
        for label, seconds in self._gpu.operation_seconds().items():
            totals[label] = totals.get(label, 0.0) + seconds
        return totals

    def close(self) -> None:
        self._cpu.close()
        self._gpu.close()


def _without_head(stages: Sequence[Stage], hidden: Buffer, has_head: bool) -> list[Stage]:
    """Stages that end before any head, and hand the hidden states to the host."""

    def shorten(segment: Segment | None) -> Segment | None:
        return segment and replace(segment, stop=segment.stop - has_head, outputs=[hidden])

    last = stages[-1]
    return [*stages[:-1], replace(last, gpu=shorten(last.gpu), cpu=shorten(last.cpu))]
