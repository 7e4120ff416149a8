// The Walsh-Hadamard transform of each run of op.size values. A workgroup takes SPAN values, which
// are whole runs. The inverse applies the factors last, and not first.
var<workgroup> values: array<f32, SPAN>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
  let row = (group.y * op.rows_per_token + group.z) * op.width;
  let first = group.x * SPAN;
  let n_values = min(SPAN, op.width - first);
  for (var i = thread; i < n_values; i += THREADS) {
    let x = fetch(row, first + i);
    values[i] = select(x * factors[first + i], x, op.is_inverse != 0u);
  }
  for (var step = 1u; step < op.size; step *= 2u) {
    workgroupBarrier();
    for (var pair = thread; pair < n_values / 2u; pair += THREADS) {
      let low = 2u * pair - (pair & (step - 1u));
      let a = values[low];
      let b = values[low + step];
      values[low] = a + b;
      values[low + step] = a - b;
    }
  }
  workgroupBarrier();
  for (var i = thread; i < n_values; i += THREADS) {
    out[row + first + i] = values[i] * select(1.0, factors[first + i], op.is_inverse != 0u);
  }
}
