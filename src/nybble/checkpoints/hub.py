"""Models on the Hugging Face hub: which files to fetch, and whether the cache has them all.

The cache is read directly, since importing huggingface_hub takes longer than a small model's load.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from nybble.checkpoints import folder, gguf, powerinfer, quantized, shards
from nybble.checkpoints.fields import Fields
from nybble.errors import CheckpointError, UnsupportedError

ConfigCheck = Callable[[Fields], object]

_TOKENIZER = "tokenizer.json"
_SMALL_FILES = (
    folder.GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_WORD = r"\w[\w.-]{0,95}"
_NAME = re.compile(rf"((?:{_WORD}/)?{_WORD})(?::(\w[\w./-]*))?", re.ASCII)


class HubName(NamedTuple):
    repository: str
    tag: str | None  # chooses a GGUF file: the end of its name, such as Q4_K_M


def parse_name(text: str) -> HubName | None:
    """None if `text` cannot name a hub model."""
    match = _NAME.fullmatch(text)
    if not match or re.search(r"--|\.\.|[.-](/|$)", match[1]) or (match[2] and "/" not in match[1]):
        return None
    return HubName(match[1], match[2])


def cache_folder() -> Path:
    """Where huggingface_hub keeps its files, by the variables that it honours."""
    env = os.environ.get
    home = env("HF_HOME") or os.path.join(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache)))


def find_cached(name: HubName) -> Path | None:
    """The model's folder or GGUF file, if none of it is missing. Uses no network.

    `download` fetches the weights last, so with them in place the optional files are too.
    """
    root = cache_folder() / f"models--{name.repository.replace('/', '--')}"
    try:
        commit = (root / "refs" / "main").read_text(encoding="ascii").strip()
        if not commit.isalnum():
            return None
        snapshot = root / "snapshots" / commit
        files = [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()]
    except (OSError, ValueError):
        return None

    if name.tag:
        models = _tagged(files, name.tag)
        is_whole = len(models) == 1 and set(gguf.part_names(models[0])) <= set(files)
        return snapshot / models[0] if is_whole else None
    top_files = [file for file in files if "/" not in file]
    weights = folder.choose_weights(top_files)
    if weights is None or not _tokenizer_files(top_files):
        return None
    needed = {folder.CONFIG, *shards.shard_names(snapshot / weights)}
    return snapshot if needed <= set(files) else None


def download(name: HubName, check_config: ConfigCheck | None) -> Path:
    """Fetch the files that the cache lacks, and return the model's folder or GGUF file."""
    from nybble.checkpoints.hub_client import Repository

    repository = Repository(name.repository, cache_folder())
    files = repository.list_files()
    if name.tag:
        models = _tagged(files, name.tag)
        if len(models) != 1:
            raise _choose_a_tag(name, models or _gguf_models(files))
        if gguf.model_name(models[0]).endswith(powerinfer.NAME_ENDING):
            for file in filter(powerinfer.COUNTS_FILE.fullmatch, files):
                repository.fetch(file)
        paths = [repository.fetch(part) for part in gguf.part_names(models[0])]
        return paths[0]

    top_files = [file for file in files if "/" not in file]
    weights = folder.choose_weights(top_files)
    if weights is None or folder.CONFIG not in files:
        if models := _gguf_models(files):
            raise _choose_a_tag(name, models)
        if weights is None:
            raise folder.no_weights(name.repository, top_files)
        raise UnsupportedError(
            f"{name.repository} has no {folder.CONFIG}. Use its transformers or GGUF version."
        )
    snapshot = repository.fetch(folder.CONFIG).parent
    config = folder.read_config(snapshot)
    for file in quantized.SETTINGS_FILES:
        if file in files:
            repository.fetch(file)
    quantized.choose_reader(snapshot, config)
    if check_config:
        check_config(Fields(config, f"{name.repository}/{folder.CONFIG}"))
    tokenizer_files = _tokenizer_files(top_files)
    if not tokenizer_files:
        raise UnsupportedError(
            f"{name.repository} has no {_TOKENIZER}, tokenizer.model, vocab.json with merges.txt "
            "or .tiktoken file. Download it into a folder and add its base model's tokenizer."
        )
    for file in (*_SMALL_FILES, *tokenizer_files):
        if file in files:
            repository.fetch(file)
    for shard in shards.shard_names(repository.fetch(weights)):
        if shard != weights:
            repository.fetch(shard)
    return snapshot


def short_tag(file: str) -> str:
    """The last word of a GGUF file's name, which is usually its type."""
    return re.split(r"[-./]", gguf.model_name(file).removesuffix(powerinfer.NAME_ENDING))[-1]


def _tokenizer_files(files: Collection[str]) -> list[str]:
    """What to fetch for the tokenizer, optional files first. Empty if there is no vocabulary."""
    found = sorted(f for f in files if f == "tokenizer.model" or f.endswith(".tiktoken"))
    if _TOKENIZER in files:
        return [*found, _TOKENIZER]  # for ChatGLM3 and Qwen v1, their own files take precedence
    if "vocab.json" in files and "merges.txt" in files:
        found += ["vocab.json", "merges.txt"]
    return ["added_tokens.json", *found] if found else []


def _gguf_models(files: Collection[str]) -> list[str]:
    return folder.gguf_models([file for file in files if file.endswith(gguf.SUFFIX)])


def _tagged(files: Collection[str], tag: str) -> list[str]:
    """The models that `tag` names: in whole, or else by the last words of their names."""
    names = {model: gguf.model_name(model).lower() for model in _gguf_models(files)}
    tag = gguf.model_name(tag).lower()
    ending = re.compile(rf".*[-._/]{re.escape(tag)}({re.escape(powerinfer.NAME_ENDING)})?")
    whole = [model for model, name in names.items() if name == tag]
    return whole or [model for model, name in names.items() if ending.fullmatch(name)]


def _choose_a_tag(name: HubName, models: list[str]) -> CheckpointError:
    if not models:
        return CheckpointError(f"{name.repository} has no GGUF files. Leave out :{name.tag}.")
    names = [gguf.model_name(model) for model in models]
    tags = [short_tag(model) for model in models]
    choices = tags if len(set(tags)) == len(tags) else names
    problem = f"has no single GGUF file for {name.tag}" if name.tag else "holds GGUF files"
    return CheckpointError(
        f"{name.repository} {problem}. Name one as in {name.repository}:{choices[0]}; "
        f"it has {', '.join(choices)}."
    )
