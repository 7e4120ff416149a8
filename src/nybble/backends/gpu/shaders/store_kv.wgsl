// A workgroup stores one key and one value: x is the KV head, y the row. `source` has the keys.
@group(0) @binding(4) var<storage> values: array<f32>;
@group(0) @binding(5) var<storage, read_write> bank: array<Quad>;

fn key_and_value(row: u32, head: u32, i: u32) -> vec2f {
  if i >= SIZE { return vec2f(); }
  if !IS_LATENT {
    return vec2f(rotated(row, head, i), values[row * row_stride(cache.width) + head * SIZE + i]);
  }
  if i < cache.width { return vec2f(rotated(row, 0u, i)); }
  return vec2f(values[row * row_stride(SIZE - cache.width) + i - cache.width]);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
  let row = group.y;
  let page = page_in_bank(row, rows.each[row].place / PAGE);
  if page >= cache.n_pages { return; }
  for (var i = thread.index; i < PADDED; i += THREADS) {
    heads[i] = vec4f(key_and_value(row, group.x, i), 0.0, 0.0);
  }
  mix_dimensions(thread.index);

  let start = head_start(page, group.x);
  let slot = rows.each[row].place % PAGE;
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
    let both = transpose(heads_at(4u * quad));
    bank[start + key_at(slot, quad)] = narrow(both[0], largest.x);
    if !IS_LATENT { bank[start + VALUES + value_at(slot, quad)] = narrow(both[1], largest.y); }
  }
}
