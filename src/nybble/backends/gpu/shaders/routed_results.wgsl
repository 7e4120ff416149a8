fn routed_sum(token: u32, i: u32) -> f32 {
  var sum = 0.0;
  for (var item = token * op.n_chosen; item < (token + 1u) * op.n_chosen; item++) {
    if routes[item] != NOBODY {
      sum += bitcast<f32>(routes[weight_at(item)]) * results[item * op.out_stride + i];
    }
  }
  return sum;
}
