// Rotates an encoder's queries and keys where they lie. A thread is a pair, and y is the row.
struct Rotation {
  n_pairs: u32,  // of each part of a head
  part_size: u32,
  n_axes: u32,
  angles_stride: u32,
  widths: vec2u,  // of the queries and the keys
  strides: vec2u,
}

@group(0) @binding(0) var<uniform> op: Rotation;
@group(0) @binding(1) var<storage> angles: array<f32>;
@group(0) @binding(2) var<storage, read_write> queries: array<f32>;
@group(0) @binding(3) var<storage, read_write> keys: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let n = op.n_pairs;
  let part = id.x / n;
  let column = part * op.part_size + id.x % n;
  if column >= op.widths.x { return; }
  let angle = id.y * op.angles_stride + part % op.n_axes * 2u * n + id.x % n;
  let turn = mat2x2f(angles[angle], angles[angle + n], -angles[angle + n], angles[angle]);
  let at = id.y * op.strides + column;
  let query = turn * vec2f(queries[at.x], queries[at.x + n]);
  queries[at.x] = query.x;
  queries[at.x + n] = query.y;
  if column >= op.widths.y { return; }
  let key = turn * vec2f(keys[at.y], keys[at.y + n]);
  keys[at.y] = key.x;
  keys[at.y + n] = key.y;
}
