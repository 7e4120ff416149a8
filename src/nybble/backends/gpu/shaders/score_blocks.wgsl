// A thread scores a block for four of a row's heads at a time. The workgroups along x share the
// blocks, and y counts rows from op.first_row.
struct Choice { first_row: u32, n_chosen: u32, scores_stride: u32, out_stride: u32 }

@group(0) @binding(4) var<uniform> op: Choice;
@group(0) @binding(5) var<storage> bank: array<Quad>;
@group(0) @binding(6) var<storage, read_write> scores: array<f32>;

const PAGE_BLOCKS = PAGE / BLOCK;

@compute @workgroup_size(THREADS)
fn main(
  @builtin(local_invocation_index) t: u32,
  @builtin(workgroup_id) group: vec3u,
  @builtin(num_workgroups) grid: vec3u,
) {
  let row = op.first_row + group.y;
  let n_blocks = (rows.each[row].position + 1u) / BLOCK;
  if n_blocks <= max(op.n_chosen, group.x * THREADS) { return; }
  let n_heads = cache.width / SIZE;
  for (var first = 0u; first < n_heads; first += 4u) {
    let head = first + vec4u(0u, 1u, 2u, 3u);
    workgroupBarrier();
    for (var i = t; i < PADDED; i += THREADS) {
      let four = rotated_four(vec4u(row), min(head, vec4u(n_heads - 1u)), i);
      heads[i] = select(vec4f(), four, head < vec4u(n_heads));
    }
    workgroupBarrier();
    for (var block = group.x * THREADS + t; block < n_blocks; block += grid.x * THREADS) {
      let page = page_in_bank(row, block / PAGE_BLOCKS);
      if page >= cache.n_pages { continue; }
      let start = head_start(page, 0u) + block % PAGE_BLOCKS;
      var products = vec4f();
      for (var quad = 0u; quad < QUADS; quad++) {
        products += heads_at(4u * quad) * widen(bank[start + quad * PAGE_BLOCKS]);
      }
      let at = group.y * op.scores_stride + block;
      var score = dot(max(products, vec4f()), vec4f(1.0));
      if first > 0u { score += scores[at]; }
      scores[at] = score;
    }
  }
}
