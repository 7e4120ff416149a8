// A thread takes four values of one row.
@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  var y = vec4f();
  let i = 4u * id.x;
  if i + $LANES < op.width { y[$LANES] = compute(id.y, i + $LANES); }
  if i + $LANES < op.width { set_out(id.y, i + $LANES, y[$LANES]); }
  round_quad(thread, id.y * op.out_stride / 4u + id.x, y, i < op.out_stride);
}
