// A workgroup takes one token. Each expert counts those that beat it, which gives its rank.
var<workgroup> keys: array<i32, N_EXPERTS>;
var<workgroup> ranked: array<u32, N_EXPERTS>;

// Integers in the order of the scores. Even with NaNs, no two experts then have the same rank.
fn key_of(score: f32) -> i32 {
  let bits = bitcast<i32>(score);
  return select(bits, -(bits & 0x7fffffff), bits < 0);
}

fn share_of(token: u32, expert: u32) -> f32 {
  let score = scores(token, expert);
  return select(exp(score - scores(token, ranked[0])), sigmoid(score), op.is_sigmoid != 0u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
  let token = group.x;
  for (var expert = thread; expert < N_EXPERTS; expert += THREADS) {
    let score = scores(token, expert);
    keys[expert] = key_of(select(score, sigmoid(score) + bias(0u, expert), op.is_sigmoid != 0u));
  }
  workgroupBarrier();
  for (var expert = thread; expert < N_EXPERTS; expert += THREADS) {
    let own = keys[expert];
    var rank = 0u;
    for (var other = 0u; other < N_EXPERTS; other++) {
      let key = keys[other];
      rank += u32(key > own || (key == own && other < expert));
    }
    ranked[rank] = expert;
  }
  workgroupBarrier();
  for (var rank = thread; rank < op.n_chosen; rank += THREADS) {
    var total = 1.0;
    if op.renormalizes != 0u || op.is_sigmoid == 0u {
      total = op.epsilon;
      let n_summed = select(N_EXPERTS, op.n_chosen, op.renormalizes != 0u);
      for (var i = 0u; i < n_summed; i++) { total += share_of(token, ranked[i]); }
    }
    let item = token * op.n_chosen + rank;
    let expert = ranked[rank];
    routes[item] = expert;
    routes[weight_at(item)] = bitcast<u32>(share_of(token, expert) / total * factors(0u, expert));
  }
}
