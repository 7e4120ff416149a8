"""Zero points out of their 32-bit words. The core unpacks the codes, which are far more."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

import numpy as np
from numpy.typing import NDArray


def unpack(
    words: NDArray[np.uint32], bits: int, places: Sequence[int] | None = None
) -> NDArray[np.int16]:
    """Each row of `words` as a little-endian stream of fields: [n_rows, n_words * 32 / bits].

    A run is the fewest words that hold whole fields. Its field i goes to `places[i]`.
    """
    run_words = bits // gcd(bits, 32)
    run_fields = run_words * 32 // bits
    runs = np.ascontiguousarray(words).reshape(-1, run_words)
    fields = np.empty((len(runs), run_fields), np.int16)
    for index, place in enumerate(places or range(run_fields)):
        word, shift = divmod(index * bits, 32)
        field = runs[:, word] >> np.uint32(shift)
        if shift + bits > 32:
            field |= runs[:, word + 1] << np.uint32(32 - shift)
        fields[:, place] = field & np.uint32((1 << bits) - 1)
    return fields.reshape(len(words), -1)
