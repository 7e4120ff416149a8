@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let token = id.y;
  if id.x >= op.width { return; }
  let weight = op.shared_factor * select(1.0, sigmoid(shared_score(token, 0u)), op.has_score != 0u);
  let sum = routed_sum(token, id.x) + weight * shared_result(token, id.x);
  set_out(token, id.x, select(sum, sum + out(token, id.x), op.accumulates != 0u));
}
