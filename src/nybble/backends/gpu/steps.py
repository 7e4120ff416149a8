"""What the device is told of a step, in one upload, and cutting a step that wants many outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from nybble._core import PAGE_TOKENS
from nybble.backends.base import Bidirectional, Chunk
from nybble.backends.gpu.memory import BufferView, GpuBuffer
from nybble.backends.gpu.rotary import write_angles
from nybble.models import operations as ops
from nybble.models.plan import Plan
from nybble.models.state import BLOCK_TOKENS

INDEX_LAG = BLOCK_TOKENS - 1  # A block's last row stores its key, turned for the block's start.
_FIELDS = 10  # of a Row in shaders/rows.wgsl
_MOST_CHUNKS = 256  # that a step has page tables for
_ROTATING = ops.StoreKV | ops.Attend | ops.StoreIndex | ops.ChooseBlocks | ops.WriteAngles

_Row = tuple[int, ...]


class StepLayout:
    """The upload holds all the rows, the wanted rows, each row's angles and the page tables.

    A sequence's tables begin with a word for each cache group. That word plus a page's number in
    the sequence, modulo 2**32, is where the page is named, so pages behind a window take no room.
    """

    def __init__(self, plan: Plan, n_pages: int, max_rows: int) -> None:
        self.angle_starts: dict[tuple[ops.Rope, int], int] = {}  # by RoPE and lag
        self._row_angles = 0
        for op in plan.operations:
            if isinstance(op, _ROTATING) and op.rope:
                key = op.rope, INDEX_LAG * isinstance(op, ops.StoreIndex)
                if key not in self.angle_starts:
                    self.angle_starts[key] = self._row_angles
                    self._row_angles += 2 * len(op.rope.frequencies)
        self._windows = [group.window for group in plan.cache_groups]
        self._is_encoder = plan.is_encoder
        self._rows_words = (_FIELDS * max_rows // 64 + 1) * 64  # aligned for a binding
        n_table_words = _MOST_CHUNKS * sum(
            1 + min(n_pages, (window + max_rows) // PAGE_TOKENS + 2 if window else n_pages)
            for window in self._windows
        )
        n_table_words = max(n_table_words, max_rows // PAGE_TOKENS + 2)  # for an encoder
        rows_bytes = 4 * self._rows_words
        words_bytes = 4 * (max_rows * self._row_angles + n_table_words)
        self.gpu_buffer = GpuBuffer(2 * rows_bytes + words_bytes, "scratch")
        self.all_rows = BufferView(self.gpu_buffer, 0, rows_bytes)
        self.wanted_rows = BufferView(self.gpu_buffer, rows_bytes, rows_bytes)
        self.words = BufferView(self.gpu_buffer, 2 * rows_bytes, words_bytes)

    def pack(self, chunks: Sequence[Chunk]) -> NDArray[np.uint32]:
        n_rows = sum(len(chunk.tokens) for chunk in chunks)
        n_angles = n_rows * self._row_angles
        rows: list[_Row] = []
        wanted: list[_Row] = []
        tables: list[int] = []
        for chunk in chunks:
            rows += self._rows_of(chunk, len(rows), n_angles + len(tables))
            wanted += rows[len(rows) - chunk.n_outputs :]
            tables += self._tables_of(chunk, n_angles + len(tables))
        if self._is_encoder:  # All its rows share one table.
            tables = [n_angles + 1, *range(-(-n_rows // PAGE_TOKENS))]

        packed = np.zeros(2 * self._rows_words + n_angles + len(tables), np.uint32)
        for start, listed in (0, rows), (self._rows_words, wanted):
            packed[start : start + 1 + _FIELDS * len(listed)] = [len(listed), *chain(*listed)]
        words = packed[2 * self._rows_words :]
        words[n_angles:] = tables
        angles = words[:n_angles].view(np.float32).reshape(n_rows, self._row_angles)
        for (rope, lag), start in self.angle_starts.items():
            write_angles(chunks, rope, lag, angles[:, start : start + 2 * len(rope.frequencies)])
        return packed

    def _rows_of(self, chunk: Chunk, first_row: int, tables: int) -> Iterator[_Row]:
        positions = range(chunk.start, chunk.start + len(chunk.tokens))
        places = range(first_row, first_row + len(positions)) if self._is_encoder else positions
        ends = [places.stop if self._is_encoder else place + 1 for place in places]
        windowed_ends = ends.copy()
        for image in chunk.images:
            for position in image.overlap(chunk.start, len(positions)):
                if image.bidirectional >= Bidirectional.WINDOWED:
                    windowed_ends[position - chunk.start] = image.end
                if image.bidirectional >= Bidirectional.EVERYWHERE:
                    ends[position - chunk.start] = image.end
        for i, (token, position) in enumerate(zip(chunk.tokens, positions, strict=True)):
            row = first_row + i
            own = position >= chunk.second_text, chunk.adapter % 2**32
            sight = places[i], ends[i], windowed_ends[i]
            yield token, position, row, tables, row * self._row_angles, *sight, *own

    def _tables_of(self, chunk: Chunk, start: int) -> list[int]:
        words = [0] * len(self._windows)
        for group, window in enumerate(self._windows):
            read = pages_read(chunk, window)
            words[group] = (start + len(words) - read.start) % 2**32
            words += chunk.page_tables[group][read.start : read.stop]
        return words


def pages_read(chunk: Chunk, window: int | None) -> range:
    """The part of a page table that a chunk's tokens see."""
    first = max(0, chunk.start + 1 - window) // PAGE_TOKENS if window else 0
    return range(first, -(-(chunk.start + len(chunk.tokens)) // PAGE_TOKENS))


def cut_by_outputs(chunks: Sequence[Chunk], most_outputs: int) -> Iterator[list[Chunk]]:
    """The same tokens in the same order, as steps that each want at most so many outputs.

    The later parts of a chunk update its next recurrent state in place.
    """
    step: list[Chunk] = []
    room = most_outputs
    for chunk in chunks:
        rest = chunk
        while rest.n_outputs > room:
            if room:
                n_taken = len(rest.tokens) - rest.n_outputs + room
                step.append(replace(rest, tokens=rest.tokens[:n_taken], n_outputs=room))
                rest = replace(
                    rest,
                    tokens=rest.tokens[n_taken:],
                    start=rest.start + n_taken,
                    n_outputs=rest.n_outputs - room,
                    state=rest.next_state,
                )
            yield step
            step, room = [], most_outputs
        step.append(rest)
        room -= rest.n_outputs
    yield step
