"""The cosines and sines of a step's rows. The host takes them, as a GPU's are inexact beyond pi."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nybble.backends.base import Chunk
from nybble.models.operations import Rope


def write_angles(chunks: Sequence[Chunk], rope: Rope, lag: int, out: NDArray[np.float32]) -> None:
    """Fill [rows, cosines and then sines], for the positions `lag` before the rows' own."""
    n_pairs = len(rope.frequencies)
    turns, row = np.empty((len(out), n_pairs), np.float32), 0
    for chunk in chunks:
        _write_positions(chunk, chunk.start - lag, turns[row : row + len(chunk.tokens)])
        row += len(chunk.tokens)
    turns *= rope.frequencies  # As on the CPU, the angle is a float32 product.
    out[:, :n_pairs] = np.cos(turns, dtype=np.float64)
    out[:, n_pairs:] = np.sin(turns, dtype=np.float64)
    if rope.magnitude != 1:
        out *= np.float32(rope.magnitude)


def _write_positions(chunk: Chunk, start: int, out: NDArray[np.float32]) -> None:
    """Each pair's position. An image's grid takes up only as many as its longer side has."""
    out[:] = np.arange(start, start + len(out))[:, None]
    for image in chunk.images:
        if not image.n_columns:
            continue
        n_saved = image.n_tokens - max(image.n_columns, image.n_tokens // image.n_columns)
        out[max(0, image.end - start) :] -= n_saved
        if inside := image.overlap(start, len(out)):
            index = np.arange(inside.start, inside.stop)[:, None] - image.start
            own = out[inside.start - start : inside.stop - start]
            own -= index
            own[:, 1 : 3 * image.n_row_pairs : 3] += index // image.n_columns
            own[:, 2 : 3 * image.n_column_pairs : 3] += index % image.n_columns
