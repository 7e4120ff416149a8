// Workgroup x lists the best blocks of a row. Scores are never negative, so their bits have their
// order, and the lowest chosen score is found a byte at a time, from counts of the 256 values.
struct Choice { first_row: u32, n_chosen: u32, scores_stride: u32, out_stride: u32 }

@group(0) @binding(0) var<uniform> op: Choice;
@group(0) @binding(1) var<storage> rows: Rows;
@group(0) @binding(2) var<storage> scores: array<u32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

const THREADS = 256u;
const BLOCK = 4u;

var<workgroup> counts: array<atomic<u32>, THREADS>;
var<workgroup> sums: array<vec2u, THREADS>;
var<workgroup> found: vec2u;

fn sum_of_earlier_threads(t: u32, own: vec2u) -> vec2u {
  var sum = own;
  for (var gap = 1u; gap < THREADS; gap *= 2u) {
    sums[t] = sum;
    workgroupBarrier();
    if t >= gap { sum += sums[t - gap]; }
    workgroupBarrier();
  }
  return sum - own;
}

fn bits_at(at: u32) -> u32 { return scores[at] & 0x7fffffffu; }

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3u) {
  let row = op.first_row + group.x;
  let n_blocks = (rows.each[row].position + 1u) / BLOCK;
  let list = row * op.out_stride;
  if n_blocks <= op.n_chosen {
    for (var i = t; i <= op.n_chosen; i += THREADS) { out[list + i] = f32(i); }
    return;
  }

  let start = group.x * op.scores_stride;
  var threshold = 0u;
  var n_ties = op.n_chosen;  // still to choose among the scores that begin as the threshold does
  for (var round = 0u; round < 4u; round++) {
    let shift = 24u - 8u * round;
    atomicStore(&counts[t], 0u);
    workgroupBarrier();
    for (var block = t; block < n_blocks; block += THREADS) {
      let rest = (bits_at(start + block) ^ threshold) >> shift;
      if rest < 256u { atomicAdd(&counts[255u - rest], 1u); }
    }
    workgroupBarrier();
    let count = atomicLoad(&counts[t]);
    let n_above = sum_of_earlier_threads(t, vec2u(count)).x;
    if n_above < n_ties && n_ties <= n_above + count { found = vec2u(255u - t, n_above); }
    workgroupBarrier();
    threshold |= found.x << shift;
    n_ties -= found.y;
  }

  // A thread lists a run of blocks, after those that are above or tied in the earlier runs.
  let run = (n_blocks + THREADS - 1u) / THREADS;
  let stop = min(n_blocks, (t + 1u) * run);
  var own = vec2u();
  for (var block = t * run; block < stop; block++) {
    let bits = bits_at(start + block);
    own += vec2u(u32(bits > threshold), u32(bits == threshold));
  }
  var earlier = sum_of_earlier_threads(t, own);
  for (var block = t * run; block < stop; block++) {
    let bits = bits_at(start + block);
    if bits > threshold || (bits == threshold && earlier.y < n_ties) {
      out[list + earlier.x + min(earlier.y, n_ties)] = f32(block);
    }
    earlier += vec2u(u32(bits > threshold), u32(bits == threshold));
  }
  if t == 0u { out[list + op.n_chosen] = f32(n_blocks); }
}
