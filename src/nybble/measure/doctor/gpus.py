"""The adapters that device="gpu" could use."""

from __future__ import annotations

from typing import Any

from nybble.errors import NybbleError


def survey_gpus() -> dict[str, Any]:
    """`problem` says why none would be chosen. Without the extra, this loads no driver."""
    from nybble.backends.gpu.adapters import choose_adapter, list_adapters

    adapters, chosen, problem = [], None, None
    try:
        adapters = list_adapters()
        chosen = str(choose_adapter())
    except NybbleError as error:
        problem = str(error)
    except Exception as error:  # a broken driver must not cost the rest of the report
        problem = f"Listing them failed with {error!r}. Reinstall the graphics driver."
    listed = [
        {"name": each.name, "kind": each.kind, "api": each.api, "memory_bytes": each.memory_bytes}
        for each in adapters
    ]
    return {"adapters": listed, "chosen": chosen, "problem": problem}
