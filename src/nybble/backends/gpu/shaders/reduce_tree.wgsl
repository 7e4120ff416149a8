// Reductions over a workgroup of THREADS, a power of two. Every thread calls, and gets the result.
struct Thread {
  @builtin(local_invocation_index) index: u32,
}

var<workgroup> reduced: array<vec4f, THREADS>;

fn reduce(thread: Thread, x: vec4f, is_max: bool) -> vec4f {
  workgroupBarrier();
  reduced[thread.index] = x;
  for (var gap = THREADS / 2u; gap > 0u; gap /= 2u) {
    workgroupBarrier();
    if thread.index < gap {
      let a = reduced[thread.index];
      let b = reduced[thread.index + gap];
      reduced[thread.index] = select(a + b, max(a, b), is_max);
    }
  }
  workgroupBarrier();
  return reduced[0];
}

fn workgroup_sum(thread: Thread, x: vec4f) -> vec4f { return reduce(thread, x, false); }
fn workgroup_max(thread: Thread, x: vec4f) -> vec4f { return reduce(thread, x, true); }
