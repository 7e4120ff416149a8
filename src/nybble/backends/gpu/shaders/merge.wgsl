// Merges the partials that attend.wgsl left for four queries: x is the KV head, y their number.
struct Merge {
  group_heads: u32,
  stride: u32,
  sinks_stride: u32,  // 0 if all rows have the same
  tile_fours: u32,
  most_splits: u32,
  enough_workgroups: u32,
}

@group(0) @binding(0) var<uniform> op: Merge;
@group(0) @binding(1) var<storage> rows: Rows;
@group(0) @binding(2) var<storage> sinks: array<f32>;
@group(0) @binding(3) var<storage> partials: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(
  @builtin(local_invocation_index) t: u32,
  @builtin(workgroup_id) group: vec3u,
  @builtin(num_workgroups) grid: vec3u,
) {
  let four = four_of(group.y, group.x, 0u, rows.count * op.group_heads - 1u);
  let n_tiles = (grid.y + op.tile_fours - 1u) / op.tile_fours;
  let n_splits = clamp(op.enough_workgroups / (grid.x * n_tiles), 1u, op.most_splits);
  let n_pages = vec4u(
    count_pages(four.row.x), count_pages(four.row.y),
    count_pages(four.row.z), count_pages(four.row.w));
  let n_used = min(n_splits, max(max(n_pages.x, n_pages.y), max(n_pages.z, n_pages.w)));
  let start = (group.y * grid.x + group.x) * n_splits * PARTIAL;

  let own = four.row * op.sinks_stride + four.head;
  let sink = LOG2_E * vec4f(sinks[own.x], sinks[own.y], sinks[own.z], sinks[own.w]);
  var largest = sink;
  for (var split = 0u; split < n_used; split++) {
    let score = partials[start + split * PARTIAL + SIZE];
    largest = select(largest, max(largest, score), vec4u(split) < n_pages);
  }
  for (var i = t; i < SIZE; i += THREADS) {
    var sum = vec4f();
    var total = exp2(sink - largest);
    for (var split = 0u; split < n_used; split++) {
      let at = start + split * PARTIAL;
      let share = exp2(partials[at + SIZE] - largest);
      let is_used = vec4u(split) < n_pages;
      sum += select(vec4f(), share * partials[at + i], is_used);
      total += select(vec4f(), share * partials[at + SIZE + 1u], is_used);
    }
    heads[i] = sum / total;
  }
  mix_dimensions(t);
  let target_start = four.row * op.stride + four.head * SIZE;
  for (var i = t; i < SIZE; i += THREADS) {
    let merged = heads[i];
    out[target_start.x + i] = merged.x;
    if four.is_member.y { out[target_start.y + i] = merged.y; }
    if four.is_member.z { out[target_start.z + i] = merged.z; }
    if four.is_member.w { out[target_start.w + i] = merged.w; }
  }
  for (var first = 0u; ROUNDS && first < 4u * QUADS; first += THREADS) {
    let member = min((first + t) / QUADS, 3u);
    let quad = (first + t) % QUADS;
    let x = heads_at(4u * quad);
    let own = vec4f(x[0][member], x[1][member], x[2][member], x[3][member]);
    let is_live = first + t < 4u * QUADS && four.is_member[member];
    round_quad(t, target_start[member] / 4u + quad, own, is_live);
  }
}
