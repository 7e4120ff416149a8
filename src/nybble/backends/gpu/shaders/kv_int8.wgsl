// Four dimensions of a key or value, or one scale.
alias Quad = u32;
const IS_INT8 = true;

fn narrow(x: vec4f, largest: f32) -> Quad {
  let steps = round(x * select(0.0, 127.0 / largest, largest > 1e-30));
  let bytes = (bitcast<vec4u>(vec4i(steps)) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
  return bytes.x | bytes.y | bytes.z | bytes.w;
}

fn widen(quad: Quad) -> vec4f {
  return vec4f(bitcast<vec4i>(vec4u(quad) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u));
}

fn from_scale(scale: f32) -> Quad { return bitcast<u32>(scale); }
fn to_scale(quad: Quad) -> f32 { return bitcast<f32>(quad); }
