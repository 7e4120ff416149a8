// Four dimensions of a key or value. Floats have no scales.
alias Quad = vec2u;
const IS_INT8 = false;

// pack2x16float may round either way, so it gets values that are already halves, ties to even.
fn narrow(x: vec4f, largest: f32) -> Quad {
  let finite = clamp(x, vec4f(-65504.0), vec4f(65504.0));
  let bits = bitcast<vec4u>(finite);
  let normal = bitcast<vec4f>((bits + 0xfffu + ((bits >> vec4u(13u)) & vec4u(1u))) & vec4u(0xffffe000u));
  let subnormal = round(finite * 0x1p24f) * 0x1p-24f;
  let y = select(normal, subnormal, abs(finite) < vec4f(0x1p-14f));
  return Quad(pack2x16float(y.xy), pack2x16float(y.zw));
}

fn widen(quad: Quad) -> vec4f { return vec4f(unpack2x16float(quad.x), unpack2x16float(quad.y)); }
fn from_scale(scale: f32) -> Quad { return Quad(); }
fn to_scale(quad: Quad) -> f32 { return 1.0; }
