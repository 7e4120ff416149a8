// The host has chosen: a row of scores holds the experts, or -1, and then their weights.
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
  for (var nth = thread; nth < op.n_chosen; nth += THREADS) {
    let item = group.x * op.n_chosen + nth;
    routes[item] = bitcast<u32>(i32(scores(group.x, nth)));
    routes[weight_at(item)] = bitcast<u32>(scores(group.x, op.n_chosen + nth));
  }
}
