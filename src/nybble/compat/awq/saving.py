"""`save_quantized`: a copy of an AWQ folder, in shards of the size asked for."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from nybble.checkpoints.folder import CONFIG, GENERATION_CONFIG, choose_weights, list_files
from nybble.checkpoints.locate import locate
from nybble.checkpoints.shards import read_shards
from nybble.compat.awq.models._config import read_settings
from nybble.machine.files import flush, flush_names, give_name
from nybble.quantize.outputs.folder import copied
from nybble.quantize.outputs.folder_shards import write_shards

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|gguf)(\.index\.json)?")
_OUR_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(I?)B\s*")


def save(
    model: Path,
    folder: Path,
    shard_size: str | int,
    sources: Iterable[Path],
    amend: Callable[[Path], None],
) -> None:
    """`folder` may hold a tokenizer or an earlier AWQ model, but none of `sources`.

    `amend` is given the copy before it takes its place.
    """
    shard_bytes = _read_size(shard_size)
    folder = Path(os.path.realpath(folder))
    exists = folder.exists()
    if exists:
        _check_replaceable(folder, sources)
    home = folder if exists else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".nybble-", dir=home) as scratch:
        draft = Path(scratch, "model")
        _copy(model, draft, shard_bytes)
        amend(draft)
        flush(draft)
        if exists:
            _move_into(draft, folder)
        else:
            give_name(draft, folder)


def _read_size(size: str | int) -> int:
    n_bytes = size if isinstance(size, int) else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.upper())):
        n_bytes = int(
            float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1)
        )
    if n_bytes < 1:
        raise ValueError(f'shard_size must be a count of bytes or like "5GB", not {size!r}.')
    return n_bytes


def _check_replaceable(folder: Path, sources: Iterable[Path]) -> None:
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Choose another save_dir.")
    if any(source.exists() and folder.samefile(source) for source in sources):
        raise FileExistsError(f"The model was loaded from {folder}. Choose another save_dir.")
    names = list_files(folder)
    has_weights = choose_weights(names) or any(map(_OUR_WEIGHTS.fullmatch, names))
    if has_weights and (CONFIG not in names or read_settings(folder) is None):
        raise FileExistsError(
            f"{folder} holds weights that are not a whole AWQ model. Delete them, or choose "
            "another save_dir."
        )
    if CONFIG in names and read_settings(folder) is None:
        raise FileExistsError(f"{folder} has a {CONFIG} of its own. Choose another save_dir.")


def _copy(model: Path, draft: Path, shard_bytes: int) -> None:
    location = locate(model, None)
    draft.mkdir()
    bundles = [copied(name, tensor) for name, tensor in read_shards(location.shards).items()]
    write_shards(draft, bundles, lambda n_bytes: None, shard_bytes)
    for name in list_files(location.path):
        if not _WEIGHTS.fullmatch(name):
            shutil.copyfile(location.path / name, draft / name)


def _move_into(draft: Path, folder: Path) -> None:
    """The config goes first and comes last, so no loader ever sees a mix of two models."""
    old = list_files(folder)
    old_weights = list(filter(_OUR_WEIGHTS.fullmatch, old))
    (folder / CONFIG).unlink(missing_ok=True)
    for name in old_weights:
        (folder / name).unlink()
    if old_weights:  # the new model may have none to put in its place
        (folder / GENERATION_CONFIG).unlink(missing_ok=True)
    for name in list_files(draft):
        # Without old weights, what is there is a tokenizer that was saved for this model.
        is_kept = name in old and (not old_weights or name.endswith(".md"))
        if name != CONFIG and not is_kept:
            (draft / name).replace(folder / name)
    (draft / CONFIG).replace(folder / CONFIG)
    flush_names(folder)
