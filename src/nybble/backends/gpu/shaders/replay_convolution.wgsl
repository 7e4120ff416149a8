fn source(row: u32, channel: u32) -> f32 { return logged[row * op.width + channel]; }

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x < op.width { keep_history(runs.each[0], id.x); }
}
