// What a query sees, and how its products with the keys become scores.
struct Scoring {
  group_heads: u32,
  window: u32,  // 0 for none
  ahead: u32,  // A query sees at most this many later places.
  log_length: u32,
  scale: f32,
  soft_cap: f32,
  extra_width: u32,
  n_profiles: u32,
  extent: u32,
}

@group(0) @binding(4) var<uniform> op: Scoring;
@group(0) @binding(5) var<storage> slopes_then_profiles: array<f32>;
// Each row's chosen blocks if IS_SPARSE, or its mixes of the profiles if IS_RELATIVE.
@group(0) @binding(6) var<storage> extra: array<f32>;

// A row sees the places from `begin` to before `end`.
struct Places { own: u32, begin: u32, end: u32 }

fn places_of(row: u32) -> Places {
  let own = rows.each[row];
  let behind = min(own.position, op.window - 1u);
  let end = select(own.windowed_end, own.end, op.window == 0u);
  return Places(own.place, own.place - behind, min(end, own.place + 1u + op.ahead));
}

// A sparse row's chosen positions count as consecutive.
fn count_chosen(row: u32) -> u32 {
  let n = rows.each[row].position + 1u;
  return min(n / BLOCK, op.extra_width - 1u) * BLOCK + n % BLOCK;
}

fn chosen_place(row: u32, nth: u32) -> u32 {
  return u32(extra[row * row_stride(op.extra_width) + nth / BLOCK]) * BLOCK + nth % BLOCK;
}

// What the scores of four queries depend on, apart from the keys.
struct Sight {
  place: vec4u,
  begin: vec4u,
  end: vec4u,
  mixes: vec4u,  // where they are in `extra`
  slope: vec4f,
  scale: vec4f,
}

var<workgroup> sights: array<Sight, FOURS>;

fn sight_of(four: Four) -> Sight {
  let x = places_of(four.row.x);
  let y = places_of(four.row.y);
  let z = places_of(four.row.z);
  let w = places_of(four.row.w);
  let place = vec4u(x.own, y.own, z.own, w.own);
  var scale = vec4f(op.scale);
  if op.log_length > 0u {
    let stretch = log2(vec4f(place + 1u)) / log2(f32(op.log_length));
    scale *= select(vec4f(1.0), stretch, place >= vec4u(op.log_length));
  }
  return Sight(
    place, vec4u(x.begin, y.begin, z.begin, w.begin), vec4u(x.end, y.end, z.end, w.end),
    four.row * row_stride(op.extra_width) + four.head * op.n_profiles, constants_at(four.head), scale);
}

fn relative_bias(mixes: vec4u, distance: vec4u) -> vec4f {
  let column = cache.n_kv_heads * op.group_heads + min(distance, vec4u(op.extent - 1u));
  var sum = vec4f();
  for (var profile = 0u; profile < op.n_profiles; profile++) {
    let at = mixes + profile;
    let shares = vec4f(extra[at.x], extra[at.y], extra[at.z], extra[at.w]);
    sum += shares * constants_at(column + profile * op.extent);
  }
  return select(vec4f(), sum, distance < vec4u(op.extent));
}

fn constants_at(at: vec4u) -> vec4f {
  return vec4f(
    slopes_then_profiles[at.x], slopes_then_profiles[at.y],
    slopes_then_profiles[at.z], slopes_then_profiles[at.w]);
}

// HIDDEN for the queries that do not see this place.
fn score_of(four: u32, place: u32, product: vec4f) -> vec4f {
  let sight = sights[four];
  var score = product * sight.scale;
  if op.soft_cap > 0.0 {
    // Some drivers' tanh overflows.
    score = op.soft_cap * tanh(clamp(score / op.soft_cap, vec4f(-15.0), vec4f(15.0)));
  }
  let distance = sight.place - place;
  score -= sight.slope * vec4f(bitcast<vec4i>(distance));
  if IS_RELATIVE { score += relative_bias(sight.mixes, distance); }
  return select(vec4f(HIDDEN), score, (vec4u(place) >= sight.begin) & (vec4u(place) < sight.end));
}
