"""A Plan loaded into the core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.base import Chunk
from nybble.backends.cpu.isa import choose_isa, warn_of_slow_kernels
from nybble.backends.cpu.probes import sample_reading
from nybble.backends.cpu.program import label_operation, translate
from nybble.backends.cpu.weights import pack_weights, packed_bytes
from nybble.errors import ClosedError, OptionError, ResourceError, UnsupportedError
from nybble.machine import format_bytes
from nybble.models.plan import KVSlot, Plan, StoreKV


def _slots(plan: Plan) -> set[KVSlot]:
    return {operation.slot for operation in plan.operations if isinstance(operation, StoreKV)}


def kv_bytes_per_token(plan: Plan, kv: str = "float16") -> int:
    page_bytes = sum(
        slot.n_kv_heads * _core.page_head_bytes(_core.KVType[kv], slot.head_size)
        for slot in _slots(plan)
    )
    return page_bytes // _core.PAGE_TOKENS


def _start_workers(isa: str, threads: int) -> _core.Workers:
    if threads > _core.MAX_THREADS:
        raise OptionError(f"threads is {threads}, but the limit is {_core.MAX_THREADS}.")
    try:
        return _core.Workers(isa, threads)
    except RuntimeError as error:
        raise ResourceError(
            f"The system refused to start {threads} threads ({error}). Ask for fewer."
        ) from None


class CpuBackend:
    """Implements Backend. `quant` applies to float matrices; others are repacked without loss."""

    page_tokens = _core.PAGE_TOKENS
    max_step_tokens = _core.MAX_STEP_TOKENS

    def __init__(
        self, plan: Plan, *, quant: str, activations: str, threads: int, kv: str = "float16"
    ) -> None:
        head_size = max((slot.head_size for slot in _slots(plan)), default=0)
        if head_size > _core.MAX_HEAD_SIZE:
            raise UnsupportedError(
                f"The model's head size is {head_size}, but the limit is {_core.MAX_HEAD_SIZE}."
            )
        self.isa = choose_isa()
        warn_of_slow_kernels(self.isa)
        self.threads = threads
        self.n_vocab = plan.logits.width
        self.page_bytes = kv_bytes_per_token(plan, kv) * self.page_tokens
        self.weight_bytes = packed_bytes(plan, quant)
        self._labels = [label_operation(operation, plan) for operation in plan.operations]
        workers = _start_workers(self.isa, threads)
        try:
            memory, matrices = pack_weights(plan, quant, workers)
            program = translate(plan, matrices, activations=activations, kv=kv)
            self._model: _core.Model | None = _core.Model(workers, program, memory)
            self._probe: Callable[[float], list[float]] | None = partial(
                sample_reading, workers, memory
            )
        except MemoryError:
            raise ResourceError(
                f"The system refused memory for the weights ({format_bytes(self.weight_bytes)}). "
                "Close other programs, or use fewer bits or a smaller model."
            ) from None

    def allocate_page(self) -> int:
        try:
            return self._open().allocate_page()
        except MemoryError:
            raise ResourceError(
                "The system refused memory for the KV cache. Lower cache_budget or context."
            ) from None

    def free_page(self, page: int) -> None:
        self._open().free_page(page)

    def copy_page(self, source: int, target: int) -> None:
        self._open().copy_page(source, target)

    def step(
        self, chunks: Sequence[Chunk], logits: NDArray[np.float32], should_stop: Callable[[], bool]
    ) -> bool:
        try:
            return self._open().step(chunks, logits, should_stop)
        except MemoryError:
            raise ResourceError(
                "The system refused working memory. Lower cache_budget or close other programs."
            ) from None

    def operation_seconds(self) -> dict[str, float]:
        """The time that each kind of operation has taken in all steps so far."""
        totals = dict.fromkeys(self._labels, 0.0)
        for label, seconds in zip(self._labels, self._open().operation_seconds(), strict=True):
            totals[label] += seconds
        return totals

    def sample_bandwidth(self, seconds: float) -> list[float]:
        """Rates at which this model's threads read its weights, in bytes a second. Not in a step."""
        self._open()
        assert self._probe is not None
        return self._probe(seconds)

    def close(self) -> None:
        self._model = self._probe = None

    def _open(self) -> _core.Model:
        if self._model is None:
            raise ClosedError("The model has been closed. Create a new LLM.")
        return self._model
