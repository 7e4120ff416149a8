"""The settings in effect for a job, which its work folder records so that no other job joins it."""

from __future__ import annotations

import hashlib
from typing import Any

from nybble.checkpoints.fingerprint import full_fingerprint
from nybble.quantize.job.config import QuantizeConfig
from nybble.quantize.job.encoder import Windows
from nybble.quantize.outputs.base import Output
from nybble.quantize.source import Source
from nybble.reporting import say_once

# A change of the saved files, or of what a method computes from them, needs a new number.
FORMAT = 3
_TEXT = "calibration text"

Terms = dict[str, Any]  # The keys are worded as an error message names them.


def job_terms(
    config: QuantizeConfig, source: Source, output: Output, n_tokens: int, windows: Windows | None
) -> Terms:
    """`windows` are those of --calibration. A text that the model writes is saved as it is."""
    group = None
    if config.format != "gguf":
        group = max(grid.group_size for part in source.matrices if (grid := output.grid(part)))
    return {
        "format": FORMAT,
        "model": full_fingerprint(source.checkpoint),
        _TEXT: None if windows is None else hashlib.sha256(windows.tobytes()).hexdigest(),
        "window length": n_tokens,
        "--method": config.method,
        "--format": config.format,
        "--quant": config.quant,
        "--size": config.size,
        "--group": group,
        "--windows": config.n_windows or None,
        "--seed": None if config.calibration else config.seed,
    }


def migrate(saved: Terms, terms: Terms, config: QuantizeConfig) -> Terms:
    """Bring saved terms to the current format. `terms` are those of the job that would resume."""
    if "format" in saved:  # Format 2 had no --size. Its finished layers are as good as they were.
        return saved | {"format": FORMAT}
    # Format 1 had nybble's version for a number, and left out the defaults of these two settings.
    migrated = {name: saved.get(name) for name in terms}
    migrated |= {"format": FORMAT, "window length": terms["window length"]}
    if saved["--group"] is None and config.group is None:
        migrated["--group"] = terms["--group"]
    # Its digest is of tokens, which some tokenizers split differently then. Only the first stage
    # reads the tokens, and that stage is done, so the result is the one that the job set out for.
    if saved[_TEXT] and terms[_TEXT] and migrated | {_TEXT: terms[_TEXT]} == terms:
        if saved[_TEXT] != terms[_TEXT]:
            say_once(
                f"the saved work began on other tokens than {config.calibration} gives now, and "
                "finishes on those. To use this text, delete the work folder and start again."
            )
        return terms
    return migrated
