// Heads of SIZE dimensions in workgroup memory. They come in FOURS, with one in each component.
const QUADS = (SIZE + 3u) / 4u;
const PADDED = 4u * QUADS;

var<workgroup> heads: array<vec4f, FOURS * PADDED>;

// Column i is dimension i of the quad that starts here, for each of the four heads.
fn heads_at(i: u32) -> mat4x4f {
  return mat4x4f(heads[i], heads[i + 1u], heads[i + 2u], heads[i + 3u]);
}

// With int8, each whole 32 dimensions are mixed as core/kernels/kv_store.h explains.
// Either way this is a barrier.
fn mix_dimensions(index: u32) {
  workgroupBarrier();
  if !IS_INT8 { return; }
  for (var gap = 1u; gap < 32u; gap *= 2u) {
    let factor = select(1.0, 0.17677670, gap == 16u);
    for (var each = index; each < SIZE / 32u * 16u * FOURS; each += THREADS) {
      let pair = each / FOURS;
      let i = each % FOURS * PADDED + 2u * pair - (pair & (gap - 1u));
      let a = heads[i];
      let b = heads[i + gap];
      heads[i] = (a + b) * factor;
      heads[i + gap] = (a - b) * factor;
    }
    workgroupBarrier();
  }
}
