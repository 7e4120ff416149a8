fn find_columns(head: u32) -> Columns {
  let n = op.n_key_heads;
  let query = select(head / (op.n_heads / n), head % n, op.is_tiled != 0u) * op.key_size;
  return Columns(query, query + n * op.key_size, 2u * n * op.key_size + head * op.value_size);
}

// `dots` are q . q, k . k and q . k. The factors make up for q and k not being of unit length.
fn find_factors(row: u32, head: u32, step: f32, kept: f32, dots: vec3f) -> Factors {
  let units = inverseSqrt(dots.xy + op.epsilon);
  let gain = units.y * sigmoid(beta(row, head));
  let size = units.x * inverseSqrt(f32(op.key_size));
  return Factors(kept, gain, gain * units.y * kept, size, dots.z, 0.0);
}
