// A workgroup takes one stream: x is the stream, y the row.
@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
  let first = group.x * op.width;
  var sum = 0.0;
  for (var i = thread.index; i < op.width; i += THREADS) {
    sum += queries(group.y, first + i) * keys(group.y, first + i);
  }
  let x = workgroup_sum(thread, vec4f(sum)).x * inverseSqrt(f32(op.width));
  let weight = sigmoid(sign(x) * sqrt(select(abs(x), 1e-6, abs(x) < 1e-6)));
  for (var i = thread.index; i < op.width; i += THREADS) {
    set_out(group.y, first + i, weight * value(group.y, i));
  }
}
