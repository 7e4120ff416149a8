fn up_product(row: u32, role: u32, output: u32) -> f32 {
  let update = find_update(row, role);
  let first = output / 32u * 32u * update.rank + output % 32u;
  var sum = 0.0;
  for (var i = 0u; i < update.rank; i++) {
    sum += hidden[hidden_at(row, role) + i] * factor(update.up, first + 32u * i);
  }
  return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let row = id.y;
  if id.x >= op.width { return; }
  let added = vec2f(up_product(row, 0u, id.x), up_product(row, 1u, id.x));
  let y = finish(epilogue, id.x, vec2f(sums(row, id.x), gate_sums(row, id.x)) + added);
  set_out(row, id.x, select(y, y + out(row, id.x), epilogue.accumulate != 0u));
}
