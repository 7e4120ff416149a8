// A thread is a column, and y is the row.
struct Types { width: u32, stride: u32, second_start: u32 }

@group(0) @binding(0) var<uniform> op: Types;
@group(0) @binding(1) var<storage> rows: Rows;
@group(0) @binding(2) var<storage> table: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x >= op.width { return; }
  out[id.y * op.stride + id.x] += table[rows.each[id.y].is_second_text * op.second_start + id.x];
}
