// Workgroup x is a row, which stores its block's key if it ends the block. In a page of the index,
// the keys lie [QUADS][PAGE / BLOCK].
@group(0) @binding(4) var<storage, read_write> bank: array<Quad>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3u) {
  let row = group.x;
  let position = rows.each[row].position;
  let page = page_in_bank(row, position / PAGE);
  if position % BLOCK != BLOCK - 1u || page >= cache.n_pages { return; }
  for (var quad = t; quad < QUADS; quad += THREADS) {
    let i = 4u * quad;
    let key = vec4f(
      rotated(row, 0u, i), rotated(row, 0u, i + 1u),
      rotated(row, 0u, i + 2u), rotated(row, 0u, i + 3u));
    bank[head_start(page, 0u) + (quad * PAGE + position % PAGE) / BLOCK] = narrow(key, 0.0);
  }
}
