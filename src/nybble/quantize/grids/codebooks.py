"""The codebooks of the IQ2 and IQ3 types, as the quantizer uses them.

An entry holds the sizes of 4 or 8 weights, whose signs are stored apart. A weight's code is its
place among the sizes with both signs, so these types decode like any other table of levels.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

from nybble.backends.cpu.codebooks import read_codebook

# A block's scale, times a group's odd multiple, times this is what a size of 1 stands for.
UNITS = {"IQ3_S": 1, "IQ3_XXS": 1 / 4, "IQ2_S": 1 / 8}
EVEN_SIGNS = ("IQ3_XXS",)  # store 7 signs for 8 weights, and the last makes the negative ones even


def signed_levels(kind: str) -> tuple[float, ...]:
    sizes = [size * UNITS[kind] for size in read_codebook(kind).sizes]
    return (*(-size for size in reversed(sizes)), *sizes)


def split_codes(
    kind: str, codes: NDArray[np.uint8]
) -> tuple[NDArray[np.uint16], NDArray[np.uint8]]:
    """For rows of codes: the index of each entry, and a 1 for each negative weight."""
    book = read_codebook(kind)
    n_sizes = len(book.sizes)
    is_negative = codes < n_sizes
    ranks = np.where(is_negative, n_sizes - 1 - codes, codes - n_sizes)
    keys = _keys(ranks.reshape(len(codes), -1, book.ranks.shape[1]), n_sizes)
    return _indices(kind)[keys], is_negative.view(np.uint8)


@cache
def _indices(kind: str) -> NDArray[np.uint16]:
    sizes, ranks = read_codebook(kind)
    indices = np.zeros(len(sizes) ** ranks.shape[1], np.uint16)
    indices[_keys(ranks, len(sizes))] = np.arange(len(ranks))
    return indices


def _keys(ranks: NDArray[np.uint8], n_sizes: int) -> NDArray[np.uint16]:
    keys: NDArray[np.uint16] = ranks @ n_sizes ** np.arange(ranks.shape[-1], dtype=np.uint16)
    return keys
