// Attention a page at a time, with a running softmax. A tile is FOURS times four queries, which
// share every read. Workgroup x takes every n_splits-th page, y is the KV head and z the tile.
//
// For scores a thread is a position. For values it is a quad of each of a head's PARTS, and LANES
// threads share that quad's positions. wgsl.py repeats the lines that have a dollar sign.
@group(0) @binding(7) var<storage> bank: array<Quad>;
@group(0) @binding(8) var<storage, read_write> partials: array<vec4f>;

const LANES = max(1u, THREADS / QUADS);
const NOWHERE = 0xffffffffu;

var<workgroup> weights: array<vec4f, FOURS * PAGE>;
var<workgroup> chosen_values: array<u32, PAGE>;  // where each is in the bank, if IS_SPARSE

struct Softmax {
  largest: vec4f,
  total: vec4f,  // of this thread's weights
  kept: vec4f,  // the factor by which the last page changed the earlier weights
}

fn advance(thread: Thread, four: u32, before: Softmax, score: vec4f, value_scale: f32) -> Softmax {
  let largest = max(before.largest, workgroup_max(thread, score));
  let kept = exp2(before.largest - largest);
  let weight = select(exp2(score - largest), vec4f(), score == vec4f(HIDDEN));
  weights[four * PAGE + thread.index] = weight * value_scale;
  return Softmax(largest, before.total * kept + weight, kept);
}

// Column i is dimension i of a quad, for each query.
fn weighted(weight: vec4f, value: vec4f) -> mat4x4f {
  return mat4x4f(weight * value.x, weight * value.y, weight * value.z, weight * value.w);
}

fn rescaled(sums: mat4x4f, factor: vec4f) -> mat4x4f {
  return mat4x4f(sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor);
}

fn add_to_heads(four: u32, quad: u32, sums: mat4x4f) {
  if quad >= QUADS { return; }
  let i = four * PADDED + 4u * quad;
  heads[i] += sums[0];
  heads[i + 1u] += sums[1];
  heads[i + 2u] += sums[2];
  heads[i + 3u] += sums[3];
}

// Each bank after the first adds to the partial that the one before left.
fn leave_partial(thread: Thread, four: u32, partial: u32, is_member: vec4<bool>, own: Softmax) {
  let total = workgroup_sum(thread, own.total);
  let continues = cache.first_page > 0u;
  var inherited = vec4f(HIDDEN);
  if continues { inherited = partials[partial + SIZE]; }
  storageBarrier();
  let largest = max(inherited, own.largest);
  for (var i = thread.index; i < PARTIAL; i += THREADS) {
    let before = partials[partial + i];
    var sum = total;
    if i < SIZE { sum = heads[four * PADDED + i]; }
    sum *= exp2(own.largest - largest);
    if continues { sum += before * exp2(inherited - largest); }
    partials[partial + i] = select(before, select(sum, largest, i == SIZE), is_member);
  }
  storageBarrier();
}

// The tile's queries from `first` to `last`, which read the same pages.
fn attend(thread: Thread, group: vec3u, grid: vec3u, first: u32, last: u32) {
  let t = thread.index;
  let row = first / op.group_heads;
  if t < FOURS { sights[t] = sight_of(four_of(FOURS * group.z + t, group.y, first, last)); }
  for (var i = t; i < FOURS * PADDED; i += THREADS) {
    let four = four_of(FOURS * group.z + i / PADDED, group.y, first, last);
    heads[i] = rotated_four(four.row, four.head, i % PADDED);
  }
  mix_dimensions(t);

  let begin = places_of(row).begin;
  var end = places_of(last / op.group_heads).end;
  if IS_SPARSE { end = count_chosen(row); }
  var softmax$FOURS = Softmax(vec4f(HIDDEN), vec4f(), vec4f());
  var sums$FOURS_$PARTS = mat4x4f();
  let quad = t % QUADS;
  let lane = t / QUADS;
  for (var nth = begin / PAGE + group.x; nth * PAGE < end; nth += grid.x) {
    // Places outside begin..end may hold anything, and are never read.
    var place = nth * PAGE + t;
    var is_read = place >= begin && place < end;
    var page = 0u;
    if !IS_SPARSE {
      page = page_in_bank(row, nth);
      if page >= cache.n_pages { continue; }
    }
    if IS_SPARSE && is_read {
      place = chosen_place(row, place);
      page = page_in_bank(row, place / PAGE);
      is_read = page < cache.n_pages;
    }
    let start = head_start(page, group.y);
    let own_slot = place % PAGE;

    var score$FOURS = vec4f(HIDDEN);
    var value_scale = 0.0;
    if is_read {
      var product$FOURS = vec4f();
      for (var q = 0u; q < QUADS; q++) {
        let key = widen(bank[start + key_at(own_slot, q)]);
        product$FOURS += heads_at($FOURS * PADDED + 4u * q) * key;
      }
      var key_scale = 1.0;
      value_scale = 1.0;
      if IS_INT8 {
        key_scale = to_scale(bank[start + SCALES + own_slot]);
        value_scale = to_scale(bank[start + SCALES + PAGE + own_slot]);
      }
      score$FOURS = score_of($FOURS, place, product$FOURS * key_scale);
    }
    softmax$FOURS = advance(thread, $FOURS, softmax$FOURS, score$FOURS, value_scale);
    if IS_SPARSE { chosen_values[t] = select(NOWHERE, start + value_at(own_slot, 0u), is_read); }
    workgroupBarrier();

    sums$FOURS_$PARTS = rescaled(sums$FOURS_$PARTS, softmax$FOURS.kept);
    let stop = select(0u, min(PAGE, end - nth * PAGE), lane < LANES);
    for (var slot = max(begin, nth * PAGE) % PAGE + lane; slot < stop; slot += LANES) {
      var at = start + value_at(slot, 0u);
      if IS_SPARSE {
        at = chosen_values[slot];
        if at == NOWHERE { continue; }
      }
      let quad$PARTS = min(quad + $PARTS * THREADS, QUADS - 1u);
      let value$PARTS = widen(bank[at + VALUES + value_at(0u, quad$PARTS)]);
      sums$FOURS_$PARTS += weighted(weights[$FOURS * PAGE + slot], value$PARTS);
    }
  }

  for (var i = t; i < FOURS * PADDED; i += THREADS) { heads[i] = vec4f(); }
  for (var turn = 0u; turn < LANES; turn++) {
    workgroupBarrier();
    if lane == turn {
      add_to_heads($FOURS, quad + $PARTS * THREADS, sums$FOURS_$PARTS);
    }
  }
  var softmaxes: array<Softmax, FOURS>;
  softmaxes[$FOURS] = softmax$FOURS;
  for (var four = 0u; four < FOURS; four++) {
    let number = FOURS * group.z + four;
    let partial = ((number * grid.y + group.y) * grid.x + group.x) * PARTIAL;
    leave_partial(thread, four, partial, four_of(number, 0u, first, last).is_member, softmaxes[four]);
  }
  workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) grid: vec3u) {
  var first = 4u * FOURS * group.z;
  let stop = min(first + 4u * FOURS, rows.count * op.group_heads);
  // A tile may span several sequences, or several rows that chose their own blocks.
  while first < stop {
    var row = first / op.group_heads;
    while !IS_SPARSE && (row + 1u) * op.group_heads < stop {
      if rows.each[row + 1u].tables != rows.each[row].tables { break; }
      row++;
    }
    let next = min(stop, (row + 1u) * op.group_heads);
    if group.x < count_pages(row) { attend(thread, group, grid, first, next - 1u); }
    first = next;
  }
}
