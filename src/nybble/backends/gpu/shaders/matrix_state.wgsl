// A head's matrix S. A workgroup takes COLUMNS columns of it (x) in one head (y), and each thread
// keeps 16 rows of one column in registers. A state lies as the threads hold it.
const THREADS = COLUMNS * SLICES;

fn state_at(state: u32, thread: u32, group: vec3u) -> u32 {
  return ((state * op.n_heads + group.y) * op.n_tiles + group.x) * 4u * THREADS + thread;
}

fn load_state(state: u32, thread: u32, group: vec3u) -> mat4x4f {
  if state == NO_STATE { return mat4x4f(); }
  let at = state_at(state, thread, group);
  return mat4x4f(
    states[at], states[at + THREADS], states[at + 2u * THREADS], states[at + 3u * THREADS]);
}

fn store_state(state: u32, thread: u32, group: vec3u, s: mat4x4f) {
  let at = state_at(state, thread, group);
  states[at] = s[0];
  states[at + THREADS] = s[1];
  states[at + 2u * THREADS] = s[2];
  states[at + 3u * THREADS] = s[3];
}

// For each row and head, the log has the key, then the decay, and then each column's change.
const DECAY_AT = 16u * SLICES;
fn log_of(row: u32, head: u32) -> u32 {
  return (row * op.n_heads + head) * (DECAY_AT + 1u + op.n_tiles * COLUMNS);
}
