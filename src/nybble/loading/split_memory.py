"""What a model takes of the machine's RAM beside a GPU, and fitting that into a memory budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nybble.backends.cpu.cache import cache_groups, state_bytes
from nybble.backends.cpu.layouts import packed_bytes
from nybble.backends.gpu.pages import count_pages
from nybble.backends.split import Placement
from nybble.backends.split.priorities import most_rows
from nybble.backends.split.stages import Side
from nybble.loading.budget import Allotment, allot_memory
from nybble.loading.config import ResolvedConfig
from nybble.models.plan import Plan


def cpu_share(config: ResolvedConfig, placement: Placement) -> ResolvedConfig:
    """The model without what the GPU holds. An MTP layer then needs a head of its own."""
    parts, mtp = placement.parts, config.mtp
    cpu = Side(Plan((), config.plan.logits), {}) if isinstance(parts, Side) else parts.cpu
    if mtp is not None:
        used = (tensor for op in mtp.plan.plan.operations for tensor in op.matrices())
        lacking = {
            t: config.storages[t] for t in used if t not in mtp.storages and t not in cpu.storages
        }
        mtp = replace(
            mtp, storages=mtp.storages | lacking, n_bytes=mtp.n_bytes + packed_bytes(lacking)
        )
    weight_bytes = placement.cpu_weight_bytes + (mtp.n_bytes if mtp else 0)
    return replace(
        config,
        plan=cpu.plan,
        storages=cpu.storages,
        weight_bytes=weight_bytes,
        host_bytes=config.host_bytes + _crossing_bytes(placement),
        mtp=mtp,
    )


def _crossing_bytes(placement: Placement) -> int:
    """The host holds a copy of what passes between the devices, and the CPU one of its inputs."""
    stages = () if isinstance(placement.parts, Side) else placement.parts.stages
    segments = [stage.cpu for stage in stages if stage.cpu]
    inputs = {buffer for segment in segments for buffer in segment.inputs}
    outputs = {buffer for segment in segments for buffer in segment.outputs}
    return 4 * placement.max_rows * sum(buffer.width for buffer in (*inputs, *inputs, *outputs))


def page_bytes(plan: Plan, kv: str, n_pages: int) -> int:
    """The most that a Plan's KV takes of a pool. Layers with a window take fewer pages."""
    groups = cache_groups(plan, kv)
    return sum(
        each.page_bytes * count_pages(each.window, n_pages, most_rows(plan)) for each in groups
    )


def cache_bytes(configs: Sequence[ResolvedConfig], placement: Placement, kv: str) -> int:
    """The CPU's part of the pools when they are full. `configs` start with a `cpu_share`."""
    pages = sum(page_bytes(config.plan, kv, placement.n_pages) for config in configs)
    return pages + placement.n_states * state_bytes(configs[0].plan)


def allot_beside_gpu(
    name: str,
    configs: Sequence[ResolvedConfig],
    pool_bytes: int,
    adapter_bytes: int,
    budget: int | None,
    free_bytes: int,
    least_step: int,
) -> Allotment | None:
    """As `allot_memory`, but the cache has a fixed size, and an adapter may take RAM too."""
    first, *drafts = (replace(config, cache_bytes=0) for config in configs)
    first = replace(first, host_bytes=first.host_bytes + pool_bytes + adapter_bytes)
    allotment = allot_memory(name, [first, *drafts], budget, free_bytes, least_step)
    if allotment is None or (bounds := allotment.expert_bounds) is None:
        return allotment
    # The experts give way to each page as it is taken, and so may use its room until then.
    room = bounds.room_bytes + (0 if drafts else pool_bytes)
    return replace(allotment, expert_bounds=bounds._replace(room_bytes=room))
