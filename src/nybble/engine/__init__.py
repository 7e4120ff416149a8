"""From token ids to replies: scheduling, KV pages, sampling, and the ways to wait for them."""
