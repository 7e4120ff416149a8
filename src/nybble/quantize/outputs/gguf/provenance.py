"""The keys that say how a file was made, and under which licence its model stands."""

from __future__ import annotations

import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from nybble.checkpoints import Checkpoint
from nybble.checkpoints.folder import CARD, LICENCE_FILE, list_files
from nybble.errors import CheckpointError
from nybble.reporting import say_once
from nybble.text.model_files import read_text

_CARD_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---\s*$", re.DOTALL | re.MULTILINE)
_MAX_BYTES = 4 << 20


def provenance_keys(checkpoint: Checkpoint, method: str) -> dict[str, str]:
    maker = "nybble"
    with suppress(metadata.PackageNotFoundError):
        maker += f" {metadata.version('nybble')}"
    return licence_keys(checkpoint) | {"general.quantized_by": maker, "quantize.method": method}


def licence_keys(checkpoint: Checkpoint) -> dict[str, str]:
    """GGUF has keys for a licence's name and address. Many ask that their text is kept too."""
    if checkpoint.format == "gguf":
        return {k: v for k, v in checkpoint.config.items() if k.startswith("general.license")}
    names = sorted(list_files(checkpoint.path))
    keys = _card_keys(checkpoint.path / CARD) if CARD in names else {}
    texts = [_text(checkpoint.path / name) for name in names if LICENCE_FILE.fullmatch(name)]
    if text := "\n\n".join(filter(str.strip, texts)):
        title = text.strip().splitlines()[0].strip("# ")
        usual = {} if keys else {"general.license.name": title}
        keys = {"general.license": "other"} | usual | keys | {"general.license.text": text}
    return keys


def _card_keys(path: Path) -> dict[str, str]:
    import yaml

    if not (front := _FRONT_MATTER.match(_text(path))):
        return {}
    try:
        card = yaml.load(front[1], yaml.BaseLoader)  # This gives nothing but text, lists and maps.
    except (yaml.YAMLError, RecursionError):
        say_once(f"the front matter of {path} is not valid YAML, so no licence is taken from it.")
        return {}
    keys = {}
    for name, key in _CARD_KEYS.items():
        value = card.get(name) if isinstance(card, dict) else None
        values = value if isinstance(value, list) else [value]
        if text := ",".join(each for each in values if isinstance(each, str)):
            keys[key] = text.encode(errors="replace").decode()
    return keys


def _text(path: Path) -> str:
    try:
        return read_text(path, _MAX_BYTES)
    except CheckpointError as error:
        say_once(f"the GGUF file gets no licence from {path.name}. {error}")
        return ""
