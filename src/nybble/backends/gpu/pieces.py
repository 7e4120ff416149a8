"""Submitting a range of a step's operations, with as little work on the host as wgpu allows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from nybble.backends.gpu.compiling import Program
from nybble.backends.gpu.device import Copy, Device
from nybble.backends.gpu.memory import Dispatch, row_stride
from nybble.backends.gpu.timing import ShaderTime
from nybble.models.operations import Buffer
from nybble.models.plan import Plan

if TYPE_CHECKING:
    from nybble.backends.gpu.native import Commands, Recording

# A desktop resets a GPU that spends about 2 s on one submission, and 256 rows of a 7B model can
# take a small GPU longer. So a step is cut wherever its rows, times the bytes of weights and KV
# that they may read, pass this: about 0.14 TFLOP with 4 bits. The host does not wait in between.
_SUBMISSION_ROW_BYTES = 32 << 30
_MOST_RECORDED = 1024  # pieces


class Piece(NamedTuple):
    """Everything that the encoded commands of a part of a step depend on."""

    start: int
    stop: int
    n_rows: int
    n_wanted: int
    outputs: tuple[tuple[Buffer, int], ...]  # each with its number of rows


class Submitter:
    """wgpu runs encoded commands only once, so each piece is recorded and then replayed.

    Both ways of submitting return the number of dispatches.
    """

    def __init__(self, device: Device, plan: Plan, program: Program) -> None:
        self._device, self._program = device, program
        self._selects_rows = plan.row_selection is not None
        self._labels = [op.label for op in plan.operations]
        self._recordings: dict[Piece, list[Recording]] = {}
        self._spent: dict[Piece, list[Recording]] = {}  # submitted since `encode_ahead`
        self._ahead: dict[Piece, list[Commands]] = {}

    def submit(self, piece: Piece) -> int:
        recordings = self._spent[piece] = self._record(piece)
        for commands in self._ahead.pop(piece, None) or map(self._device.replay, recordings):
            self._device.submit(commands)
        return sum(len(each.dispatches) for each in recordings)

    def encode_ahead(self) -> None:
        """While the device runs, encode what it was given again, for the next step."""
        while self._spent:
            piece, recordings = self._spent.popitem()
            self._ahead[piece] = list(map(self._device.replay, recordings))

    def drop_ahead(self) -> None:
        self._ahead.clear()
        self._spent.clear()

    def submit_timed(self, piece: Piece, times: dict[tuple[str, str], ShaderTime]) -> int:
        device, n_dispatches = self._device, 0
        for batch in self._batches(piece):
            taken = device.time([each[1:] for each in batch])
            for (index, dispatch, _), seconds in zip(batch, taken, strict=True):
                key = self._labels[index], dispatch.shader.label
                times.setdefault(key, ShaderTime()).add(dispatch, seconds)
            n_dispatches += len(batch)
        device.submit(device.encode((), self._copies(piece)))
        return n_dispatches

    def _record(self, piece: Piece) -> list[Recording]:
        """The piece's submissions. Those of the pieces that were used last are kept."""
        recordings = self._recordings.pop(piece, None)
        if recordings is None:
            device = self._device
            *first, last = ([each[1:] for each in batch] for batch in self._batches(piece))
            recordings = [*map(device.record, first), device.record(last, self._copies(piece))]
            if len(self._recordings) == _MOST_RECORDED:
                del self._recordings[next(iter(self._recordings))]
        self._recordings[piece] = recordings
        return recordings

    def _batches(self, piece: Piece) -> Iterator[list[tuple[int, Dispatch, int]]]:
        """Each submission's dispatches, between their operation's index and their rows."""
        program = self._program
        batch: list[tuple[int, Dispatch, int]] = []
        row_bytes = 0
        for index in range(piece.start, piece.stop):
            n_rows = piece.n_wanted if index >= program.first_wanted else piece.n_rows
            if self._selects_rows and index == program.first_wanted and n_rows == piece.n_rows:
                continue
            if row_bytes > _SUBMISSION_ROW_BYTES:
                yield batch
                batch, row_bytes = [], 0
            batch += [
                (index, each, n_rows)
                for each in program.dispatches[index]
                if n_rows in each.row_counts and each.done_by < piece.start
            ]
            if n_rows > 1:
                row_bytes += n_rows * program.read_bytes[index]
        yield batch

    def _copies(self, piece: Piece) -> list[Copy]:
        program = self._program
        copies: list[Copy] = []
        end = 0
        for buffer, n_rows in piece.outputs:
            if n_bytes := 4 * n_rows * row_stride(buffer.width):
                copies.append((program.memory.buffer(buffer), 0, program.readback, end, n_bytes))
                end += n_bytes
        return copies
