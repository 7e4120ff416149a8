"""The device, vram_budget and cpu_moe options."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from nybble.engine.checks import choice, show, whole_number
from nybble.errors import OptionError
from nybble.machine import parse_bytes
from nybble.reporting import say_once

DEVICES = ("auto", "cpu", "gpu")
ALL_LAYERS = 10**9

_LAYERS = re.compile(r"\s*(all|-1|\d{1,12})\s*layers?\s*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class GpuShare:
    """How much of the model the GPU is asked to take. With neither, nybble chooses."""

    budget: int | None = None
    n_layers: int | None = None
    n_cpu_moe: int = 0  # The routed experts of this many first layers stay on the CPU.

    @property
    def is_asked(self) -> bool:
        return self.budget is not None or self.n_layers is not None


def check_device(
    device: object, vram_budget: int | str | None, cpu_moe: object = False
) -> GpuShare | None:
    """None is the CPU."""
    device, share = choice("device", device, DEVICES), _read_share(vram_budget)
    if isinstance(cpu_moe, bool):
        cpu_moe = ALL_LAYERS * cpu_moe
    share = replace(share, n_cpu_moe=whole_number("cpu_moe", cpu_moe, 0))
    if share.n_cpu_moe and device == "auto" and not share.is_asked:
        say_once(
            "cpu_moe (--cpu-moe) keeps experts off a GPU, but none was asked for, so the whole "
            'model runs on the CPU. Add device="gpu" (-ngl 99) to use one.'
        )
    if share.n_layers == 0:
        if device == "gpu":
            raise OptionError(
                'device is "gpu", but 0 layers would put nothing there. Leave out one of the two.'
            )
        return None
    if device == "cpu" and share.is_asked:
        raise OptionError(
            f'device is "cpu", but vram_budget ({show(vram_budget)}) asks for the GPU. '
            "Leave out one of the two."
        )
    return share if device == "gpu" or share.is_asked else None


def has_gpu() -> bool:
    """Whether device="gpu" would find an adapter. It opens no device, and never raises."""
    try:
        from nybble.backends.gpu.adapters import choose_adapter

        choose_adapter()
    except Exception:  # a broken driver may raise anything
        return False
    return True


def _read_share(vram_budget: int | str | None) -> GpuShare:
    if vram_budget is None:
        return GpuShare()
    if isinstance(vram_budget, str) and "layer" in vram_budget.lower():
        if not (match := _LAYERS.fullmatch(vram_budget)):
            raise OptionError(
                'vram_budget must count layers as in "20 layers" or "all layers", '
                f"not {show(vram_budget)}."
            )
        return GpuShare(n_layers=int(match[1]) if match[1].isdigit() else ALL_LAYERS)
    return GpuShare(budget=parse_bytes(vram_budget, "vram_budget"))
