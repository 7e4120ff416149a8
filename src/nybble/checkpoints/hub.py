"""Models on the Hugging Face hub: which files to fetch, and whether the cache has them all."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nybble.checkpoints import folder, gguf, powerinfer, quantized, shards, vision
from nybble.checkpoints.fields import Fields
from nybble.checkpoints.hub_snapshots import find_snapshot, is_settled, record_absent
from nybble.checkpoints.sentence_modules import MODULES, module_files
from nybble.errors import CheckpointError, UnsupportedError
from nybble.reporting import say_once

if TYPE_CHECKING:
    from nybble.checkpoints.hub_client import Repository

ConfigCheck = Callable[[Fields], object]

_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SMALL_FILES = (
    folder.GENERATION_CONFIG,
    _TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    MODULES,
)
# A snapshot is known to be whole once each of these is either in it or recorded as absent.
_OPTIONAL_FILES = (*quantized.SETTINGS_FILES, *_SMALL_FILES, _TOKENIZER)
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[^/]+\.jinja")
_WORD = r"\w[\w.-]{0,95}"
_PATH = r"\w[\w./-]*"
_NAME = re.compile(
    rf"(?P<repository>(?:{_WORD}/)?{_WORD})"
    rf"(?:@(?P<early>{_PATH}))?(?::(?P<tag>{_PATH}))?(?(early)|(?:@(?P<late>{_PATH}))?)",
    re.ASCII,
)
_CHECK_TIMEOUT_S = 5  # A model that is already cached does not wait long for a hub that is silent.


class HubName(NamedTuple):
    repository: str
    tag: str | None  # It chooses a GGUF file by the end of its name, such as Q4_K_M.
    revision: str = "main"  # A branch, a tag of the repository or a commit.


def parse_name(text: str) -> HubName | None:
    """Read `owner/name`, with `:tag` and `@revision` in either order. None for anything else."""
    match = _NAME.fullmatch(text)
    if not match:
        return None
    name = HubName(match["repository"], match["tag"], match["early"] or match["late"] or "main")
    is_valid = ".." not in name.revision and not re.search(r"--|\.\.|[.-](/|$)", name.repository)
    return name if is_valid and (not name.tag or "/" in name.repository) else None


def cache_folder() -> Path:
    """Where huggingface_hub keeps its files."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def find_cached(name: HubName) -> Path | None:
    """The model's GGUF file, or its folder if that has a config, a vocabulary and the weights.

    Uses no network. Another program may have left out optional files, which `complete` fetches.
    """
    snapshot = find_snapshot(cache_folder(), name.repository, name.revision)
    if snapshot is None:
        return None
    files = files_in(snapshot)
    if name.tag:
        models = tagged(files, name.tag)
        is_whole = len(models) == 1 and set(gguf.part_names(models[0])) <= set(files)
        return snapshot / models[0] if is_whole else None
    weights = folder.choose_weights(top_level(files))
    if weights is None or not _tokenizer_files(files):
        return None
    needed = {folder.CONFIG, *shards.shard_names(snapshot / weights)}
    return snapshot if needed <= set(files) else None


def fetch_chosen(name: HubName, choose: Callable[[list[str]], list[str]]) -> tuple[Path, ...]:
    """The files that `choose` picks. If it accepts those in the cache, no network is used."""
    if snapshot := find_snapshot(cache_folder(), name.repository, name.revision):
        with suppress(CheckpointError):
            return tuple(snapshot / file for file in choose(files_in(snapshot)))
    repository = _repository(name)
    return tuple(map(repository.fetch, choose(repository.list_files())))


def complete(name: HubName, snapshot: Path) -> None:
    """Fetch the files that a cached folder lacks, from the commit that it holds.

    The hub is asked only until the cache knows which files exist. If the hub cannot be asked, the
    folder is used as it is.
    """
    if all(is_settled(snapshot, file) for file in _OPTIONAL_FILES):
        return
    try:
        repository, files = _list_commit(name, snapshot)
    except CheckpointError:
        if not is_settled(snapshot, _TOKENIZER_CONFIG):
            say_once(
                f"the cached copy of {name.repository} has no {_TOKENIZER_CONFIG}, and the Hugging "
                "Face hub cannot be asked for it. Its chat template and end tokens may be missing "
                "until it is opened with a connection."
            )
        return
    cached = files_in(snapshot)
    for file in _companion_files(files):
        if file not in cached:
            repository.fetch(file)
    _fetch_modules(repository, snapshot, files)
    # vLLM fetches only Mistral's consolidated.safetensors, whose tensors have other names.
    weights = folder.choose_weights(top_level(files))
    if weights and folder.choose_weights(top_level(cached)) == "consolidated.safetensors":
        _fetch_weights(repository, weights)
    record_absent(snapshot, set(_OPTIONAL_FILES).difference(files))


def fetch_licence(model: str, snapshot: Path) -> None:
    """If `model` is a hub name for this folder, add its model card and its licence files."""
    name = parse_name(model)
    if not name or name.tag or find_cached(name) != snapshot or is_settled(snapshot, folder.CARD):
        return
    try:
        repository, files = _list_commit(name, snapshot)
        # The card comes last, since it marks the work as done.
        for file in [*filter(folder.LICENCE_FILE.fullmatch, files), *{folder.CARD} & set(files)]:
            repository.fetch(file)
    except CheckpointError:
        say_once(f"the hub cannot be asked for {name.repository}'s licence, so it is left out.")
    else:
        record_absent(snapshot, {folder.CARD}.difference(files))


