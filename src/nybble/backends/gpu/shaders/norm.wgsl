// A workgroup normalizes one run of values: x is the run, y the row. A thread keeps QUADS
// vectors in registers, so that all its reads are on their way at once.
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

fn columns_of(thread: Thread, quad: u32) -> vec4u {
  return 4u * (quad * THREADS + thread.index) + vec4u(0u, 1u, 2u, 3u);
}

fn weights_at(i: vec4u) -> vec4f {
  return vec4f(
    weight_then_bias[i.x], weight_then_bias[i.y], weight_then_bias[i.z], weight_then_bias[i.w]);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
  let start = group.y * op.stride + group.x * op.width;
  let first = group.x % op.n_groups * op.width;
  let width = vec4u(op.width);
  var x: array<vec4f, QUADS>;
  var weights: array<vec4f, QUADS>;
  var sums = vec4f();
  for (var quad = 0u; quad < QUADS; quad++) {
    let i = min(columns_of(thread, quad), width - 1u);
    let at = start + i;
    x[quad] = vec4f(read(at.x), read(at.y), read(at.z), read(at.w));
    weights[quad] = weights_at(first + i);
    sums += select(vec4f(), x[quad], columns_of(thread, quad) < width);
  }
  var mean = 0.0;
  if op.is_centred != 0u { mean = dot(workgroup_sum(thread, sums), vec4f(1.0)) / f32(op.width); }
  var squares = 0.0;
  for (var quad = 0u; quad < QUADS; quad++) {
    x[quad] = select(vec4f(), x[quad] - mean, columns_of(thread, quad) < width);
    squares += dot(x[quad], x[quad]);
  }
  let factor = inverseSqrt(workgroup_sum(thread, vec4f(squares)).x / f32(op.width) + op.epsilon);
  for (var quad = 0u; quad < QUADS; quad++) {
    let columns = columns_of(thread, quad);
    let i = min(columns, width - 1u);
    let at = start + i;
    var y = x[quad] * factor * weights[quad];
    if op.has_bias != 0u { y += weights_at(op.n_groups * op.width + first + i); }
    if op.accumulates != 0u { y += vec4f(out[at.x], out[at.y], out[at.z], out[at.w]); }
    for (var part = 0u; part < 4u; part++) {
      if columns[part] < op.width { out[at[part]] = y[part]; }
    }
    round_quad(thread.index, at.x / 4u, y, columns.x < op.width);
  }
}
