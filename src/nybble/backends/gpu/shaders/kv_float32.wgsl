// Four dimensions of an encoder's key or value, which is not rounded.
alias Quad = vec4f;
const IS_INT8 = false;

fn narrow(x: vec4f, largest: f32) -> Quad { return x; }
fn widen(quad: Quad) -> vec4f { return quad; }
fn from_scale(scale: f32) -> Quad { return Quad(); }
fn to_scale(quad: Quad) -> f32 { return 1.0; }