def _list_commit(name: HubName, snapshot: Path) -> tuple[Repository, list[str]]:
    """The repository at the commit that a cached folder holds, and its files."""
    repository = _repository(name)
    files = repository.list_files(_CHECK_TIMEOUT_S)
    if repository.commit != snapshot.name:
        repository = _repository(name._replace(revision=snapshot.name))
        files = repository.list_files(_CHECK_TIMEOUT_S)
    return repository, files


def download(name: HubName, check_config: ConfigCheck | None) -> Path:
    """Fetch the files that the cache lacks, and return the model's folder or GGUF file."""
    repository = _repository(name)
    return fetch_model(name, repository, repository.list_files(), check_config)


def fetch_model(
    name: HubName, repository: Repository, files: list[str], check_config: ConfigCheck | None
) -> Path:
    """`files` are all that the repository has."""
    if name.tag:
        return _download_gguf(name, name.tag, repository, files)

    weights = folder.choose_weights(top_level(files))
    if weights is None or folder.CONFIG not in files:
        if models := gguf_models(files):
            # `nybble pull` may have chosen a file for this name.
            cached = [find_cached(name._replace(tag=model)) for model in models]
            if len(paths := [path for path in cached if path]) == 1:
                return paths[0]
            raise choose_a_tag(name, models)
        if weights is None:
            raise folder.no_weights(name.repository, top_level(files))
        raise UnsupportedError(
            f"{name.repository} has no {folder.CONFIG}. Use its transformers or GGUF version."
        )
    snapshot = repository.fetch(folder.CONFIG).parent
    config = folder.read_config(snapshot)
    settings = [file for file in quantized.SETTINGS_FILES if file in files]
    for file in settings:
        repository.fetch(file)
    quantized.choose_reader(snapshot, config)
    if check_config:
        check_config(Fields(config, f"{name.repository}/{folder.CONFIG}"))
    if not _tokenizer_files(files):
        raise UnsupportedError(
            f"{name.repository} has no {_TOKENIZER}, tokenizer.model, vocab.json with merges.txt "
            "or .tiktoken file. Download it into a folder and add its base model's tokenizer."
        )
    for file in _companion_files(files):
        if file not in settings:
            repository.fetch(file)
    _fetch_modules(repository, snapshot, files)
    _fetch_weights(repository, weights)
    record_absent(snapshot, set(_OPTIONAL_FILES).difference(files))
    return snapshot


def _fetch_modules(repository: Repository, snapshot: Path, files: list[str]) -> None:
    if MODULES in files:
        for file in module_files(snapshot, files):
            repository.fetch(file)


def _fetch_weights(repository: Repository, weights: str) -> None:
    for shard in shards.shard_names(repository.fetch(weights)):
        if shard != weights:
            repository.fetch(shard)


def _download_gguf(name: HubName, tag: str, repository: Repository, files: list[str]) -> Path:
    models = tagged(files, tag)
    if len(models) != 1:
        raise choose_a_tag(name, models or gguf_models(files))
    if gguf.model_name(models[0]).endswith(powerinfer.NAME_ENDING):
        for file in filter(powerinfer.COUNTS_FILE.fullmatch, files):
            repository.fetch(file)
    paths = [repository.fetch(part) for part in gguf.part_names(models[0])]
    if projector := vision.projector_to_fetch(paths[0], files):
        repository.fetch(projector)
    return paths[0]


def short_tag(file: str) -> str:
    """The last word of a GGUF file's name, which is usually its type."""
    return re.split(r"[-./]", gguf.model_name(file).removesuffix(powerinfer.NAME_ENDING))[-1]


def _repository(name: HubName) -> Repository:
    from nybble.checkpoints.hub_client import Repository  # Importing the client takes 0.2 s.

    return Repository(name.repository, cache_folder(), name.revision)


def files_in(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def top_level(files: Collection[str]) -> list[str]:
    return [file for file in files if "/" not in file]


def _companion_files(files: Collection[str]) -> list[str]:
    """Those of a repository's files that are read beside its config and weights."""
    templates = filter(_NAMED_TEMPLATE.fullmatch, files)
    wanted = [*quantized.SETTINGS_FILES, *templates, *_SMALL_FILES, *_tokenizer_files(files)]
    return [file for file in (*vision.PROCESSOR_FILES, *wanted) if file in files]


def _tokenizer_files(files: Collection[str]) -> list[str]:
    """What to fetch for the tokenizer, optional files first. Empty if there is no vocabulary."""
    found = sorted(
        file for file in top_level(files) if file == "tokenizer.model" or file.endswith(".tiktoken")
    )
    if _TOKENIZER in files:
        return [*found, _TOKENIZER]  # The own files of ChatGLM3 and Qwen v1 outrank it.
    if "vocab.json" in files and "merges.txt" in files:
        found += ["vocab.json", "merges.txt"]
    if not found and "vocab.txt" in files:
        found = ["vocab.txt"]
    return ["added_tokens.json", *found] if found else []


def gguf_models(files: Collection[str]) -> list[str]:
    return folder.gguf_models([file for file in files if file.endswith(gguf.SUFFIX)])


def tagged(files: Collection[str], tag: str) -> list[str]:
    """The models that `tag` names: in whole, or else by the last words of their names."""
    names = {model: gguf.model_name(model).lower() for model in gguf_models(files)}
    tag = gguf.model_name(tag).lower()
    ending = re.compile(rf".*[-._/]{re.escape(tag)}({re.escape(powerinfer.NAME_ENDING)})?")
    whole = [model for model, name in names.items() if name == tag]
    return whole or [model for model, name in names.items() if ending.fullmatch(name)]


def choose_a_tag(name: HubName, models: list[str]) -> CheckpointError:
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
