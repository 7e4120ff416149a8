"""A Plan loaded into the core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.base import CacheGroup, Chunk, Output, image_rows
from nybble.backends.cpu.cache import attends_in_integers, cache_groups, state_bytes
from nybble.backends.cpu.energies import guess_energies
from nybble.backends.cpu.experts import ExpertBounds, ExpertStore, routed_experts
from nybble.backends.cpu.layouts import Storages, choose_storage, packed_bytes, quantizes
from nybble.backends.cpu.lora import PackedUpdate
from nybble.backends.cpu.program import translate
from nybble.backends.cpu.steps import step_tokens
from nybble.backends.cpu.tables import watch_files
from nybble.backends.cpu.weights import pack_weights
from nybble.backends.cpu.workers import Workers, start_workers
from nybble.checkpoints import Tensor
from nybble.errors import ClosedError, ResourceError
from nybble.machine import format_bytes, run_on
from nybble.models.operations import Attend, Buffer, Expert
from nybble.models.plan import Plan

_NO_STORE = nullcontext()
_NO_WORKING_MEMORY = (
    "The system refused working memory. Lower cache_budget or close other programs."
)


class CpuBackend:
    """Implements Backend. `quant` applies to float matrices; others are repacked without loss.

    With `cpus`, all work is done on those CPUs, and so all memory comes from their NUMA node.
    The model starts a pool of `threads`, unless it is given `workers` to share with other models.
    A caller that has already called `choose_storage` passes the result as `storages`.
    Matrices that `storages` leaves out must be among those that `shares_with` has just packed.
    With `lazy_experts` or `expert_bounds`, routed experts are packed when they are first needed.
    """

    page_tokens = _core.PAGE_TOKENS
    segment_tokens = _core.SEGMENT_TOKENS

    def __init__(
        self,
        plan: Plan,
        *,
        quant: str,
        activations: str,
        threads: int = 1,
        workers: Workers | None = None,
        kv: str = "float16",
        cpus: frozenset[int] | None = None,
        storages: Storages | None = None,
        shares_with: CpuBackend | None = None,
        lazy_experts: bool = False,
        expert_bounds: ExpertBounds | None = None,
    ) -> None:
        self.n_vocab = plan.logits.width
        self.hidden = plan.hidden
        self.hidden_size = plan.hidden.width if plan.hidden else 0
        self.is_sparse = plan.is_sparse
        self.max_step_tokens = step_tokens(plan, bool(expert_bounds and expert_bounds.is_short))
        self._n_before_head = len(plan.operations) - (not plan.is_encoder)
        self.groups: Sequence[CacheGroup] = cache_groups(plan, kv)
        self.state_bytes = state_bytes(plan)
        storages = storages or choose_storage(plan, quant, activations)
        self.weight_bytes = packed_bytes(storages)
        self._labels = [operation.label for operation in plan.operations]
        self._attends = [i for i, op in enumerate(plan.operations) if op.label == Attend.label]
        self._embedded = plan.embedded
        self._images: dict[int, NDArray[np.float32]] = {}
        self._cpus = cpus
        self._file_checks = watch_files(plan.tables_on_disk)
        workers = workers or start_workers(threads, cpus)
        self.isa, self.threads = workers.isa, workers.n_threads
        self._shares_with = shares_with
        # A reference to a Tensor would keep its file mapped.
        self._matrices: WeakKeyDictionary[Tensor, _core.Matrix] = WeakKeyDictionary()
        self.experts: ExpertStore | None = None
        stored = routed_experts(plan.operations) if lazy_experts or expert_bounds else []
        run_on(cpus, self._load, plan, storages, workers, activations, kv, stored, expert_bounds)

    def _load(
        self,
        plan: Plan,
        storages: Storages,
        workers: Workers,
        activations: str,
        kv: str,
        stored: list[Expert],
        bounds: ExpertBounds | None,
    ) -> None:
        try:
            energies = guess_energies(plan) if quantizes(storages) else {}
            if stored:
                self.experts = ExpertStore(stored, storages, energies, workers, bounds)
            later = self.experts.matrices if self.experts else {}
            now = {tensor: each for tensor, each in storages.items() if tensor not in later}
            weights = pack_weights(now, energies, workers)
            if (other := self._shares_with) is not None:
                weights.matrices.update(other._matrices)
                weights.owner.append(other._model)
            self._matrices.update(weights.matrices)
            if self.experts is not None:
                weights.matrices.update(later)
                weights.owner.append(self.experts)
            program, self._buffers = translate(
                plan,
                weights,
                activations=activations,
                kv=kv,
                integer_attention=attends_in_integers(storages, activations),
                max_rows=self.max_step_tokens,
                store=self.experts,
            )
            self._model: _core.Model | None = _core.Model(workers, program, weights.owner)
            self._workers: Workers | None = workers
        except MemoryError:
            raise ResourceError(
                f"The system refused memory for the weights ({format_bytes(self.weight_bytes)}). "
                "Close other programs, or use fewer bits or a smaller model."
            ) from None
        if self.experts is not None:
            self.experts.start(self._cpus)

    def finish_loading(self) -> None:
        """Pack now the experts that would be packed between steps."""
        if (experts := self.experts) is not None:
            run_on(self._cpus, experts.fill)

    def add_adapter(self, updates: tuple[PackedUpdate, ...]) -> None:
        """Adapters are numbered from 0, in the order in which they are added."""
        self._open().add_adapter(updates)

    def allocate_page(self, group: int) -> int:
        try:
            page = self._open().allocate_page(group)
        except MemoryError:
            raise ResourceError(
                "The system refused memory for the KV cache. Lower cache_budget or context."
            ) from None
        self.give_way(self.groups[group].page_bytes)
        return page

    def free_page(self, group: int, page: int) -> None:
        self._open().free_page(group, page)
        self.give_way(-self.groups[group].page_bytes)

    def copy_page(self, group: int, source: int, target: int) -> None:
        run_on(self._cpus, self._open().copy_page, group, source, target)

    def allocate_state(self) -> int:
        try:
            state = self._open().allocate_state()
        except MemoryError:
            raise ResourceError(
                "The system refused memory for a recurrent state. Lower cache_budget."
            ) from None
        self.give_way(self.state_bytes)
        return state

    def free_state(self, state: int) -> None:
        self._open().free_state(state)
        self.give_way(-self.state_bytes)

    def give_way(self, n_bytes: int) -> None:
        """Have streamed experts make room for something else, or take back a negative amount."""
        if self.experts is not None:
            self.experts.give_way(n_bytes)

    def page_memory(self, group: int, page: int) -> memoryview:
        return self._open().page_memory(group, page).data

    def state_memory(self, state: int) -> memoryview:
        return self._open().state_memory(state).data

    def rewind_state(self, chunk_index: int, n_tokens: int) -> None:
        run_on(self._cpus, self._open().rewind_state, chunk_index, n_tokens)

    def step(
        self,
        chunks: Sequence[Chunk],
        out: NDArray[np.float32],
        should_stop: Callable[[], bool],
        output: Output = "logits",
    ) -> bool:
        if output == "hidden":
            return self._step_without_head(chunks, out, should_stop)
        if image_rows(chunks):
            self.begin(chunks, out)
            return self.run(0, len(self._labels), should_stop)
        return self._compute(self._open().step, chunks, out, should_stop)

    def _step_without_head(
        self, chunks: Sequence[Chunk], out: NDArray[np.float32], should_stop: Callable[[], bool]
    ) -> bool:
        assert self.hidden is not None
        self.begin(chunks, None)
        if not self.run(0, self._n_before_head, should_stop):
            return False
        rows = self.rows(self.hidden)
        out[: len(rows)] = rows
        return True

    def begin(self, chunks: Sequence[Chunk], logits: NDArray[np.float32] | None) -> None:
        """Start a step that `run` then takes in pieces. Only the head needs `logits`."""
        self._logits = logits  # The array must stay alive, because the core writes to it later.
        self._images = image_rows(chunks)
        try:
            self._open().begin(chunks, logits)
        except MemoryError:
            raise ResourceError(_NO_WORKING_MEMORY) from None

    def run(self, start: int, stop: int, should_stop: Callable[[], bool]) -> bool:
        """Run a range of the Plan's operations."""
        if self._images and self._embedded and start == 0 < stop:
            if not self._compute(self._open().run, 0, 1, should_stop):
                return False
            embedded, start = self.rows(self._embedded), 1
            for first, rows in self._images.items():
                embedded[first : first + len(rows)] = rows
        return self._compute(self._open().run, start, stop, should_stop)

    def _compute(self, method: Callable[..., bool], *arguments: object) -> bool:
        try:
            with _NO_STORE if self.experts is None else self.experts.in_step():
                is_finished = run_on(self._cpus, method, *arguments)
        except MemoryError:
            raise ResourceError(_NO_WORKING_MEMORY) from None
        # A step that has read a table from a changed file must fail, and not use what it read.
        for check in self._file_checks:
            check()
        return is_finished

    def rows(self, buffer: Buffer) -> NDArray[np.float32]:
        """A writable view of a buffer between pieces, [the step's rows, width]."""
        return self._open().rows(self._buffers[buffer])

    def weight_counts(self) -> tuple[float, float]:
        """The unread and the total weights of the matrices that can skip, summed over tokens."""
        return self._open().weight_counts()

    def operation_seconds(self) -> dict[str, float]:
        """The time that each kind of operation has taken in all steps so far."""
        totals = dict.fromkeys(self._labels, 0.0)
        for label, seconds in zip(self._labels, self.seconds_by_operation(), strict=True):
            totals[label] += seconds
        return totals

    def seconds_by_operation(self) -> list[float]:
        """The time that each operation of the Plan has taken in all steps so far."""
        return self._open().operation_seconds()

    def shared_seconds(self) -> float:
        """The time that the threads have spent on jobs that they shared, for any model."""
        return self._open().shared_seconds()

    def core_seconds(self) -> tuple[float, float]:
        """The time that all operations have taken in all steps so far, and attention's share."""
        seconds = self._open().operation_seconds()
        return sum(seconds), sum([seconds[index] for index in self._attends])

    def read_memory(self, memory: NDArray[np.uint8]) -> None:
        """Have this model's threads read `memory`, which pushes other data out of their caches."""
        self._open()
        assert self._workers is not None
        run_on(self._cpus, _core.time_reading, self._workers, memory)

    def close(self) -> None:
        if self.experts is not None:
            self.experts.close()
        self._model = self._workers = self.experts = None
        self._matrices.clear()
        self._file_checks = []  # These would keep the files mapped.

    def _open(self) -> _core.Model:
        if self._model is None:
            raise ClosedError("The model has been closed. Create a new LLM.")
        return self._model
