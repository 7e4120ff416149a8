"""Ollama's store: manifests/HOST/NAMESPACE/MODEL/TAG lists layers, which lie in blobs/."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nybble.checkpoints.fields import Fields
from nybble.checkpoints.files import damaged, quote, read_json, visible_children
from nybble.errors import CheckpointError, UnsupportedError
from nybble.reporting import say_once

PREFIX = "ollama:"

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_SERVICE_FOLDER = "/usr/share/ollama/.ollama/models"  # where the Linux installer's service looks
_LAYER_PREFIX = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_UNAPPLIED_LAYERS = {"system": "system message", "messages": "opening messages"}
# Ollama itself passes over `embed`. `prompt` is an early name for `template`.
_KNOWN_LAYERS = {"model", "params", "template", "prompt", "projector", "license", "embed"}
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}


class OllamaModel(NamedTuple):
    name: str
    layers: dict[str, Path]  # by kind; "model" is the GGUF file


def manifests() -> dict[str, Path]:
    """By the name that `ollama list` shows, after PREFIX."""
    found: dict[str, Path] = {}
    for store in _stores():
        paths = [store / "manifests"]
        for _ in range(4):
            paths = [child for path in paths for child in visible_children(path)]
        for path in paths:
            found.setdefault(_short_name("{}/{}/{}:{}".format(*path.parts[-4:])), path)
    return found


def find(text: str) -> OllamaModel:
    """Names match in any case, and the tag defaults to `latest`, as in Ollama."""
    wanted, known = _short_name(text.removeprefix(PREFIX)), manifests()
    if ":" not in wanted.removeprefix(PREFIX).rpartition("/")[2]:
        wanted += f":{_TAG}"
    for name in sorted(known, key=lambda name: name != wanted):
        if name.lower() == wanted.lower():
            return OllamaModel(name, _read_layers(name, known[name]))
    model = wanted.lower().rpartition(":")[0]
    others = [name for name in known if name.lower().rpartition(":")[0] == model]
    advice = "Get it with `ollama pull`, or set OLLAMA_MODELS; `nybble list` shows what is there."
    raise CheckpointError(
        f"There is no model {quote(wanted)} in {' or '.join(map(str, _stores()))}. "
        + (f"It has {', '.join(others)}." if others else advice)
    )


def apply_layers(model: OllamaModel, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling defaults that the model's parameters set. Says what else is not applied."""
    defaults, unapplied = _read_parameters(model.layers.get("params"))
    for kind, description in _UNAPPLIED_LAYERS.items():
        if kind in model.layers:
            unapplied.append(description)
    if unapplied:
        say_once(
            f"these settings of {model.name} are not applied: {', '.join(unapplied)}. "
            "`ollama show --modelfile` prints them; give those you need as options or messages."
        )
    if model.layers.keys() & {"template", "prompt"}:
        say_once(
            f"Ollama's Go template for {model.name} is not used. "
            + (
                "Chats follow the template in its GGUF file, unless you set chat_template."
                if metadata.get("tokenizer.chat_template")
                else "Its GGUF file has none of its own, so set chat_template to chat."
            )
        )
    return defaults


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(chosen))]
    own = Path(os.path.expanduser("~/.ollama/models"))
    return [own, Path(_SERVICE_FOLDER)] if sys.platform == "linux" else [own]


def _short_name(name: str) -> str:
    return PREFIX + name.removeprefix(f"{_HOST}/").removeprefix(f"{_NAMESPACE}/")


def _read_layers(name: str, manifest: Path) -> dict[str, Path]:
    entries = read_json(manifest).get("layers") or []
    layers: dict[str, Path] = {}
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case {"mediaType": str(kind), "digest": str(text)} if digest := _DIGEST.fullmatch(text):
                kind = kind.removeprefix(_LAYER_PREFIX)
            case _:
                raise damaged(manifest, "a layer has no valid mediaType and digest")
        is_repeated = kind == "model" and kind in layers
        if kind not in _KNOWN_LAYERS | _UNAPPLIED_LAYERS.keys() or is_repeated:
            raise UnsupportedError(
                f"{name} has an extra {quote(kind)} layer, which nybble cannot apply. "
                "Use a model whose weights are all in one GGUF file."
            )
        layers[kind] = manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
    if "model" not in layers:
        raise UnsupportedError(
            f"{name} has no weights on this machine, as is so for a cloud model. Pull another tag."
        )
    for kind in ("model", "params"):
        if kind in layers and not os.path.exists(layers[kind]):
            raise CheckpointError(
                f"{name} lacks its file {layers[kind]}. "
                f"Run `ollama pull {name.removeprefix(PREFIX)}`."
            )
    return layers


def _read_parameters(path: Path | None) -> tuple[dict[str, Any], list[str]]:
    """Those that become nybble's options, and the names of the others."""
    if path is None:
        return {}, []
    fields = Fields(read_json(path), str(path))
    defaults: dict[str, Any] = {
        key: fields.number(key, least=least, most=most)
        for key, (least, most) in _RANGES.items()
        if key in fields
    }
    if "top_k" in fields:
        defaults["top_k"] = max(0, fields.integer("top_k", least=-1, most=2**31 - 1))
    if "stop" in fields:
        stops = defaults["stop"] = fields.values["stop"]
        if not isinstance(stops, list) or not all(isinstance(s, str) and s for s in stops):
            raise fields.invalid("stop", "a list of non-empty strings")
    return defaults, [quote(key)[1:-1] for key in fields.values if key not in defaults]
