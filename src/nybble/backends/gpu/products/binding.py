"""What every product's dispatch needs: declarations and a grid."""

from __future__ import annotations

from collections.abc import Callable

from nybble.backends.gpu.memory import ROWS_WGSL, MemoryPlan

THREADS = 64  # in a workgroup, unless a kernel says otherwise

# Workgroups are counted in one dimension, and folded into two. The last few may be spare.
GRID_WGSL = (
    ROWS_WGSL
    + f"""
const THREADS = {THREADS}u;
struct Place {{
  @builtin(workgroup_id) workgroup: vec3u,
  @builtin(num_workgroups) grid: vec3u,
  @builtin(local_invocation_index) thread: u32,
}}
fn count_off(workgroup: vec3u, grid: vec3u) -> u32 {{ return workgroup.y * grid.x + workgroup.x; }}
"""
)


def grid(memory: MemoryPlan, count: Callable[[int], int]) -> Callable[[int], tuple[int, int, int]]:
    limit = memory.capabilities.workgroups

    def fold(n_rows: int) -> tuple[int, int, int]:
        n = count(n_rows)
        height = max(1, -(-n // limit))
        return -(-n // height), height, 1

    return fold
