"""WGSL that reads one group of one row of a packed matrix.

Neighbouring threads should take neighbouring rows, whose words lie side by side.
"""

from __future__ import annotations

from nybble._core import Layout
from nybble.backends.gpu.products.compact import COMPACT_WGSL, expand, is_compact
from nybble.backends.gpu.products.traits import PANEL_ROWS, TRAITS, Traits, shape_block

SCALE_TYPES = (Layout.F16, Layout.BF16, Layout.F32)

READING_WGSL = (
    COMPACT_WGSL
    + """
struct Matrix {
  panel_words: u32,
  block_words: u32,
  block_shift: u32,
  scale_type: u32,
  codes: u32,
  n_groups: u32,
  first_row: u32,     // the job's, in its buffer
  input_stride: u32,  // in vectors
  row_scales: u32,    // These two follow the strips, at these words of the buffer.
  codebook: u32,
  spare0: u32, spare1: u32,
}

// weight = (level + shift) * scale + offset, with a scale and an offset for each half.
struct Levels {
  quads: array<u32, 8>,  // signed bytes
  shift: f32,
  scales: vec2f,
  offsets: vec2f,
}
alias Floats = array<vec4f, 8>;

fn signed_bytes(word: u32) -> vec4f {
  return vec4f(bitcast<vec4i>(vec4u(word) << vec4u(24, 16, 8, 0)) >> vec4u(24));
}
fn half_of(word: u32, row: u32) -> f32 { return unpack2x16float(word >> (16 * (row & 1))).x; }
fn brain_half_of(word: u32, row: u32) -> f32 {
  return bitcast<f32>((word >> (16 * (row & 1))) << 16);
}
fn e4m3_sizes(word: u32) -> vec4f {
  let bytes = (vec4u(word) >> vec4u(0, 8, 16, 24)) & vec4u(127);
  let normal = bitcast<vec4f>((bytes << vec4u(20)) + vec4u(120u << 23));
  return select(normal, vec4f(bytes) / 512, bytes < vec4u(8));
}
fn e4m3_bytes(word: u32) -> vec4f {
  let signs = (vec4u(word) << vec4u(24, 16, 8, 0)) & vec4u(0x80000000u);
  return bitcast<vec4f>(bitcast<vec4u>(e4m3_sizes(word)) | signs);
}
fn scale_of(word: u32, row: u32, scale_type: u32) -> f32 {  // by its place in SCALE_TYPES
  let narrow = select(brain_half_of(word, row), half_of(word, row), scale_type == 0);
  return select(narrow, bitcast<f32>(word), scale_type == 2);
}
fn look_up(table: vec4u, codes: u32) -> u32 {
  let places = vec4u(0, 8, 16, 24);
  let code = vec4u(codes) >> places;
  let is_odd = (code & vec4u(4)) != vec4u(0);
  let words = select(select(table.xxxx, table.yyyy, is_odd), select(table.zzzz, table.wwww, is_odd),
                     (code & vec4u(8)) != vec4u(0));
  let bytes = ((words >> (8 * (code & vec4u(3)))) & vec4u(255)) << places;
  return bytes.x | bytes.y | bytes.z | bytes.w;
}
"""
)


def element_type(layout: Layout, has_f16: bool) -> str:
    return "f16" if has_f16 and layout == Layout.F16 else "u32"


def reader(
    name: str, layout: Layout, *, rounded: bool, has_f16: bool, is_scaled: bool = False
) -> str:
    """Defines read_<name>(matrix, row, group), which gives Levels if `rounded`, or else Floats.

    A matrix with row scales `is_scaled`, and cannot be read as f16.
    """
    traits = TRAITS[layout]
    factor = f" * bitcast<f32>({name}[m.row_scales + row])" * is_scaled
    if traits.is_float:
        before, body = "", _floats(name, layout, has_f16, factor)
    else:
        before, after = _levels(name, layout) if rounded else _dequantized(name, layout)
        scaling = f"\n  scales = scales{factor};\n  offsets = offsets{factor};" * is_scaled
        body = _header(name, layout) + scaling + after
    result = "Levels" if rounded else "Floats"
    return f"{before}\nfn read_{name}(m: Matrix, row: u32, group: u32) -> {result} {{{body}\n}}\n"


