// The delta rule and Mamba-2's scan, which both come to this for each token, with its Factors f:
//
//   change = f.gain * v - f.recall * (k @ S)
//   out = f.size * (f.decay * (q @ S) + f.overlap * change) + f.skip * v
//   S = f.decay * S + outer(k, change)
//
// Both products are of the old S, so a token needs one barrier. The next file defines `find_columns`
// and `find_factors`.
const QUADS = 4u * SLICES;

struct Columns { query: u32, key: u32, value: u32 }  // where a head's vectors start in a row
struct Factors { decay: f32, gain: f32, recall: f32, size: f32, overlap: f32, skip: f32 }

var<workgroup> queries: array<vec4f, TOKENS * QUADS>;
var<workgroup> keys: array<vec4f, TOKENS * QUADS>;
var<workgroup> values: array<f32, TOKENS * COLUMNS>;
var<workgroup> factors: array<Factors, TOKENS>;
// Tokens alternate between two halves, so that a thread may be one token ahead of another.
var<workgroup> partial: array<vec2f, 2u * THREADS>;

// A GPU's logarithm has a fixed absolute error near 1, so this sums the series of 2 atanh(z).
fn softplus(x: f32) -> f32 {
  let small = exp(-abs(x));
  let z = small / (2.0 + small);
  let w = z * z;
  let tail = 1.0 / 7.0 + w * (1.0 / 9.0 + w * (1.0 / 11.0 + w / 13.0));
  return relu(x) + 2.0 * z * (1.0 + w * (1.0 / 3.0 + w * (0.2 + w * tail)));
}

fn read_quad(row: u32, start: u32, quad: u32) -> vec4f {
  let wanted = 4u * quad + vec4u(0u, 1u, 2u, 3u);
  let i = start + min(wanted, vec4u(op.key_size - 1u));
  let x = vec4f(source(row, i.x), source(row, i.y), source(row, i.z), source(row, i.w));
  return select(vec4f(), x, wanted < vec4u(op.key_size));
}

fn stage(thread: u32, tile: vec2u, first_row: u32, n_tokens: u32) {
  let columns = find_columns(tile.y);
  workgroupBarrier();
  for (var i = thread; i < n_tokens * QUADS; i += THREADS) {
    queries[i] = read_quad(first_row + i / QUADS, columns.query, i % QUADS);
    keys[i] = read_quad(first_row + i / QUADS, columns.key, i % QUADS);
  }
  for (var i = thread; i < n_tokens * COLUMNS; i += THREADS) {
    let column = min(tile.x * COLUMNS + i % COLUMNS, op.value_size - 1u);
    values[i] = source(first_row + i / COLUMNS, columns.value + column);
  }
  workgroupBarrier();
  for (var token = thread; token < n_tokens; token += THREADS) {
    var dots = vec3f();
    for (var i = token * QUADS; i < (token + 1u) * QUADS; i++) {
      dots += vec3f(dot(queries[i], queries[i]), dot(keys[i], keys[i]), dot(queries[i], keys[i]));
    }
    let row = first_row + token;
    // `by_head` has the steps' biases, and then the decays.
    let step = softplus(steps(row, tile.y) + by_head(row, tile.y));
    factors[token] = find_factors(row, tile.y, step, exp(by_head(row, op.n_heads + tile.y) * step), dots);
  }
}

fn log_token(thread: u32, group: vec3u, row: u32, token: u32, change: f32) {
  let start = log_of(row, group.y);
  if thread < COLUMNS { logged[start + DECAY_AT + 1u + group.x * COLUMNS + thread] = change; }
  if group.x != 0u { return; }
  for (var i = thread; i < DECAY_AT; i += THREADS) {
    logged[start + i] = keys[token * QUADS + i / 4u][i % 4u];
  }
  if thread == 0u { logged[start + DECAY_AT] = factors[token].decay; }
}

fn times(a: mat4x4f, b: mat4x4f) -> f32 {
  return dot(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3], vec4f(1.0));
}

@compute @workgroup_size(THREADS)
fn main(
  @builtin(local_invocation_index) thread: u32,
  @builtin(workgroup_id) group: vec3u,
  @builtin(num_workgroups) grid: vec3u,
) {
  let column = thread % COLUMNS;
  let output = group.x * COLUMNS + column;
  for (var nth = group.z; nth < runs.count; nth += grid.z) {
    let run = runs.each[nth];
    var s = load_state(run.state, thread, group);
    for (var first = 0u; first < run.n_rows; first += TOKENS) {
      let n_tokens = min(TOKENS, run.n_rows - first);
      stage(thread, group.xy, run.first_row + first, n_tokens);
      for (var token = 0u; token < n_tokens; token++) {
        let at = token * QUADS + thread / COLUMNS * 4u;
        let k = mat4x4f(keys[at], keys[at + 1u], keys[at + 2u], keys[at + 3u]);
        let q = mat4x4f(queries[at], queries[at + 1u], queries[at + 2u], queries[at + 3u]);
        let half = token % 2u * THREADS;
        partial[half + thread] = vec2f(times(k, s), times(q, s));
        workgroupBarrier();
        var sums = vec2f();
        for (var slice = 0u; slice < SLICES; slice++) {
          sums += partial[half + slice * COLUMNS + column];
        }
        let f = factors[token];
        let v = values[token * COLUMNS + column];
        let change = f.gain * v - f.recall * sums.x;
        s = s * f.decay + k * change;
        let row = run.first_row + first + token;
        if row < LOGGED_ROWS { log_token(thread, group, row, token, change); }
        if thread < COLUMNS && output < op.value_size {
          let y = f.size * (f.decay * sums.y + f.overlap * change) + f.skip * v;
          set_out(row, group.y * op.value_size + output, y);
        }
      }
    }
    store_state(run.next_state, thread, group, s);
  }
}
