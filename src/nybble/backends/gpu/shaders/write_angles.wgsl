// Copies a RoPE's cosines and sines from the step's words. A thread is a column, and y is the row.
struct Angles { width: u32, stride: u32, start: u32 }

@group(0) @binding(0) var<uniform> op: Angles;
@group(0) @binding(1) var<storage> rows: Rows;
@group(0) @binding(2) var<storage> words: array<u32>;
@group(0) @binding(3) var<storage, read_write> out: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x >= op.width { return; }
  out[id.y * op.stride + id.x] = words[rows.each[id.y].angles + op.start + id.x];
}
