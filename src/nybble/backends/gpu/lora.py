"""LoRA updates as parts of a Plan's operations, so that they follow their matrices to a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nybble.backends.cpu.lora import PackedUpdate
from nybble.models.operations import Embed, Linear, Projection
from nybble.models.plan import Plan

Updates = tuple[tuple[PackedUpdate, ...], ...]  # for each adapter


@dataclass(frozen=True)
class AdaptedProjection(Projection):
    updates: Updates = field(default=(), compare=False)


@dataclass(frozen=True)
class AdaptedEmbed(Embed):
    updates: Updates = field(default=(), compare=False)


def attach_updates(plan: Plan, adapters: Sequence[Sequence[PackedUpdate]]) -> Plan:
    sites: dict[tuple[int, int], list[list[PackedUpdate]]] = {}
    for number, updates in enumerate(adapters):
        for update in updates:
            site = update.operation, update.projection
            sites.setdefault(site, [[] for _ in adapters])[number].append(update)
    operations = list(plan.operations)
    for (index, nth), found in sites.items():
        op, own = operations[index], tuple(map(tuple, found))
        if isinstance(op, Linear):
            projections = list(op.projections)
            projections[nth] = AdaptedProjection(**vars(projections[nth]), updates=own)
            operations[index] = replace(op, projections=tuple(projections))
        else:
            operations[index] = AdaptedEmbed(**vars(op), updates=own)
    return replace(plan, operations=tuple(operations))


def find_updates(plan: Plan, adapter: int) -> tuple[PackedUpdate, ...]:
    """One adapter's updates in a part of such a Plan, numbered by that part's operations."""
    return tuple(
        update._replace(operation=index, projection=nth)
        for index, op in enumerate(plan.operations)
        for nth, site in enumerate(op.projections if isinstance(op, Linear) else [op])
        if isinstance(site, AdaptedProjection | AdaptedEmbed)
        for update in site.updates[adapter]
    )
