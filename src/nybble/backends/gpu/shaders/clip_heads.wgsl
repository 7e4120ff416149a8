// A workgroup takes one head: x is the head, y the row.
fn scaled(row: u32, i: u32) -> f32 {
  return out(row, i) * select(1.0, scales(row, i), op.has_scales != 0u);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
  let first = group.x * op.width;
  var squares = 0.0;
  for (var i = first + thread.index; i < first + op.width; i += THREADS) {
    let x = scaled(group.y, i);
    squares += x * x;
  }
  let size = sqrt(workgroup_sum(thread, vec4f(squares)).x);
  let growth = log(max(1.0, f32(rows.each[group.y].position + 1u) / op.log_floor));
  let factor = cut_off(op.limit / (size + 1e-6), 1.0) * (1.0 + op.log_strength * growth);
  for (var i = first + thread.index; i < first + op.width; i += THREADS) {
    set_out(group.y, i, scaled(group.y, i) * factor);
  }
}
