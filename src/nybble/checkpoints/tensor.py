"""A tensor as it lies in a mapped file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.errors import UnsupportedError


class Block(NamedTuple):
    n_weights: int
    n_bytes: int


FLOAT_ENCODINGS = ("F32", "F16", "BF16")
BLOCKS = {
    "F32": Block(1, 4),
    "F16": Block(1, 2),
    "BF16": Block(1, 2),
    "Q8_0": Block(32, 34),
    "Q5_0": Block(32, 22),
    "Q4_0": Block(32, 18),
    "Q4_K": Block(256, 144),
    "Q6_K": Block(256, 210),
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """Compared by identity: a Plan that holds one Tensor twice ties those weights."""

    name: str
    encoding: str  # a key of BLOCKS
    shape: tuple[int, ...]  # [n_out, n_in] for a matrix
    blocks: NDArray[np.uint8]  # [n_rows, blocks per row, bytes per block], a view of the file
    drop_pages: Callable[[], None]  # lets the system take back what has been read of the file

    @property
    def n_weights(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.encoding in FLOAT_ENCODINGS

    def rows(self, start: int, stop: int) -> Tensor:
        """One part of a fused matrix."""
        return replace(self, shape=(stop - start, self.shape[1]), blocks=self.blocks[start:stop])

    def transposed(self) -> Tensor:
        """A float matrix that was stored [n_in, n_out]."""
        assert self.is_float
        return replace(self, shape=self.shape[::-1], blocks=self.blocks.transpose(1, 0, 2))

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Contiguous bytes, [stop - start, row_bytes]. Copies only a transposed matrix."""
        blocks = self.blocks[start:stop]
        if not blocks.flags.c_contiguous:
            # Moving whole elements is several times faster than moving their bytes.
            blocks = np.ascontiguousarray(blocks.view(f"u{blocks.shape[2]}")).view(np.uint8)
        return blocks.reshape(len(blocks), -1)

    def to_float32(self) -> NDArray[np.float32]:
        """A copy of a small float tensor, such as a norm's weights."""
        if not self.is_float:
            raise UnsupportedError(
                f"Tensor {self.name!r} is {self.encoding}, but only matrices can be quantized. "
                "Use a file that keeps it as F32, F16 or BF16."
            )
        data = self.read_rows(0, len(self.blocks)).copy()
        if self.encoding == "BF16":
            values = (data.view("<u2").astype(np.uint32) << np.uint32(16)).view(np.float32)
        else:
            values = data.view("<f4" if self.encoding == "F32" else "<f2").astype(np.float32)
        return values.reshape(self.shape)