def _floats(name: str, layout: Layout, has_f16: bool, factor: str) -> str:
    if layout == Layout.F32:
        element = "bitcast<f32>({}[at + {}])"
    elif element_type(layout, has_f16) == "f16":
        element = "f32({}[at + {}])"
    else:
        widen = "half_of" if layout == Layout.F16 else "brain_half_of"
        element = widen + "({}[at / 2 + {} / 2], row)"
    quads = ",\n    ".join(
        f"vec4f({', '.join(element.format(name, 32 * (4 * quad + i)) for i in range(4))}){factor}"
        for quad in range(8)
    )
    return f"""
  let at = row / 32 * m.panel_words * {64 // TRAITS[layout].bits} + group * 1024 + row % 32;
  return Floats({quads});"""


def _header(name: str, layout: Layout) -> str:
    """Statements that give the group's lines, `shift`, `scales` and `offsets`."""
    traits, block = TRAITS[layout], shape_block(layout)
    if traits.grouped:
        narrow = f"lane >> u32(m.scale_type != {SCALE_TYPES.index(Layout.F32)})"
        place = """
  let block = row / 16 * m.panel_words + (group >> m.block_shift) * m.block_words;
  let within = group & ((1u << m.block_shift) - 1);
  let codes = block + m.codes + lane;"""
        scale = f"scale_of({name}[block + ({narrow})], lane, m.scale_type)"
        offset = f"half_of({name}[block + m.codes - {PANEL_ROWS // 2} + lane / 2], lane)"
        if traits.affine:
            offset = f"scale_of({name}[block + m.codes / 2 + ({narrow})], lane, m.scale_type)"
            offset += f" + {traits.zero} * scales.x" * bool(traits.zero)
    else:
        place = f"""
  let block = row / 16 * m.panel_words + group / {block.n_groups} * {block.n_words};
  let within = group % {block.n_groups};
  let codes = block + {block.codes} + lane;"""
        widen = "brain_half_of" if block.scale_type == Layout.BF16 else "half_of"
        # FP4's table holds twice its levels.
        scale = "0.5" if traits.is_e4m3 else f"{widen}({name}[block + lane / 2], lane)"
        offset = f"half_of({name}[block + {block.offsets} + lane / 2], lane)"
    text = f"""
  let lane = row % 16;{place}
  var scales = vec2f({scale});
  let shift = {offset if traits.has_shift else "0.0"};
  var offsets = vec2f({offset if traits.has_offsets and not traits.has_shift else "0.0"});"""
    if traits.n_smalls:
        text += f"\n  let smalls = block + {block.smalls} + lane;"
    if is_compact(layout):
        return text + expand(name, layout)
    if traits.n_smalls:
        text += _smalls(name, traits)
    text += f"\n  let lines = codes + within * {traits.bits * PANEL_ROWS};"
    for line in range(traits.bits):
        text += f"\n  let line{line} = {name}[lines + {line * PANEL_ROWS}];"
    return text


def _smalls(name: str, traits: Traits) -> str:
    text = f"\n  let small = within * {traits.n_smalls};"
    line = f"{name}[smalls + small / 4 * {PANEL_ROWS}]"
    if traits.small_bits == 6:
        text += "".join(f"\n  let small{i} = {name}[smalls + {i * PANEL_ROWS}];" for i in range(3))
        quads = [_quad("small", 6, quad) for quad in range(4)]
        words = [f"select({quads[i]}, {quads[i + 1]}, small >= 4)" for i in (0, 2)]
    elif traits.small_bits == 4:
        words = [f"({line} & 0x0f0f0f0fu)", f"(({line} >> 4) & 0x0f0f0f0fu)"]
    else:
        words = [line]
    halves = "xy" if traits.n_smalls == 2 else "xx"
    widen = "e4m3_sizes" if traits.is_e4m3 else "signed_bytes"
    for target, word in zip(("scales", "offsets"), words, strict=False):
        text += f"\n  {target} *= {widen}({word} >> (small % 4 * 8)).{halves};"
    return text


def _quad(lines: str, bits: int, quad: int) -> str:
    """Four codes, a byte each. See core/kernels/bit_planes.h."""
    fields = [
        f"(({lines}{line} >> {shift}) & {mask * 0x01010101:#x}u)"
        for line, shift, mask in _fields(bits, quad)
    ]
    return f"({' | '.join(fields)})"


