// A thread takes one channel of one row. But the thread of a run's first row takes all the rows that
// reach back into the state, and then writes the next state. So no other thread touches either.
fn find_run(row: u32) -> Run {
  var low = 0u;
  var high = runs.count;
  while high - low > 1u {
    let middle = (low + high) / 2u;
    if runs.each[middle].first_row <= row { low = middle; } else { high = middle; }
  }
  return runs.each[low];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let channel = id.x;
  let run = find_run(id.y);
  let first = id.y - run.first_row;
  if channel >= op.width || (first > 0u && first < count_kept()) { return; }
  let end = select(first + 1u, min(count_kept(), run.n_rows), first == 0u);
  let last_offset = (channel / op.head_size + 1u) * op.n_taps - 1u;
  for (var token = first; token < end; token++) {
    let row = run.first_row + token;
    if row < LOGGED_ROWS { logged[row * op.width + channel] = source(row, channel); }
    var sum = bias(row, channel);
    for (var tap = 0u; tap < op.n_taps; tap++) {
      let weight = taps(row, tap * op.width + channel) + tap_offsets(row, last_offset - tap);
      sum += weight * history(run, token + tap * op.dilation, channel);
    }
    set_out(row, channel, activate(op.activation, sum));
  }
  if first == 0u { keep_history(run, channel); }
}
