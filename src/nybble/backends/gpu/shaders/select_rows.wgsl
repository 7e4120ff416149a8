// Rows only move up, and a thread moves one column from the top down, so it can work in place.
struct Keep { stride: u32 }

@group(0) @binding(0) var<uniform> op: Keep;
@group(0) @binding(1) var<storage> rows: Rows;
@group(0) @binding(2) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x >= op.stride { return; }
  for (var row = 0u; row < rows.count; row++) {
    values[row * op.stride + id.x] = values[rows.each[row].origin * op.stride + id.x];
  }
}
