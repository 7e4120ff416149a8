// A workgroup stores one key and one value: x is the KV head, y the row. `source` has the keys.
@group(0) @binding(4) var<storage> values: array<f32>;
@group(0) @binding(5) var<storage, read_write> bank: array<Quad>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
  let row = group.y;
  let page = page_in_bank(row, rows.each[row].position / PAGE);
  if page >= cache.n_pages { return; }
  for (var i = thread.index; i < 4u * QUADS; i += THREADS) {
    var value = 0.0;
    if i < SIZE { value = values[row * cache.stride + group.x * SIZE + i]; }
    heads[i] = vec4f(rotated(row, group.x, i), value, 0.0, 0.0);
  }
  mix_dimensions(thread.index);

  let start = head_start(page, group.x);
  let slot = rows.each[row].position % PAGE;
  var largest = vec4f();
  if IS_INT8 {
    for (var i = thread.index; i < SIZE; i += THREADS) { largest = max(largest, abs(heads[i])); }
    largest = workgroup_max(thread, largest);
    if thread.index == 0u {
      bank[start + SCALES + slot] = from_scale(largest.x / 127.0);
      bank[start + SCALES + PAGE + slot] = from_scale(largest.y / 127.0);
    }
  }
  for (var quad = thread.index; quad < QUADS; quad += THREADS) {
    let i = 4u * quad;
    let both = transpose(mat4x4f(heads[i], heads[i + 1u], heads[i + 2u], heads[i + 3u]));
    bank[start + quad * PAGE + slot] = narrow(both[0], largest.x);
    bank[start + VALUES + slot * QUADS + quad] = narrow(both[1], largest.y);
  }
}
