"""A tensor as it lies in a mapped file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints.grouped import GroupedCodes
from nybble.errors import UnsupportedError


class BlockSize(NamedTuple):
    n_weights: int
    n_bytes: int


FLOAT_ENCODINGS = ("F32", "F16", "BF16")
BLOCKS = {
    "F32": BlockSize(1, 4),
    "F16": BlockSize(1, 2),
    "BF16": BlockSize(1, 2),
    "Q8_0": BlockSize(32, 34),
    "Q5_0": BlockSize(32, 22),
    "Q4_0": BlockSize(32, 18),
    "Q4_K": BlockSize(256, 144),
    "Q6_K": BlockSize(256, 210),
    "Q4_1": BlockSize(32, 20),
    "Q5_1": BlockSize(32, 24),
    "Q2_K": BlockSize(256, 84),
    "Q3_K": BlockSize(256, 110),
    "Q5_K": BlockSize(256, 176),
    "IQ4_NL": BlockSize(32, 18),
    "IQ4_XS": BlockSize(256, 136),
    "MXFP4": BlockSize(32, 17),
    "IQ3_S": BlockSize(256, 110),
    "IQ3_XXS": BlockSize(256, 98),
    "IQ2_S": BlockSize(256, 82),
    "IQ2_XS": BlockSize(256, 74),
    "IQ2_XXS": BlockSize(256, 66),
    "IQ1_S": BlockSize(256, 50),
    "IQ1_M": BlockSize(256, 56),
    "NVFP4": BlockSize(64, 36),
    "F8_E4M3": BlockSize(1, 1),
    "Q1_0": BlockSize(128, 18),
    "Q2_0": BlockSize(64, 18),
    "Q2_0_G128": BlockSize(128, 34),  # what Prism's early files mean by Q2_0
    "TQ1_0": BlockSize(256, 54),
    "TQ2_0": BlockSize(256, 66),
}


@dataclass(frozen=True, eq=False)
class Hadamard:
    """A transform that a matrix's inputs need, since its inverse is folded into the weights."""

    size: int  # Each run of this many inputs goes through Sylvester's matrix of ones.
    factors: NDArray[np.float32]  # [n_in]. Before that, the inputs are multiplied by these.
    order: NDArray[np.int32] | None  # First of all, input i is taken from place order[i].


