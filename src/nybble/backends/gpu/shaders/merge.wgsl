// Merges the partials that attend.wgsl left for a tile: x is the KV head, y the tile.
struct Merge { group_heads: u32, stride: u32, most_splits: u32, enough_workgroups: u32 }

@group(0) @binding(0) var<uniform> op: Merge;
@group(0) @binding(1) var<storage> rows: Rows;
@group(0) @binding(2) var<storage> partials: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(
  @builtin(local_invocation_index) t: u32,
  @builtin(workgroup_id) group: vec3u,
  @builtin(num_workgroups) grid: vec3u,
) {
  let n_splits = clamp(op.enough_workgroups / (grid.x * grid.y), 1u, op.most_splits);
  let start = (group.y * grid.x + group.x) * n_splits * (SIZE + 2u);
  let stop = start + n_splits * (SIZE + 2u);
  var largest = partials[start + SIZE];
  for (var at = start; at < stop; at += SIZE + 2u) { largest = max(largest, partials[at + SIZE]); }
  for (var i = t; i < SIZE; i += THREADS) {
    var sum = vec4f();
    var total = vec4f();
    for (var at = start; at < stop; at += SIZE + 2u) {
      let share = exp2(partials[at + SIZE] - largest);
      sum += share * partials[at + i];
      total += share * partials[at + SIZE + 1u];
    }
    heads[i] = sum / total;
  }
  mix_dimensions(t);
  for (var member = 0u; member < 4u; member++) {
    let query = 4u * group.y + member;
    let row = query / op.group_heads;
    if row >= rows.count { break; }
    let head = group.x * op.group_heads + query % op.group_heads;
    for (var i = t; i < SIZE; i += THREADS) {
      out[row * op.stride + head * SIZE + i] = heads[i][member];
    }
  }
}
