fn logged_quad(at: u32) -> vec4f {
  return vec4f(logged[at], logged[at + 1u], logged[at + 2u], logged[at + 3u]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
  let run = runs.each[0];
  var s = load_state(run.state, thread, group);
  for (var row = run.first_row; row < run.first_row + run.n_rows; row++) {
    let start = log_of(row, group.y);
    let at = start + thread / COLUMNS * 16u;
    let k = mat4x4f(
      logged_quad(at), logged_quad(at + 4u), logged_quad(at + 8u), logged_quad(at + 12u));
    let change = logged[start + DECAY_AT + 1u + group.x * COLUMNS + thread % COLUMNS];
    s = s * logged[start + DECAY_AT] + k * change;
  }
  store_state(run.next_state, thread, group, s);
}
