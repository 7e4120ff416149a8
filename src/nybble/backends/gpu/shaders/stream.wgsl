// Reads a buffer once, or fills it with words that no memory controller can compress.
@group(0) @binding(0) var<storage, read_write> words: array<vec4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let first = group.x * THREADS * VECTORS + thread;
  var seen = vec4u();
  for (var i = 0u; i < VECTORS; i++) {
    let at = first + i * THREADS;
    if FILLS {
      let mixed = (4u * at + vec4u(0u, 1u, 2u, 3u)) * 0x9e3779b1u;
      words[at] = (mixed ^ (mixed >> vec4u(15u))) | vec4u(1u);
    } else {
      seen |= words[at];
    }
  }
  // No word is zero, but the compiler cannot know that, so it keeps the reads.
  if !FILLS && all(seen == vec4u()) { words[first] = vec4u(1u); }
}
