"""What the device is told of a step, in one upload, and cutting a step that wants many outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.base import Chunk
from nybble.backends.gpu.memory import BufferView, GpuBuffer
from nybble.models.operations import Rope

_FIELDS = 5  # of a Row in shaders/rows.wgsl


class StepLayout:
    """The upload holds all the rows, the wanted rows, each row's angles and the page tables."""

    def __init__(self, ropes: Iterable[Rope], n_pages: int, max_rows: int) -> None:
        self.angle_starts: dict[Rope, int] = {}
        self._row_angles = 0
        for rope in dict.fromkeys(ropes):
            self.angle_starts[rope] = self._row_angles
            self._row_angles += 2 * len(rope.frequencies)
        self._n_pages = n_pages
        self._rows_words = (_FIELDS * max_rows // 64 + 1) * 64  # aligned for a binding
        rows_bytes, words_bytes = 4 * self._rows_words, 4 * max_rows * (self._row_angles + n_pages)
        self.gpu_buffer = GpuBuffer(2 * rows_bytes + words_bytes, "scratch")
        self.all_rows = BufferView(self.gpu_buffer, 0, rows_bytes)
        self.wanted_rows = BufferView(self.gpu_buffer, rows_bytes, rows_bytes)
        self.words = BufferView(self.gpu_buffer, 2 * rows_bytes, words_bytes)

    def pack(self, chunks: Sequence[Chunk]) -> NDArray[np.uint32]:
        n_rows = sum(len(chunk.tokens) for chunk in chunks)
        n_angles = n_rows * self._row_angles
        rows: list[tuple[int, ...]] = []
        wanted: list[tuple[int, ...]] = []
        tables: list[int] = []
        for chunk in chunks:
            table = n_angles + len(tables)
            for position, token in enumerate(chunk.tokens, chunk.start):
                rows.append((token, position, len(rows), table, len(rows) * self._row_angles))
            wanted += rows[len(rows) - chunk.n_outputs :]
            if self._n_pages:
                n_positions = chunk.start + len(chunk.tokens)
                tables += chunk.page_tables[0][: -(-n_positions // _core.PAGE_TOKENS)]

        packed = np.zeros(2 * self._rows_words + n_angles + len(tables), np.uint32)
        for start, listed in (0, rows), (self._rows_words, wanted):
            packed[start] = len(listed)
            packed[start + 1 :][: _FIELDS * len(listed)] = np.array(listed, np.uint32).ravel()
        words = packed[2 * self._rows_words :]
        words[n_angles:] = tables
        angles = words[:n_angles].view(np.float32).reshape(n_rows, self._row_angles)
        positions = np.array([row[1] for row in rows], np.float32)
        for rope, start in self.angle_starts.items():
            # As on the CPU, the angle is a float32 product. The host takes its cosine and sine,
            # because a GPU's are inexact beyond pi.
            turns = np.outer(positions, rope.frequencies).astype(np.float64)
            both = np.concatenate([np.cos(turns), np.sin(turns)], axis=1, dtype=np.float32)
            angles[:, start : start + both.shape[1]] = both * np.float32(rope.magnitude)
        return packed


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
