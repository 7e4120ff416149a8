"""`quant_config`: how a model is, or is to be, quantized."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nybble.checkpoints.files import read_json
from nybble.checkpoints.folder import read_config

_STORED_AS = {"q_group_size": "group_size", "w_bit": "bits"}


@dataclass
class AwqConfig:
    quant_method: str = "awq"
    zero_point: bool = True
    q_group_size: int = 128
    w_bit: int = 4
    version: str = "gemm"
    modules_to_not_convert: list[str] | None = None

    @classmethod
    def from_dict(cls, quant_config: Mapping[str, Any] | None = None) -> AwqConfig:
        """Raises TypeError for an unknown key."""
        config = cls(**(quant_config or {}))
        config.version = str(config.version).lower()
        return config

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "quant_method"}

    def to_transformers_dict(self) -> dict[str, Any]:
        return {_STORED_AS.get(key, key): value for key, value in asdict(self).items()}


def read_settings(model: Path) -> AwqConfig | None:
    """Of a folder or a file of weights in it, or None unless it is AWQ."""
    folder = model if model.is_dir() else model.parent
    stored = read_config(folder).get("quantization_config") or {}
    if (older := folder / "quant_config.json").exists():
        stored = read_json(older) | stored
    if str(stored.get("quant_method", "awq" if "w_bit" in stored else None)).lower() != "awq":
        return None
    keys = AwqConfig().to_dict()
    found = {key: stored.get(_STORED_AS.get(key, key), stored.get(key)) for key in keys}
    return AwqConfig.from_dict({key: value for key, value in found.items() if value is not None})
