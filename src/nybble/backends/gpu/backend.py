"""A Plan loaded onto a GPU."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.base import CacheGroup, Chunk, Output, image_rows
from nybble.backends.cpu.energies import guess_energies
from nybble.backends.cpu.layouts import Storages
from nybble.backends.gpu.adapters import Adapter, is_forked
from nybble.backends.gpu.compiling import MAX_LOGIT_ROWS, Program, compile_plan
from nybble.backends.gpu.device import Device, never
from nybble.backends.gpu.memory import row_stride
from nybble.backends.gpu.pages import FreePages
from nybble.backends.gpu.pieces import Piece, Submitter
from nybble.backends.gpu.states import USUAL_STATES, is_logged, run_again, shorten
from nybble.backends.gpu.steps import cut_by_outputs, pages_read
from nybble.backends.gpu.timing import ShaderTime
from nybble.backends.gpu.uploading import find_places, overwrite_expert, upload
from nybble.errors import ClosedError, UnsupportedError
from nybble.machine import format_bytes
from nybble.models.operations import Buffer, Expert
from nybble.models.plan import Plan

Rows = NDArray[np.float32]


class Pending:
    """A piece of a step that the device is running."""

    def __init__(self, backend: GpuBackend, piece: Piece, logits: Rows) -> None:
        self._backend, self.piece = backend, piece
        self._logits = logits
        self.results: dict[Buffer, Rows] | None = None

    def wait(self, should_stop: Callable[[], bool] = never) -> dict[Buffer, Rows] | None:
        """The outputs, or None once `should_stop` is true. Fills `logits` if the piece has them."""
        if self.results is None:
            self._backend._wait(self, should_stop)
        return self.results

    def take(self, data: memoryview, logits: Buffer) -> None:
        results, start = {}, 0
        for buffer, n_rows in self.piece.outputs:
            stride = row_stride(buffer.width)
            rows = np.frombuffer(data, np.float32, n_rows * stride, start).reshape(n_rows, stride)
            if buffer == logits:
                self._logits[:n_rows] = rows[:, : buffer.width]
            else:
                results[buffer] = rows[:, : buffer.width].copy()
            start += rows.nbytes
        self.results = results


class GpuBackend:
    """Implements Backend. The Plan may be any subset of a model's operations, in order.

    Its pages are allocated at the start: `n_pages` for a group without a window, else fewer.
    `exported` are the buffers that `submit` may be asked for.
    """

    page_tokens = _core.PAGE_TOKENS
    segment_tokens = _core.SEGMENT_TOKENS
    is_sparse = False

    def __init__(
        self,
        plan: Plan,
        storages: Storages,
        adapter: Adapter,
        *,
        kv: str,
        activations: str,
        n_pages: int,
        threads: int,
        exported: Collection[Buffer] = (),
        n_states: int = USUAL_STATES,
    ) -> None:
        program = compile_plan(
            plan,
            storages,
            kv=kv,
            activations=activations,
            n_pages=n_pages,
            capabilities=adapter.capabilities,
            exported=exported,
            n_states=n_states,
        )
        _check_bindings(program, adapter)
        self.adapter, self.n_pages, self.n_vocab = adapter, n_pages, plan.logits.width
        self._hidden, self.hidden_size = plan.hidden, plan.hidden.width if plan.hidden else 0
        self.groups: Sequence[CacheGroup] = program.pool.groups
        self.max_step_tokens = program.memory.max_rows
        self.max_logit_rows = self.max_step_tokens if plan.is_encoder else MAX_LOGIT_ROWS
        self.is_encoder, self._embedded = plan.is_encoder, plan.embedded
        self._images: dict[int, Rows] = {}  # the step's, until they are written
        self.state_bytes = program.states.state_bytes
        self._last_chunks: Sequence[Chunk] = ()
        self.n_dispatches = 0  # in all steps so far
        self._program, self._exported = program, {*exported, plan.hidden}
        self._free_pages = FreePages(self.groups)
        self._n_rows = self._n_wanted = 0
        self._logits: Rows = np.empty((0, self.n_vocab), np.float32)
        self._times: dict[tuple[str, str], ShaderTime] | None = None
        self._unread: Pending | None = None  # Its outputs are in the read-back buffer.
        self._seconds = dict.fromkeys(("GPU submitting", "GPU encoding ahead", "GPU waiting"), 0.0)

        self._places = find_places(program.gpu_buffers)

        device = Device(adapter, staging_bytes=program.staging_bytes, readback=program.readback)
        try:
            device.allocate(program.gpu_buffers)
            upload(device, program.gpu_buffers, storages, guess_energies(plan), threads)
        except BaseException:
            device.close()
            raise
        self._device: Device | None = device
        self._submitter = Submitter(device, plan, program)
        self.allocated_bytes = device.allocated_bytes

    def allocate_page(self, group: int) -> int:
        self._open()
        return self._free_pages.take(group)

    def free_page(self, group: int, page: int) -> None:
        self._open()
        self._free_pages.give_back(group, page)

    def copy_page(self, group: int, source: int, target: int) -> None:
        device, copies = self._open(), list(self._program.pool.copies(group, source, target))
        device.submit(device.encode((), copies))

    def allocate_state(self) -> int:
        self._open()
        return self._program.states.allocate()

    def free_state(self, state: int) -> None:
        self._open()
        self._program.states.free(state)

    def rewind_state(self, chunk_index: int, n_tokens: int) -> None:
        chunks = self._last_chunks
        if not is_logged(chunks):
            run_again(self, chunks[chunk_index], n_tokens)
            self._last_chunks = chunks
            return
        device, states = self._open(), self._program.states
        first_row = sum(len(chunk.tokens) for chunk in chunks[:chunk_index])
        device.write(states.runs, states.pack([shorten(chunks[chunk_index], n_tokens)], first_row))
        device.submit(device.encode([(each, 1) for each in states.replays]))

    def step(
        self,
        chunks: Sequence[Chunk],
        out: Rows,
        should_stop: Callable[[], bool],
        output: Output = "logits",
    ) -> bool:
        # What a stopped step had submitted still runs, and may take long.
        if not self._open().finish_read(should_stop):
            return False
        hidden = [self._hidden] if output == "hidden" and self._hidden else []
        stop = len(self._program.dispatches) - (bool(hidden) and not self.is_encoder)  # the head
        for part in cut_by_outputs(chunks, self.max_logit_rows):
            self.begin(part, out)
            results = self.submit(0, stop, {}, hidden).wait(should_stop)
            if results is None:
                return False
            for rows in results.values():
                out[: len(rows)] = rows
            out = out[self._n_wanted :]
        self._last_chunks = chunks  # `begin` has seen only the last part.
        return True

    def begin(self, chunks: Sequence[Chunk], logits: Rows) -> None:
        """Start a step that `submit` then takes in pieces. Outputs not yet waited for are lost."""
        started, device = perf_counter(), self._open()
        counts = sum(len(each.tokens) for each in chunks), sum(each.n_outputs for each in chunks)
        self._check_step(chunks, logits, *counts)
        self._last_chunks = chunks
        self._unread, self._images = None, image_rows(chunks)
        if counts != (self._n_rows, self._n_wanted):
            self._submitter.drop_ahead()
        (self._n_rows, self._n_wanted), self._logits = counts, logits
        device.write(self._program.layout.gpu_buffer, self._program.layout.pack(chunks))
        if self.state_bytes:
            device.write(self._program.states.runs, self._program.states.pack(chunks))
        self._seconds["GPU submitting"] += perf_counter() - started

    def submit(
        self, start: int, stop: int, inputs: Mapping[Buffer, Rows], outputs: Sequence[Buffer]
    ) -> Pending:
        """Fill `inputs` and start a range of operations. `outputs` keep the rows left after it."""
        device, program = self._open(), self._program
        assert self._exported.issuperset(outputs)
        if self._images and self._embedded and start == 0 < stop:
            self._embed_with_images(self._embedded)
            start = 1
        if self._unread and self._unread.piece.outputs:
            self._unread.wait()
        started = perf_counter()
        device.finish_read(never)
        n_live = self._n_wanted if stop > program.first_wanted else self._n_rows
        returned = dict.fromkeys(outputs, n_live)
        if program.logits_writer in range(start, stop) and self._n_wanted:
            returned[program.memory.logits] = self._n_wanted
        piece = Piece(start, stop, self._n_rows, self._n_wanted, tuple(returned.items()))
        for buffer, rows in inputs.items():
            self._write_rows(buffer, rows)
        if self._times is None:
            self.n_dispatches += self._submitter.submit(piece)
        else:
            self.n_dispatches += self._submitter.submit_timed(piece, self._times)
        self._unread = Pending(self, piece, self._logits)
        self._seconds["GPU submitting"] += perf_counter() - started
        return self._unread

    def replace_expert(self, slot: Expert, expert: Expert, packed: NDArray[np.uint8]) -> None:
        """Put an expert that is stored alike where the Plan has `slot`, for later submissions."""
        overwrite_expert(self._open(), self._program.memory, self._places, slot, expert, packed)

    def operation_seconds(self) -> dict[str, float]:
        """The host's time in all steps so far. The device runs during all but the first kind."""
        return dict(self._seconds)

    @contextmanager
    def timing_shaders(self) -> Iterator[dict[tuple[str, str], ShaderTime]]:
        """Steps in here run slowly, and add up their time by operation's and shader's label."""
        self._times = {}
        try:
            yield self._times
        finally:
            self._times = None

    def close(self) -> None:
        device, self._device, self._unread = self._device, None, None
        if device and not is_forked():
            self._submitter.drop_ahead()
            device.close()

    def _embed_with_images(self, embedded: Buffer) -> None:
        images, self._images = self._images, {}
        self.submit(0, 1, {}, ())
        for first, rows in images.items():
            self._write_rows(embedded, rows, first)

    def _write_rows(self, buffer: Buffer, rows: Rows, first: int = 0) -> None:
        stride = row_stride(buffer.width)
        if stride > buffer.width:  # np.pad would take longer than the write itself.
            padded = np.zeros((len(rows), stride), np.float32)
            padded[:, : buffer.width] = rows
            rows = padded
        target = self._program.memory.buffer(buffer)
        self._open().write(target, rows.astype(np.float32, copy=False), 4 * first * stride)

    def _wait(self, pending: Pending, should_stop: Callable[[], bool]) -> None:
        device, piece, started = self._open(), pending.piece, perf_counter()
        if pending is not self._unread:
            assert not piece.outputs, "a later step has begun"
            if self._unread is None or self._unread.wait(should_stop) is not None:
                pending.results = {}
            return
        if n_bytes := sum(4 * n * row_stride(each.width) for each, n in piece.outputs):
            device.start_read(n_bytes)
        self._submitter.encode_ahead()
        encoded = perf_counter()
        self._seconds["GPU encoding ahead"] += encoded - started
        take = partial(pending.take, logits=self._program.memory.logits)
        if n_bytes and device.finish_read(should_stop, take):
            self._unread = None
        elif not n_bytes and device.drain(should_stop):
            take(memoryview(b""))
            self._unread = None
        self._seconds["GPU waiting"] += perf_counter() - encoded

    def _check_step(
        self, chunks: Sequence[Chunk], logits: Rows, n_rows: int, n_wanted: int
    ) -> None:
        """Refuse a malformed step, on which a shader would not fail but compute nonsense."""
        if not 0 < n_rows <= self.max_step_tokens or n_wanted > self.max_logit_rows:
            raise ValueError(f"A step cannot have {n_rows} tokens and {n_wanted} rows of logits.")
        if self._program.logits_writer is not None and len(logits) < n_wanted:
            raise ValueError("There is no room for the step's logits.")
        for chunk in chunks:
            tokens = chunk.tokens
            if not tokens or chunk.start < 0 or not 0 <= chunk.n_outputs <= len(tokens):
                raise ValueError("A chunk is empty, or its position or outputs are out of range.")
            if min(tokens) < 0 or max(tokens) >= self.n_vocab:
                raise ValueError("A token is not in the vocabulary.")
            end = chunk.start + len(tokens)
            if any(each.bidirectional and each.start < end < each.end for each in chunk.images):
                raise ValueError("A chunk ends inside an image.")
            for index, (_, window, n_pages) in enumerate(self.groups):
                read = pages_read(chunk, window)
                pages = chunk.page_tables[index][read.start : read.stop]
                if len(pages) < len(read) or not 0 <= min(pages) <= max(pages) < (n_pages or 0):
                    raise ValueError(
                        "A page table is too short, or names a page that does not exist."
                    )

    def _open(self) -> Device:
        if self._device is None:
            raise ClosedError("The model has been closed. Create a new LLM.")
        return self._device


def _check_bindings(program: Program, adapter: Adapter) -> None:
    largest = max(
        gpu_buffer.n_bytes
        for gpu_buffer in program.gpu_buffers
        if gpu_buffer is not program.readback
    )
    if largest > adapter.capabilities.binding_bytes:
        raise UnsupportedError(
            f"The model needs {format_bytes(largest)} in one piece, but {adapter.name} binds at "
            f"most {format_bytes(adapter.capabilities.binding_bytes)}. "
            'Lower cache_budget or context, or use device="cpu".'
        )
