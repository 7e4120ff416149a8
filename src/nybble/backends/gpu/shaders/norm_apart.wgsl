@group(0) @binding(3) var<storage> source: array<f32>;

fn read(i: u32) -> f32 { return source[i]; }
