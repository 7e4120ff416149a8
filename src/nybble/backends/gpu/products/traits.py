"""The layouts of core/kernels/layout.h and tables.h, as far as a shader must know them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from nybble._core import Layout
from nybble.backends.cpu.layouts import Storage

GROUP = 32  # inputs
PANEL_ROWS = 16  # and the words in a line
STRIP_ROWS = 32
_NESTED_GROUPS = 8
BASE3_LINES = 13  # They hold 8 groups, at 5 codes to a byte.

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclass(frozen=True)
class Traits:
    bits: int
    zero: int = 0
    table: tuple[float, ...] = ()
    table_steps: int = 1  # for int8 inputs, the table is rounded to this many steps in a unit
    grouped: bool = False
    has_offsets: bool = False
    n_smalls: int = 0  # small scales in a group, if it is nested
    small_bits: int = 8
    scale_type: Layout = Layout.F16
    affine: bool = False  # Its offsets have the scales' type, and are added after scaling.
    is_e4m3: bool = False  # Its small scales, or else its levels, are 8-bit floats.
    index_bits: int = 0  # of a codebook, whose entries each stand for `entry_weights` weights
    entry_weights: int = 0

    @property
    def is_float(self) -> bool:
        return self.bits > 8

    @property
    def has_byte_levels(self) -> bool:
        """Whether it can multiply inputs that are rounded to int8."""
        return not (self.is_float or (self.is_e4m3 and self.grouped))

    @property
    def has_shift(self) -> bool:
        """Whether its offsets are added to the levels, before scaling."""
        return self.has_offsets and self.grouped and not self.affine


def _affine(bits: int) -> Traits:
    return Traits(bits, zero=128 * (bits == 8), grouped=True, has_offsets=True, affine=True)


def _codebook(index_bits: int, entry_weights: int, n_smalls: int, sign_bits: int = 1) -> Traits:
    return Traits(
        sign_bits,
        n_smalls=n_smalls,
        small_bits=4,
        index_bits=index_bits,
        entry_weights=entry_weights,
    )


TRAITS = {
    Layout.F32: Traits(32),
    Layout.F16: Traits(16),
    Layout.BF16: Traits(16),
    Layout.FLAT4: Traits(4, zero=8),
    Layout.FLAT5: Traits(5, zero=16),
    Layout.FLAT6: Traits(6, zero=32),
    Layout.FLAT8: Traits(8, zero=128),
    Layout.OFFSET4: Traits(4, has_offsets=True),
    Layout.OFFSET5: Traits(5, has_offsets=True),
    Layout.FLATIQ4: Traits(4, table=_IQ4),
    Layout.FLATFP4: Traits(4, table=_FP4, scale_type=Layout.BF16),
    Layout.NESTED2: Traits(2, has_offsets=True, n_smalls=2, small_bits=4),
    Layout.NESTED3: Traits(3, zero=4, n_smalls=2),
    Layout.NESTED4: Traits(4, has_offsets=True, n_smalls=1, small_bits=6),
    Layout.NESTED5: Traits(5, has_offsets=True, n_smalls=1, small_bits=6),
    Layout.NESTED6: Traits(6, zero=32, n_smalls=2),
    Layout.NESTEDIQ4: Traits(4, table=_IQ4, n_smalls=1),
    Layout.GROUPED2: Traits(2, grouped=True, has_offsets=True),
    Layout.GROUPED3: Traits(3, grouped=True, has_offsets=True),
    Layout.GROUPED4: Traits(4, grouped=True, has_offsets=True),
    Layout.GROUPED8: Traits(8, zero=128, grouped=True, has_offsets=True),
    Layout.GROUPEDNF4: Traits(4, table=_NF4, table_steps=127, grouped=True),
    Layout.GROUPEDFP8: Traits(8, grouped=True, is_e4m3=True),
    Layout.NESTEDFP4: Traits(4, table=_FP4, n_smalls=2, is_e4m3=True),
    **{Layout[f"AFFINE{bits}"]: _affine(bits) for bits in (2, 3, 4, 5, 6, 8)},
    Layout.TERNARY: Traits(2, zero=1, grouped=True),
    Layout.BINARY: Traits(1, zero=1, grouped=True),
    Layout.BASE3: Traits(0, zero=1),
    Layout.IQ3S: _codebook(9, 4, 1),
    Layout.IQ3XXS: _codebook(8, 4, 1),
    Layout.IQ2S: _codebook(10, 8, 2),
    Layout.IQ2XS: _codebook(9, 8, 2),
    Layout.IQ2XXS: _codebook(8, 8, 1),
    Layout.IQ1S: _codebook(12, 8, 1, sign_bits=0),
    Layout.IQ1M: _codebook(12, 8, 2, sign_bits=0),
}


class BlockShape(NamedTuple):
    """Where the parts of a block lie, in words from its start."""

    n_groups: int
    scale_type: Layout
    offsets: int
    smalls: int
    codes: int
    n_words: int


def shape_block(layout: Layout, n_groups: int = 1, scale_type: Layout = Layout.F16) -> BlockShape:
    """Only grouped layouts heed the last two arguments."""
    traits = TRAITS[layout]
    has_scales = not traits.is_float
    if layout == Layout.NESTEDFP4:
        n_groups, has_scales = 2, False
    elif not traits.grouped:
        n_groups = _NESTED_GROUPS if traits.n_smalls or layout == Layout.BASE3 else 1
    if not traits.grouped:
        scale_type = traits.scale_type
    offsets = has_scales * PANEL_ROWS * TRAITS[scale_type].bits // 32
    smalls = offsets + (offsets if traits.affine else traits.has_offsets * PANEL_ROWS // 2)
    n_smalls = (1 + traits.has_offsets) * traits.n_smalls * n_groups
    codes = smalls + PANEL_ROWS * n_smalls * traits.small_bits // 32
    n_lines = BASE3_LINES if layout == Layout.BASE3 else n_groups * traits.bits
    if traits.index_bits:
        n_lines += n_groups * traits.index_bits // traits.entry_weights
    return BlockShape(n_groups, scale_type, offsets, smalls, codes, codes + n_lines * PANEL_ROWS)


def block_of(storage: Storage) -> BlockShape:
    return shape_block(storage.layout, storage.block_groups, storage.scale_type)


def strip_bytes(storage: Storage) -> int:
    block = block_of(storage)
    return 2 * 4 * block.n_words * divide_up(storage.n_in, block.n_groups * GROUP)


def divide_up(n: int, divisor: int) -> int:
    return -(-n // divisor)
