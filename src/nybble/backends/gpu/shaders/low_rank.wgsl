// The factors lie as in core/kernels/low_rank_arguments.h. `down` and `up` are words of `factors`.
struct Update { rank: u32, down: u32, up: u32, scale: f32 }

// Role 0 is the weight and 1 the gate. The rank is 0 if the row's adapter leaves that one alone.
fn find_update(row: u32, role: u32) -> Update {
  let adapter = rows.each[row].adapter;
  if adapter >= op.n_adapters { return Update(); }
  let at = 4u * (2u * adapter + role);
  return Update(factors[at], factors[at + 1u], factors[at + 2u], bitcast<f32>(factors[at + 3u]));
}

fn factor(start: u32, i: u32) -> f32 {
  let word = factors[start + (i >> op.is_half)];
  return select(bitcast<f32>(word), unpack2x16float(word >> (i % 2u * 16u)).x, op.is_half != 0u);
}

fn hidden_at(row: u32, role: u32) -> u32 { return (2u * row + role) * op.most_rank; }
