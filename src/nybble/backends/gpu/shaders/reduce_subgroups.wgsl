// The same as reduce_tree.wgsl. It assumes nothing of a subgroup's size or of which threads it has.
struct Thread {
  @builtin(local_invocation_index) index: u32,
  @builtin(subgroup_id) subgroup: u32,
  @builtin(num_subgroups) n_subgroups: u32,
}

var<workgroup> reduced: array<vec4f, THREADS>;

fn reduce(thread: Thread, of_subgroup: vec4f, is_max: bool) -> vec4f {
  let leader = subgroupBroadcastFirst(thread.index);
  workgroupBarrier();
  if thread.index == leader { reduced[thread.subgroup] = of_subgroup; }
  workgroupBarrier();
  var result = reduced[0];
  for (var i = 1u; i < thread.n_subgroups; i++) {
    result = select(result + reduced[i], max(result, reduced[i]), is_max);
  }
  return result;
}

fn workgroup_sum(thread: Thread, x: vec4f) -> vec4f {
  return reduce(thread, subgroupAdd(x), false);
}

fn workgroup_max(thread: Thread, x: vec4f) -> vec4f {
  return reduce(thread, subgroupMax(x), true);
}
