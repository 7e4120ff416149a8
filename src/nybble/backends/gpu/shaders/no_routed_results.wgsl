fn routed_sum(token: u32, i: u32) -> f32 { return 0.0; }
