// C is the query, B the key and x the value.
fn find_columns(head: u32) -> Columns {
  let key = op.n_heads * op.value_size + head / (op.n_heads / op.n_groups) * op.key_size;
  return Columns(key + op.n_groups * op.key_size, key, head * op.value_size);
}

fn find_factors(row: u32, head: u32, step: f32, kept: f32, dots: vec3f) -> Factors {
  return Factors(kept, step, 0.0, 1.0, dots.z, skip(row, head));
}
