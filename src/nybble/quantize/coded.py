"""A quantized matrix, before any format's packing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class GridName(NamedTuple):
    """A GGUF type, or "symmetric" or "asymmetric" with bits and a group size that divides n_in."""

    kind: str
    bits: int = 0
    group_size: int = 0


@dataclass(frozen=True)
class Coded:
    """Every array has a row for each output, so rows can be picked and joined.

    `scales` and `offsets` are float16, one for a block or group. `small_scales` and `small_offsets`
    are int8, one for each 16 inputs in Q2_K, Q3_K, Q6_K and IQ2_S, and for each 32 in the others.

      Q4_0, Q5_0, Q8_0   scale * (code - 8, 16 or 128)
      Q4_1, Q5_1         scale * code + offset
      IQ4_NL             scale * table[code]
      IQ4_XS             scale * small_scale * table[code]; smalls are signed, of 6 bits
      IQ3 and IQ2 types  the same with odd smalls up to 31; neighbouring codes form a codebook entry
      Q3_K, Q6_K         scale * small_scale * (code - 4 or 32); smalls are signed, of 6 or 8 bits
      Q4_K, Q5_K         scale * small_scale * code - offset * small_offset; smalls are 0 to 63
      Q2_K               the same with smalls of 0 to 15
      symmetric          scale * (code - 2 ** (bits - 1)); a scale may be negative
      asymmetric         scale * (code - zero), with uint8 `zeros`
    """

    grid: GridName
    codes: NDArray[np.uint8]  # [n_out, n_in]
    parameters: dict[str, NDArray[Any]]  # each [n_out, its count in a row]
