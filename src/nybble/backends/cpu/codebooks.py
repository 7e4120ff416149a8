"""The codebooks of GGUF's IQ1, IQ2 and IQ3 types, which the gguf package has."""

from __future__ import annotations

from functools import cache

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


@cache
def codebook(encoding: str) -> _core.Codebook:
    grid = read_grid(encoding)
    return _core.Codebook(np.searchsorted(np.unique(grid), grid).astype(np.uint8))