def _fields(bits: int, quad: int) -> list[tuple[int, int, int]]:
    """The line, shift and mask of each piece."""
    match bits:
        case 2:
            return [(quad // 4, quad % 4 * 2, 0x03)]
        case 3 if quad < 6:
            return [(quad // 2, quad % 2 * 3, 0x07)]
        case 3:
            return [(quad - 6, 6, 0x03), (2, quad - 2, 0x04)]
        case 4:
            return [(quad % 4, quad // 4 * 4, 0x0F)]
        case 5 if quad < 5:
            return [(quad, 0, 0x1F)]
        case 5 if quad < 7:
            return [(quad - 5, 5, 0x07), (quad - 2, 2, 0x18)]
        case 5:
            return [(2, 5, 0x07), (3, 4, 0x08), (4, 3, 0x10)]
        case 6 if quad % 4 < 3:
            return [(quad // 4 * 3 + quad % 4, 0, 0x3F)]
        case 6:
            return [(quad // 4 * 3 + i, 6 - 2 * i, 0x03 << 2 * i) for i in range(3)]
    return [(quad, 0, 0xFF)]


def _signed_quad(name: str, layout: Layout, quad: int) -> str:
    if is_compact(layout):
        return f"quad{quad}"
    traits = TRAITS[layout]
    codes = _quad("line", traits.bits, quad)
    if traits.table:
        return f"look_up({name}_table, {codes})"
    # A code plus 128 - zero is at most 255, so nothing carries into the next byte.
    return f"(({codes} + {(128 - traits.zero) * 0x01010101:#x}u) ^ 0x80808080u)"


def _byte_table(name: str, traits: Traits) -> str:
    if not traits.table:
        return ""
    levels = bytes(round(level * traits.table_steps) % 256 for level in traits.table)
    words = (f"{int.from_bytes(levels[i : i + 4], 'little'):#x}u" for i in range(0, 16, 4))
    return f"const {name}_table = vec4u({', '.join(words)});"


def has_shift(layout: Layout) -> bool:
    """Whether the shift of its Levels may be other than 0."""
    return TRAITS[layout].has_shift or _is_unsigned(layout)


def _is_unsigned(layout: Layout) -> bool:
    """Whether its Levels hold the codes as they are, and the shift takes off their zero."""
    traits = TRAITS[layout]
    return traits.zero > 0 and traits.bits < 8 and not is_compact(layout)


def _levels(name: str, layout: Layout) -> tuple[str, str]:
    traits = TRAITS[layout]
    shift, quads = "shift", [_signed_quad(name, layout, quad) for quad in range(8)]
    if _is_unsigned(layout):
        shift, quads = f"shift - {traits.zero}", [_quad("line", traits.bits, i) for i in range(8)]
    fields = f"array({', '.join(quads)}), {shift}, scales * {1 / traits.table_steps}, offsets"
    return _byte_table(name, traits), f"\n  return Levels({fields});"


def _dequantized(name: str, layout: Layout) -> tuple[str, str]:
    traits = TRAITS[layout]
    if not traits.has_byte_levels:
        before, levels = "", [f"e4m3_bytes(line{quad})" for quad in range(8)]
    elif traits.table_steps == 1:
        before = _byte_table(name, traits)
        levels = [f"signed_bytes({_signed_quad(name, layout, quad)})" for quad in range(8)]
    else:
        # A tree of selections keeps the table out of memory.
        choices = [f"vec4f({level})" for level in traits.table]
        for bit in (1, 2, 4, 8):
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [f"select({a}, {b}, (code & vec4u({bit})) != vec4u(0))" for a, b in pairs]
        before = f"""
fn {name}_levels(codes: u32) -> vec4f {{
  let code = vec4u(codes) >> vec4u(0, 8, 16, 24);
  return {choices[0]};
}}"""
        levels = [f"{name}_levels({_quad('line', 4, quad)})" for quad in range(8)]
    form = "{0} * scales.{1}"
    if traits.has_offsets:
        form = "({0} + shift) * scales.{1}" if traits.has_shift else form + " + offsets.{1}"
    quads = ",\n    ".join(form.format(each, "xy"[quad // 4]) for quad, each in enumerate(levels))
    return before, f"\n  return Floats({quads});"
