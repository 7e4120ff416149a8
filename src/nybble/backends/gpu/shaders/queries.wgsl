// The queries of a KV head are numbered by row and then by head, and taken four at a time. Each
// split of their context leaves a partial: SIZE weighted sums, the largest score and the total
// weight. Scores are in powers of 2.
const PARTIAL = SIZE + 2u;
const HIDDEN = -1e30;
const LOG2_E = 1.44269504;

struct Four {
  row: vec4u,
  head: vec4u,
  is_member: vec4<bool>,  // The others are copies of the nearest member.
}

fn four_of(number: u32, kv_head: u32, first: u32, last: u32) -> Four {
  let own = 4u * number + vec4u(0u, 1u, 2u, 3u);
  let query = clamp(own, vec4u(first), vec4u(last));
  let head = kv_head * op.group_heads + query % op.group_heads;
  return Four(query / op.group_heads, head, query == own);
}

// A row has at most one split for each of its pages, so a short context leaves the rest idle.
fn count_pages(row: u32) -> u32 { return (rows.each[row].windowed_end + 63u) / 64u; }
