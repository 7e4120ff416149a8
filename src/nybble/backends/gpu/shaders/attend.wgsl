// Attention a page at a time, with a running softmax. The queries of a KV head are numbered by row
// and then by head, and a tile is four of them, one in each component, which share every read.
// Workgroup x takes every n_splits-th page, y is the KV head and z the tile. It leaves a partial:
// SIZE weighted sums, the largest score and the total weight. Scores are in powers of 2.
struct Scoring {
  group_heads: u32,
  window: u32,
  log_length: u32,
  scale: f32,
  soft_cap: f32,
}

@group(0) @binding(4) var<uniform> op: Scoring;
@group(0) @binding(5) var<storage> slopes: array<f32>;
@group(0) @binding(6) var<storage> bank: array<Quad>;
@group(0) @binding(7) var<storage, read_write> partials: array<vec4f>;

const HIDDEN = -1e30;
// For scores a thread is a position. For values it is a quad (two, of the largest heads), and
// LANES threads share that quad's positions.
const LANES = max(1u, THREADS / QUADS);

var<workgroup> weights: array<vec4f, PAGE>;

// Column i is dimension i of a quad, for each query.
fn weighted(weight: vec4f, quad: Quad) -> mat4x4f {
  let value = widen(quad);
  return mat4x4f(weight * value.x, weight * value.y, weight * value.z, weight * value.w);
}

fn rescaled(sums: mat4x4f, factor: vec4f) -> mat4x4f {
  return mat4x4f(sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor);
}

// A weight of zero would not keep one sequence's NaN from another.
fn only(is_member: vec4<bool>, sums: mat4x4f) -> mat4x4f {
  return mat4x4f(
    select(vec4f(), sums[0], is_member), select(vec4f(), sums[1], is_member),
    select(vec4f(), sums[2], is_member), select(vec4f(), sums[3], is_member));
}

fn add_to_heads(quad: u32, sums: mat4x4f) {
  heads[4u * quad] += sums[0];
  heads[4u * quad + 1u] += sums[1];
  heads[4u * quad + 2u] += sums[2];
  heads[4u * quad + 3u] += sums[3];
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) grid: vec3u) {
  let t = thread.index;
  // The last tile is filled up with copies of the last query.
  let query = min(4u * group.z + vec4u(0u, 1u, 2u, 3u), vec4u(rows.count * op.group_heads - 1u));
  let row = query / op.group_heads;
  let head = group.y * op.group_heads + query % op.group_heads;
  let table = vec4u(rows.each[row.x].tables, rows.each[row.y].tables, rows.each[row.z].tables, rows.each[row.w].tables);
  let own = vec4u(
    rows.each[row.x].position, rows.each[row.y].position, rows.each[row.z].position, rows.each[row.w].position);
  let oldest = own + 1u - min(own + 1u, vec4u(op.window));
  let slope = vec4f(slopes[head.x], slopes[head.y], slopes[head.z], slopes[head.w]);
  var scale = vec4f(op.scale);
  if op.log_length > 0u {
    let stretch = log2(vec4f(own + 1u)) / log2(f32(op.log_length));
    scale *= select(vec4f(1.0), stretch, own >= vec4u(op.log_length));
  }
  for (var i = t; i < 4u * QUADS; i += THREADS) {
    heads[i] = scale * vec4f(
      rotated(row.x, head.x, i), rotated(row.y, head.y, i),
      rotated(row.z, head.z, i), rotated(row.w, head.w, i));
  }
  mix_dimensions(t);

  // Each bank after the first adds to the partial that the one before left.
  let partial = ((group.z * grid.y + group.y) * grid.x + group.x) * (SIZE + 2u);
  let continues = cache.first_page > 0u;
  var inherited = vec4f(HIDDEN);
  if continues { inherited = partials[partial + SIZE]; }
  var largest = inherited;
  var total = vec4f();
  var sums = mat4x4f();
  var upper_sums = mat4x4f();
  let quad = t % QUADS;
  let lane = t / QUADS;
  let has_upper = t + THREADS < QUADS;

  // A tile may span several sequences. Each round takes the queries of one.
  for (var first = 0u; first < 4u;) {
    let is_member = table == vec4u(table[first]);
    let last = first + dot(vec4u(is_member), vec4u(1u)) - 1u;
    let begin = oldest[first];
    let end = own[last] + 1u;
    for (var nth = begin / PAGE + group.x; nth * PAGE < end; nth += grid.x) {
      let page = page_in_bank(row[first], nth);
      if page >= cache.n_pages { continue; }
      let start = head_start(page, group.y);
      let position = nth * PAGE + t;
      let is_seen = is_member & (vec4u(position) >= oldest) & (vec4u(position) <= own);

      // Positions outside begin..end may hold anything, and are never read.
      var score = vec4f();
      var value_scale = 0.0;
      if any(is_seen) {
        for (var q = 0u; q < QUADS; q++) {
          let i = 4u * q;
          let queries = mat4x4f(heads[i], heads[i + 1u], heads[i + 2u], heads[i + 3u]);
          score += queries * widen(bank[start + q * PAGE + t]);
        }
        value_scale = 1.0;
        if IS_INT8 {
          score *= to_scale(bank[start + SCALES + t]);
          value_scale = to_scale(bank[start + SCALES + PAGE + t]);
        }
        if op.soft_cap > 0.0 {
          // Some drivers' tanh overflows.
          score = op.soft_cap * tanh(clamp(score / op.soft_cap, vec4f(-15.0), vec4f(15.0)));
        }
        score -= slope * vec4f(own - position);
      }
      score = select(vec4f(HIDDEN), score, is_seen);

      let before = largest;
      largest = max(largest, workgroup_max(thread, score));
      let kept = exp2(before - largest);
      let weight = select(vec4f(), exp2(score - largest), is_seen);
      total = total * kept + weight;
      weights[t] = weight * value_scale;
      workgroupBarrier();

      var added = mat4x4f();
      var upper_added = mat4x4f();
      if lane < LANES {
        let stop = min(PAGE, end - nth * PAGE);
        for (var slot = max(begin, nth * PAGE) % PAGE + lane; slot < stop; slot += LANES) {
          let at = start + VALUES + slot * QUADS + quad;
          added += weighted(weights[slot], bank[at]);
          if has_upper { upper_added += weighted(weights[slot], bank[at + THREADS]); }
        }
      }
      sums = rescaled(sums, kept) + only(is_member, added);
      upper_sums = rescaled(upper_sums, kept) + only(is_member, upper_added);
    }
    first = last + 1u;
  }

  total = workgroup_sum(thread, total);
  for (var i = t; i < 4u * QUADS; i += THREADS) { heads[i] = vec4f(); }
  for (var turn = 0u; turn < LANES; turn++) {
    workgroupBarrier();
    if lane == turn {
      add_to_heads(quad, sums);
      if has_upper { add_to_heads(quad + THREADS, upper_sums); }
    }
  }
  workgroupBarrier();
  storageBarrier();
  let kept = exp2(inherited - largest);
  for (var i = t; i < SIZE; i += THREADS) {
    var sum = heads[i];
    if continues { sum += partials[partial + i] * kept; }
    partials[partial + i] = sum;
  }
  if t == 0u {
    if continues { total += partials[partial + SIZE + 1u] * kept; }
    partials[partial + SIZE] = largest;
    partials[partial + SIZE + 1u] = total;
  }
}
