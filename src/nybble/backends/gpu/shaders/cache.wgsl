// What storing and attending share. A bank is the pages that one binding holds. In a page, a head
// is keys [QUADS][PAGE], values [PAGE][QUADS] and, with int8, scales [2][PAGE]. A latent head's
// keys are its values too. They lie [PAGE / 4][QUADS][4], so that both ways read whole sectors.
const PAGE = 64u;
const BLOCK = 4u;  // The index of sparse attention has a key for this many positions.
const VALUES = u32(!IS_LATENT) * PAGE * QUADS;
const SCALES = VALUES + PAGE * QUADS;

struct Cache {
  group: u32,
  first_page: u32,
  n_pages: u32,
  n_kv_heads: u32,
  head_quads: u32,
  width: u32,  // of `source`
  n_pairs: u32,
  angles: u32,  // where this RoPE's are among a row's
  is_adjacent: u32,
}

@group(0) @binding(0) var<uniform> cache: Cache;
@group(0) @binding(1) var<storage> rows: Rows;
@group(0) @binding(2) var<storage> words: array<u32>;
@group(0) @binding(3) var<storage> source: array<f32>;

fn row_stride(width: u32) -> u32 { return (width + 31u) & ~31u; }

// At least cache.n_pages if the page is in another bank.
fn page_in_bank(row: u32, nth: u32) -> u32 {
  return words[words[rows.each[row].tables + cache.group] + nth] - cache.first_page;
}

fn head_start(page: u32, kv_head: u32) -> u32 {
  return (page * cache.n_kv_heads + kv_head) * cache.head_quads;
}

// Each of these two is a part for the slot plus a part for the quad.
fn key_at(slot: u32, quad: u32) -> u32 {
  if IS_LATENT { return (slot / 4u * QUADS + quad) * 4u + slot % 4u; }
  return quad * PAGE + slot;
}

fn value_at(slot: u32, quad: u32) -> u32 {
  if IS_LATENT { return key_at(slot, quad); }
  return slot * QUADS + quad;
}

// Dimension i of a head of `source`, rotated; zero past its end.
fn rotated(row: u32, head: u32, i: u32) -> f32 {
  if i >= SIZE { return 0.0; }
  let start = row * row_stride(cache.width) + head * SIZE;
  let n = cache.n_pairs;
  if i >= 2u * n { return source[start + i]; }
  var is_first = i < n;
  var pair = select(i - n, i, is_first);
  var other = select(i - n, i + n, is_first);
  if cache.is_adjacent != 0u {
    is_first = i % 2u == 0u;
    pair = i / 2u;
    other = i ^ 1u;
  }
  let angle = rows.each[row].angles + cache.angles + pair;
  let cosine = bitcast<f32>(words[angle]);
  let sine = bitcast<f32>(words[angle + n]);
  return source[start + i] * cosine + source[start + other] * select(sine, -sine, is_first);
}

fn rotated_four(row: vec4u, head: vec4u, i: u32) -> vec4f {
  return vec4f(
    rotated(row.x, head.x, i), rotated(row.y, head.y, i),
    rotated(row.z, head.z, i), rotated(row.w, head.w, i));
}
