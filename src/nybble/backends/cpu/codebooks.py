"""The codebooks of GGUF's IQ1, IQ2 and IQ3 types, which the gguf package has."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble import _core

ENCODINGS = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M")


def read_grid(encoding: str) -> NDArray[np.float32]:
    """The levels of each entry's weights."""
    from gguf import quants

    kind = getattr(quants, encoding)
    kind.init_grid()
    return np.reshape(kind.grid, kind.grid_shape)


class Entries(NamedTuple):
    sizes: tuple[float, ...]
    ranks: NDArray[np.uint8]  # [n_entries, weights in an entry], each an index into `sizes`


@cache
def read_codebook(encoding: str) -> Entries:
    grid = read_grid(encoding)
    sizes = np.unique(grid)
    return Entries(tuple(sizes.tolist()), np.searchsorted(sizes, grid).astype(np.uint8))


@cache
def codebook(encoding: str) -> _core.Codebook:
    return _core.Codebook(read_codebook(encoding).ranks)
