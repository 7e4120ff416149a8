@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x < op.width { set_out(id.y, id.x, compute(id.y, id.x)); }
}
