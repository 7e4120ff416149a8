// A workgroup takes one row, and mixes up to four more blocks into what earlier turns have left.
// `totals` carries the logarithm of the softmax's divisor, in two places that the turns alternate.
fn blocks(row: u32, i: u32) -> vec4f {
  return vec4f(block0(row, i), block1(row, i), block2(row, i), block3(row, i));
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
  let row = group.y;
  var squares = vec4f();
  var dots = vec4f();
  for (var i = thread.index; i < op.width; i += THREADS) {
    let x = blocks(row, i);
    squares += x * x;
    dots += x * query(row, i);
  }
  let factors = inverseSqrt(workgroup_sum(thread, squares) / f32(op.width) + op.epsilon);
  let is_real = vec4u(0u, 1u, 2u, 3u) < vec4u(op.n_blocks);
  var scores = workgroup_sum(thread, dots) * factors * inverseSqrt(f32(op.width));
  scores = select(scores.xxxx, scores, is_real);
  let is_later = op.turn > 0u;
  let earlier = select(scores.x, totals[2u * row + 1u - op.turn % 2u], is_later);
  let best = max(earlier, max(max(scores.x, scores.y), max(scores.z, scores.w)));
  let shares = select(vec4f(), exp(scores - best), is_real);
  let kept = select(0.0, exp(earlier - best), is_later);
  let total = kept + dot(shares, vec4f(1.0));
  for (var i = thread.index; i < op.width; i += THREADS) {
    let before = select(0.0, out(row, op.first + i), is_later);
    set_out(row, op.first + i, (kept * before + dot(shares * factors, blocks(row, i))) / total);
  }
  if thread.index == 0u { totals[2u * row + op.turn % 2u] = best + log(total); }
}
