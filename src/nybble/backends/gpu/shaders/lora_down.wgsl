// A workgroup takes one dot product: x is its place in the rank, y the row and z the role.
@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
  let update = find_update(group.y, group.z);
  if group.x >= update.rank { return; }
  let first = group.x * op.n_in;
  var sum = 0.0;
  if op.is_table == 0u {
    for (var i = thread.index; i < op.n_in; i += THREADS) {
      sum += source(group.y, i) * factor(update.down, first + i);
    }
  } else if thread.index == 0u {
    sum = factor(update.down, first + rows.each[group.y].token);
  }
  sum = workgroup_sum(thread, vec4f(sum)).x;
  if thread.index == 0u { hidden[hidden_at(group.y, group.z) + group.x] = sum * update.scale; }
}