@dataclass(frozen=True, eq=False)
class Tensor:
    """Compared by identity: a Plan that holds one Tensor twice ties those weights."""

    name: str
    encoding: str  # a key of BLOCKS or, with `grouped`, a name for display such as "AWQ4"
    shape: tuple[int, ...]  # [n_out, n_in] for a matrix
    blocks: NDArray[np.uint8]  # [n_rows, blocks per row, bytes per block], a view of the file
    drop_pages: Callable[[], None]  # lets the system take back what has been read of the file
    row_numbers: NDArray[np.intp] | None = None  # its rows among those of `blocks`, unless all
    grouped: GroupedCodes | None = None  # if set, `blocks` only tells the size in the file
    row_scales: NDArray[np.float32] | None = None  # They multiply the rows of `blocks`.
    hadamard: Hadamard | None = None
    # Raises CheckpointError if the file has shrunk or failed, and so may have been read as zeros.
    check_intact: Callable[[], None] | None = None
    parts: tuple[NDArray[np.uint8], ...] = ()  # With `grouped`, these are all its views of files.

    @property
    def n_weights(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.encoding in FLOAT_ENCODINGS

    @property
    def is_plain(self) -> bool:
        """Whether `blocks` already holds what `read_rows` gives."""
        return not self.grouped and self.row_numbers is None and self.blocks.flags.c_contiguous

    def views(self) -> tuple[NDArray[np.uint8], ...]:
        """Views that span all that reading this tensor touches of its files."""
        return self.parts or (self.blocks[self._row_span()],)

    def _row_span(self) -> slice:
        rows = self.row_numbers
        return slice(None) if rows is None else slice(rows.min(), rows.max() + 1)

    def rows(self, start: int, stop: int) -> Tensor:
        """One part of a fused matrix."""
        if self.grouped or self.row_numbers is not None:
            return self.pick_rows(np.arange(start, stop))
        return replace(
            self,
            shape=(stop - start, self.shape[1]),
            blocks=self.blocks[start:stop],
            row_scales=None if self.row_scales is None else self.row_scales[start:stop],
        )

    def pick_rows(self, rows: NDArray[np.intp]) -> Tensor:
        """A part whose rows are scattered. Nothing is copied until it is read."""
        numbers = rows if self.row_numbers is None else self.row_numbers[rows]
        return replace(self, shape=(len(rows), self.shape[1]), row_numbers=numbers)

    def rows_in(self, whole: Tensor) -> NDArray[np.intp]:
        """The places of a part's rows among the outputs of the tensor that it was cut from."""
        if self.row_numbers is not None:
            return self.row_numbers
        first = 0
        if self.n_weights < whole.n_weights:
            # A run of rows is a view, so its address tells where it starts, even if transposed.
            first = (self.blocks.ctypes.data - whole.blocks.ctypes.data) // self.blocks.strides[0]
        return np.arange(first, first + self.shape[0])

    @property
    def n_bytes(self) -> int:
        """In the file."""
        if self.row_numbers is None:
            return self.blocks.size
        n_rows = self.grouped.n_rows if self.grouped else len(self.blocks)
        return self.blocks.size * len(self.row_numbers) // n_rows

    def transposed(self) -> Tensor:
        """A float matrix that was stored [n_in, n_out]. One in FP8 is widened to float32."""
        if self.encoding == "F8_E4M3" or (self.grouped and self.grouped.packing == "fp8"):
            return from_floats(self.name, self._widen_fp8().T)
        if not self.is_float:
            raise UnsupportedError(
                f"Tensor {self.name!r} is {self.encoding}, but this model's matrices are stored "
                "transposed, which needs F32, F16 or BF16."
            )
        return replace(self, shape=self.shape[::-1], blocks=self.blocks.transpose(1, 0, 2))

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Contiguous bytes, [stop - start, row_bytes]. Copies only transposed or picked rows."""
        numbers = self.row_numbers
        blocks = self.blocks[slice(start, stop) if numbers is None else numbers[start:stop]]
        if not blocks.flags.c_contiguous:
            # Moving whole elements is several times faster than moving their bytes.
            blocks = np.ascontiguousarray(blocks.view(f"u{blocks.shape[2]}")).view(np.uint8)
        return blocks.reshape(len(blocks), -1)

    def to_float32(self) -> NDArray[np.float32]:
        """A copy of a small float tensor, such as a norm's weights."""
        if self.hadamard:
            raise UnsupportedError(
                f"Tensor {self.name!r} cannot take a Hadamard transform in this model. "
                "Use a file without the prism.hadamard keys."
            )
        if not self.is_float:
            raise UnsupportedError(
                f"Tensor {self.name!r} is {self.encoding}, but only matrices can be quantized. "
                "Use a file that keeps it as F32, F16 or BF16."
            )
        rows = self.blocks if self.row_numbers is None else self.row_numbers
        data = self.read_rows(0, len(rows)).copy()
        if self.encoding == "BF16":
            values = (data.view("<u2").astype(np.uint32) << np.uint32(16)).view(np.float32)
        else:
            values = data.view("<f4" if self.encoding == "F32" else "<f2").astype(np.float32)
        return values.reshape(self.shape)

    def _widen_fp8(self) -> NDArray[np.float32]:
        # With one more bit for its exponent, a code is a float16 of 2^-8 times its value.
        codes = self.read_rows(0, self.shape[0]).astype(np.uint16)
        halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16)
        values = np.where(codes & 0x7F == 0x7F, np.nan, halves.astype(np.float32) * 256)
        rows = slice(None) if self.row_numbers is None else self.row_numbers
        if self.grouped:
            values *= self.grouped.read_parameters()[0].T[rows][:, self.grouped.groups]
        elif self.row_scales is not None:
            values *= self.row_scales[rows, None]
        self.drop_pages()
        return values


def from_floats(name: str, values: NDArray[np.float32]) -> Tensor:
    """A tensor that lies in memory, and in no file."""
    blocks = np.ascontiguousarray(values).reshape(-1, values.shape[-1], 1).view(np.uint8)
    return Tensor(name, "F32", values.shape, blocks, lambda: None)
