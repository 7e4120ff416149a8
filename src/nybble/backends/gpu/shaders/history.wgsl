// A convolution's state is the latest rows of its source, oldest first.
fn count_kept() -> u32 { return (op.n_taps - 1u) * op.dilation; }

// The state's rows and the run's, counted as one list.
fn history(run: Run, nth: u32, channel: u32) -> f32 {
  if nth >= count_kept() { return source(run.first_row + nth - count_kept(), channel); }
  if run.state == NO_STATE { return 0.0; }
  return states[(run.state * count_kept() + nth) * op.width + channel];
}

// Rows only move up, so the two states may be the same.
fn keep_history(run: Run, channel: u32) {
  for (var nth = 0u; nth < count_kept(); nth++) {
    let kept = history(run, run.n_rows + nth, channel);
    states[(run.next_state * count_kept() + nth) * op.width + channel] = kept;
  }
}
