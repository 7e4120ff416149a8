// A workgroup normalizes one run of values: x is the run, y the row.
struct Norm {
  width: u32,
  n_groups: u32,  // the runs that the weight spans
  stride: u32,
  is_centred: u32,
  has_bias: u32,
  accumulates: u32,
  epsilon: f32,
}

@group(0) @binding(0) var<uniform> op: Norm;
@group(0) @binding(1) var<storage> weight_then_bias: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
  let start = group.y * op.stride + group.x * op.width;
  let first = group.x % op.n_groups * op.width;
  var mean = 0.0;
  if op.is_centred != 0u {
    for (var i = thread.index; i < op.width; i += THREADS) { mean += read(start + i); }
    mean = workgroup_sum(thread, vec4f(mean)).x / f32(op.width);
  }
  var squares = 0.0;
  for (var i = thread.index; i < op.width; i += THREADS) {
    let x = read(start + i) - mean;
    squares += x * x;
  }
  let factor = inverseSqrt(workgroup_sum(thread, vec4f(squares)).x / f32(op.width) + op.epsilon);
  for (var i = thread.index; i < op.width; i += THREADS) {
    var y = (read(start + i) - mean) * factor * weight_then_bias[first + i];
    if op.has_bias != 0u { y += weight_then_bias[op.n_groups * op.width + first + i]; }
    if op.accumulates != 0u { y += out[start + i]; }
    out[start + i] = y;
  }
}
