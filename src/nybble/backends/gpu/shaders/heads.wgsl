// Up to four heads of SIZE dimensions in workgroup memory, one in each component.
const QUADS = (SIZE + 3u) / 4u;

var<workgroup> heads: array<vec4f, 4u * QUADS>;

// With int8, each whole 32 dimensions are mixed as core/kernels/kv_store.h explains.
// Either way this is a barrier.
fn mix_dimensions(index: u32) {
  workgroupBarrier();
  if !IS_INT8 { return; }
  for (var gap = 1u; gap < 32u; gap *= 2u) {
    let factor = select(1.0, 0.17677670, gap == 16u);
    for (var pair = index; pair < SIZE / 32u * 16u; pair += THREADS) {
      let i = 2u * pair - (pair & (gap - 1u));
      let a = heads[i];
      let b = heads[i + gap];
      heads[i] = (a + b) * factor;
      heads[i + gap] = (a - b) * factor;
    }
    workgroupBarrier();
  }
}
