// Rounds values to int8 in groups of 32. A group of `rounded` is eight words of codes, and then as
// floats its scale and the sums of its codes: of the first half, of the second, and of both.
var<workgroup> quad_sizes: array<u32, 256>;
var<workgroup> quad_sums: array<i32, 256>;

// Every thread calls. Each eight take the quads of one group in order, and are all live or not.
// `quad` counts vectors of four floats from the start of the buffer that `x` is from.
fn round_quad(thread: u32, quad: u32, x: vec4f, is_live: bool) {
  // Sizes compare as bit patterns, so a NaN wins and reaches the result through the scale.
  let sizes = bitcast<vec4u>(x) & vec4u(0x7fffffffu);
  quad_sizes[thread] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
  workgroupBarrier();
  var size = 0u;
  for (var i = 0u; i < 8u; i++) { size = max(size, quad_sizes[(thread & ~7u) + i]); }
  let largest = bitcast<f32>(size);
  let codes = vec4i(round(x * select(0.0, 127.0 / largest, largest > 1e-30)));
  quad_sums[thread] = codes.x + codes.y + codes.z + codes.w;
  workgroupBarrier();
  if !is_live { return; }
  let start = quad / 8u * 12u;
  let bytes = (bitcast<vec4u>(codes) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
  rounded[start + quad % 8u] = bytes.x | bytes.y | bytes.z | bytes.w;
  if quad % 8u == 0u {
    var sums = vec2i();
    for (var i = 0u; i < 4u; i++) {
      sums += vec2i(quad_sums[thread + i], quad_sums[thread + i + 4u]);
    }
    rounded[start + 8u] = bitcast<u32>(largest * (1.0 / 127.0));
    rounded[start + 9u] = bitcast<u32>(f32(sums.x));
    rounded[start + 10u] = bitcast<u32>(f32(sums.y));
    rounded[start + 11u] = bitcast<u32>(f32(sums.x + sums.y));
  }
}
