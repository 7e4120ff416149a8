"""WGSL that expands one group of a compact layout, in registers. See core/kernels/expand.h.

Each function gives statements that define quad0 to quad7: four levels each, as signed bytes.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

from nybble._core import Layout
from nybble.backends.cpu.codebooks import read_grid
from nybble.backends.gpu.products.traits import BASE3_LINES, PANEL_ROWS, TRAITS

# A weight is this times the block's scale, an odd small scale and a level. The rest have 1/8.
_UNITS = {Layout.IQ3S: 1.0, Layout.IQ3XXS: 0.25}

COMPACT_WGSL = """
// Each byte is a fraction of 256. This gives its digit in base 3 at this power of 3, less 1.
fn base3_levels(bytes: u32, power: u32) -> u32 {
  let halves = (vec2u(bytes, bytes >> 8) & vec2u(0x00ff00ffu)) * power;
  let digits = ((halves & vec2u(0x00ff00ffu)) * 3u) & vec2u(0x03000300u);
  return (((digits.x >> 8) | digits.y) + 0x7f7f7f7fu) ^ 0x80808080u;
}
// Negates the bytes whose lowest bit is set in `signs`. None is zero, so nothing carries.
fn with_signs(levels: u32, signs: u32) -> u32 {
  let ones = signs & 0x01010101u;
  return (levels ^ (ones * 255u)) + ones;
}
"""


def is_compact(layout: Layout) -> bool:
    return layout in (Layout.BINARY, Layout.BASE3) or TRAITS[layout].index_bits > 0


def expand(name: str, layout: Layout) -> str:
    """It follows statements that define `codes`, the row's word of the block's first such line."""
    if layout == Layout.BINARY:
        text = f"\n  let bits = {name}[codes + within * {PANEL_ROWS}];"
        shifts = [2 * (quad % 4) + quad // 4 for quad in range(8)]
        quads = [f"with_signs(0x01010101u, ~bits >> {shift})" for shift in shifts]
    elif layout == Layout.BASE3:
        text, quads = _base3(name)
    else:
        text, quads = _look_up(name, layout)
    return text + "".join(f"\n  let quad{i} = {each};" for i, each in enumerate(quads))


def _base3(name: str) -> tuple[str, list[str]]:
    """Half a group is four digits of one line or, past the last line, the fifths of four."""
    text, quads = "", []
    for half in range(2):
        text += f"\n  let half{half} = 2 * within + {half};"
        is_fifth = f"half{half} >= {BASE3_LINES}"
        for quad in range(4):
            line = f"select(half{half}, 4 * (half{half} - {BASE3_LINES}) + {quad}, {is_fifth})"
            power = f"select({3**quad}u, 81u, {is_fifth})"
            quads.append(f"base3_levels({name}[codes + {line} * {PANEL_ROWS}], {power})")
    return text, quads


def _look_up(name: str, layout: Layout) -> tuple[str, list[str]]:
    traits = TRAITS[layout]
    entry_quads, n_high_bits = traits.entry_weights // 4, traits.index_bits - 8
    group_lines = 2 // entry_quads
    high_mask = (1 << (n_high_bits - (not traits.bits))) - 1  # IQ1's top bit shifts the entry.

    def read(line: str) -> str:
        return f"{name}[codes + ({line}) * {PANEL_ROWS}]"

    halves = "xy" if traits.n_smalls == 2 else "xx"
    text = f"""
  let small = within * {traits.n_smalls};
  let nibbles = {name}[smalls + small / 8 * {PANEL_ROWS}] >> (small / 4 % 2 * 4 + small % 4 * 8);
  scales *= (signed_bytes(nibbles & 0x0f0fu).{halves} * 2 + 1) * {_UNITS.get(layout, 0.125)};"""
    for line in range(group_lines):
        low = f"within * {group_lines} + {line}"
        bit = f"({low}) * {n_high_bits}"
        high = f"{read(f'{8 * group_lines} + {bit} / 8')} >> ({bit} % 8)" if n_high_bits else "0u"
        text += f"\n  let low{line} = {read(low)};\n  let high{line} = {high};"
    if traits.bits:
        text += f"\n  let signs = {read(f'{group_lines * traits.index_bits} + within')};"
    quads = []
    for quad in range(8):
        nth, part = divmod(quad % 4, entry_quads)
        line, shift = nth // 2, 8 * (nth % 2 + quad // 4 * 2)
        index = f"((low{line} >> {shift}) & 255) | (((high{line} >> {shift}) & {high_mask}) << 8)"
        levels = f"{name}[m.codebook + ({index}) * {entry_quads} + {part}]"
        if traits.bits:
            quads.append(f"with_signs({levels}, signs >> {quad})")
        else:
            down = f"((high{line} >> {shift + 3}) & 1) * 0x02020202u"
            quads.append(f"({levels} - {down}) ^ 0x80808080u")
    return text, quads


@cache
def codebook_words(encoding: str) -> NDArray[np.uint32]:
    """The entries' levels, a byte each. IQ1's are in eighths, shifted up, and have 128 added."""
    grid = read_grid(encoding)
    levels = 8 * grid + 129 if encoding.startswith("IQ1") else grid
    return levels.astype(np.uint8).ravel().view(np.uint32)
