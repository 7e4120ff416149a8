"""Each type as a grid: levels, and the scales and offsets that a group of inputs may have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.errors import OptionError
from nybble.quantize.coded import Coded, GridName
from nybble.quantize.grids.codebooks import signed_levels

Floats = NDArray[np.float32]

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_CACHED_WEIGHTS = 1 << 16  # are decoded at a time


@dataclass(frozen=True)
class Grid:
    """A group shares a scale. In a K-quant that is a whole multiple of its block's."""

    name: GridName
    bits: int
    group_size: int
    # "centred" levels lie around 0, and so do a codebook's, which allows only some combinations.
    # The others start at a float offset or a whole zero point.
    style: Literal["centred", "offset", "zero", "codebook"]
    table: tuple[float, ...] | None = None
    small_range: tuple[int, int] | None = None

    @property
    def block_size(self) -> int:
        return 256 if self.small_range else self.group_size

    @property
    def n_levels(self) -> int:
        return len(self.table) if self.table else 1 << self.bits

    @property
    def levels(self) -> Floats:
        return np.array(self.table or range(self.n_levels), np.float32)

    @property
    def run_size(self) -> int:
        """How many neighbouring inputs must be rounded together."""
        return _core.CODEBOOK_RUN if self.style == "codebook" else 1


_GGUF: dict[str, tuple[Any, ...]] = {
    "Q4_0": (4, 32, "centred"),
    "Q5_0": (5, 32, "centred"),
    "Q8_0": (8, 32, "centred"),
    "Q4_1": (4, 32, "offset"),
    "Q5_1": (5, 32, "offset"),
    "IQ4_NL": (4, 32, "centred", _IQ4),
    "IQ4_XS": (4, 32, "centred", _IQ4, (-32, 31)),
    "Q2_K": (2, 16, "offset", None, (0, 15)),
    "Q3_K": (3, 16, "centred", None, (-32, 31)),
    "Q4_K": (4, 32, "offset", None, (0, 63)),
    "Q5_K": (5, 32, "offset", None, (0, 63)),
    "Q6_K": (6, 16, "centred", None, (-128, 127)),
}
_CODEBOOKS = {"IQ3_S": (3, 32), "IQ3_XXS": (3, 32), "IQ2_S": (2, 16)}


def make_grid(name: GridName) -> Grid:
    if name.kind in _GGUF:
        return Grid(name, *_GGUF[name.kind])
    if name.kind in _CODEBOOKS:
        return Grid(name, *_CODEBOOKS[name.kind], "codebook", signed_levels(name.kind), (1, 31))
    if name.group_size > _core.MAX_ROUNDED_COLUMNS:
        raise OptionError(
            f"Groups of {name.group_size} are too large. Use {_core.MAX_ROUNDED_COLUMNS} or less."
        )
    return Grid(name, name.bits, name.group_size, "centred" if name.kind == "symmetric" else "zero")


def group_lines(coded: Coded) -> tuple[Floats, Floats]:
    """Each group's scale and offset, [n_out, n_groups]: a weight is scale * level + offset."""
    grid, parameters = make_grid(coded.grid), coded.parameters

    def of_groups(name: str) -> Floats:
        values = parameters[name].astype(np.float32)
        if grid.small_range:
            values = values.repeat(grid.block_size // grid.group_size, axis=1)
            values *= parameters[f"small_{name}"]
        return values

    scales = of_groups("scales")
    if grid.style == "offset":
        return scales, of_groups("offsets") * (-1 if grid.small_range else 1)
    if grid.style == "zero":
        return scales, -scales * parameters["zeros"]
    return scales, scales * (0 if grid.table else -(grid.n_levels // 2))


def decode(coded: Coded) -> Floats:
    grid, (scales, offsets) = make_grid(coded.grid), group_lines(coded)
    codes = coded.codes.reshape(*scales.shape, -1)
    weights: Floats = np.empty(codes.shape, np.float32)
    step = max(1, _CACHED_WEIGHTS // coded.codes.shape[1])
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        part = weights[rows]
        part[...] = grid.levels.take(codes[rows]) if grid.table else codes[rows]
        part *= scales[rows, :, None]
        if not grid.table:
            part += offsets[rows, :, None]
    return weights.reshape(coded.codes.shape)
