// A thread lists the items of one expert.
@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let expert = id.x;
  if expert >= op.n_experts { return; }
  var count = 0u;
  for (var item = 0u; item < rows.count * op.n_chosen; item++) {
    if routes[item] == expert {
      count++;
      routes[list_of(expert) + count] = item;
    }
  }
  routes[list_of(expert)] = count;
}
