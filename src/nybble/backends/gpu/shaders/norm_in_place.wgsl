// A buffer that is written cannot be bound a second time.
fn read(i: u32) -> f32 { return out[i]; }
