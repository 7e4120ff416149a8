"""Loading a Placement onto its devices."""

from __future__ import annotations

from contextlib import ExitStack

from nybble.backends.cpu import CpuBackend, Workers
from nybble.backends.cpu.experts import ExpertBounds, routed_experts
from nybble.backends.gpu.adapters import Adapter
from nybble.backends.gpu.backend import GpuBackend
from nybble.backends.gpu.lora import find_updates
from nybble.backends.split.backend import SplitBackend
from nybble.backends.split.placement import Placement
from nybble.backends.split.stages import Side


def start_backend(
    placement: Placement,
    adapter: Adapter,
    *,
    quant: str,
    kv: str,
    activations: str,
    threads: int,
    cpus: frozenset[int] | None,
    workers: Workers | None = None,
    lazy_experts: bool = False,
    expert_bounds: ExpertBounds | None = None,
    n_adapters: int = 0,
) -> GpuBackend | SplitBackend:
    """Reads the weights. After OutOfGpuMemory or any other error, nothing stays allocated."""
    parts = placement.parts
    side = parts if isinstance(parts, Side) else parts.gpu
    gpu = GpuBackend(
        side.plan,
        side.storages,
        adapter,
        kv=kv,
        activations=activations,
        n_pages=placement.n_pages,
        n_states=placement.n_states,
        threads=threads,
        exported=() if isinstance(parts, Side) else parts.exported,
    )
    if isinstance(parts, Side):
        return gpu
    with ExitStack() as on_failure:
        on_failure.callback(gpu.close)
        is_routed = any(stage.routing for stage in parts.stages)
        cpu = CpuBackend(
            parts.cpu.plan,
            quant=quant,
            activations=activations,
            threads=threads,
            workers=workers,
            kv=kv,
            cpus=cpus,
            storages=parts.cpu.storages,
            lazy_experts=lazy_experts or is_routed,  # Only a store can lend its experts.
            expert_bounds=expert_bounds,
        )
        on_failure.callback(cpu.close)
        for number in range(n_adapters):
            cpu.add_adapter(find_updates(parts.cpu.plan, number))
        if not lazy_experts and not expert_bounds:
            cpu.finish_loading()
        backend = SplitBackend(gpu, cpu, parts.stages, routed_experts(parts.cpu.plan.operations))
        if not expert_bounds:  # Sending an expert that is on the disk would gain nothing.
            backend.allow_sending(f"{adapter}; {cpu.isa} on {cpu.threads}; {quant}, {activations}")
        on_failure.pop_all()
    return backend
