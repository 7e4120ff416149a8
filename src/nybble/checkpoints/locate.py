"""From what the user typed to files on this machine."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from nybble.checkpoints import folder, gguf, hub, safetensors
from nybble.checkpoints.files import quote, read_start
from nybble.checkpoints.gguf_header import MAGIC
from nybble.errors import CheckpointError, OptionError, UnsupportedError

_FILE_SUFFIXES = (gguf.SUFFIX, safetensors.SUFFIX, ".bin", ".pt", ".pth", ".json")
_WEB_ADDRESS = re.compile(r"https?://|(hf|huggingface)\.co/")


class Location(NamedTuple):
    name: str
    path: Path  # a GGUF file, or the folder of `shards`
    shards: tuple[Path, ...] = ()  # safetensors files


def locate(model: str | os.PathLike[str], check_config: hub.ConfigCheck | None) -> Location:
    """Whatever exists on disk comes before a hub model of the same name."""
    text = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise OptionError(f"model must be a hub name, a folder or a GGUF file, not {quote(model)}.")
    path = Path(os.path.expanduser(text))
    if os.path.lexists(path):
        return _on_disk(path)
    if text.startswith("ollama:"):
        raise UnsupportedError(
            f"nybble cannot open Ollama names such as {quote(text)}. Give the path of the GGUF "
            "file, which `ollama show --modelfile NAME` prints after FROM."
        )
    if _WEB_ADDRESS.match(text):
        raise CheckpointError(
            f"{quote(text)} is a web address. Give a Hugging Face name such as owner/name or "
            "owner/name:Q4_K_M, or download the model and give its path."
        )

    name = hub.parse_name(text) if isinstance(model, str) else None
    if name is None or name.repository.endswith(_FILE_SUFFIXES):
        raise _no_such_path(path)
    found = hub.find_cached(name)
    if found is None:
        if "/" in name.repository and os.path.isdir(name.repository.partition("/")[0]):
            raise _no_such_path(path)
        found = hub.download(name, check_config)
    return _on_disk(found)._replace(name=text)


def _no_such_path(path: Path) -> CheckpointError:
    from difflib import get_close_matches

    try:
        near = get_close_matches(path.name, os.listdir(path.parent), n=1)
    except (OSError, ValueError):
        near = []
    advice = f"Did you mean {path.parent / near[0]}?" if near else "Check the path."
    return CheckpointError(f"There is no file or folder {path}. {advice}")


def _on_disk(path: Path) -> Location:
    # Symbolic links are never resolved: the files of a hub cache link to a folder of hashes.
    if os.path.isdir(path):
        return _in_folder(path)
    if _is_gguf(path) or not path.name.endswith((safetensors.SUFFIX, safetensors.INDEX)):
        return Location(gguf.model_name(path.name), path)
    index = path.with_name(safetensors.INDEX)
    if os.path.exists(index) and path.name in safetensors.read_shard_names(index):
        return _safetensors(index)
    return _safetensors(path)


def _in_folder(path: Path) -> Location:
    names = folder.list_files(path)
    weights = folder.choose_safetensors(names)
    if weights and folder.CONFIG in names:
        return _safetensors(path / weights)
    models = folder.gguf_models(
        [name for name in names if name.endswith(gguf.SUFFIX) or _is_gguf(path / name)]
    )
    if len(models) > 1:
        raise CheckpointError(
            f"{path} holds {len(models)} GGUF models: {quote(models)}. Give the path of one."
        )
    if models:
        return Location(gguf.model_name(models[0]), path / models[0])
    if weights:
        return _safetensors(path / weights)
    raise folder.no_weights(str(path), names)


def _safetensors(file: Path) -> Location:
    is_index = file.name.endswith(safetensors.INDEX)
    names = safetensors.read_shard_names(file) if is_index else [file.name]
    name = os.path.basename(os.path.abspath(file.parent))
    return Location(name, file.parent, tuple(file.parent / shard for shard in names))


def _is_gguf(path: Path) -> bool:
    try:
        return read_start(path, len(MAGIC)) == MAGIC
    except CheckpointError:  # reported if the file turns out to be needed
        return False
