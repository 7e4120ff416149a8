"""The files beside a model's weights, read within a size limit."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from nybble.errors import CheckpointError

MAX_FILE_BYTES = 256 << 20
MAX_VOCABULARY_BYTES = 16 << 20  # for the files that are parsed in Python

DOWNLOAD_AGAIN = "Download the model again."


def damaged_file(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} {problem}. {DOWNLOAD_AGAIN}")


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise damaged_file(path, "is a broken link, or not a regular file")
        if path.stat().st_size > limit:
            raise damaged_file(path, f"is over the limit of {limit >> 20} MiB")
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}. {DOWNLOAD_AGAIN}") from None
    start = data[:1024].decode(json.detect_encoding(data), "replace")
    if start.startswith("version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull` to get the file.")
    if start.lstrip().lower().startswith(("<!doctype html", "<html")):
        raise CheckpointError(f"{path} is an HTML page. Download the file from its direct link.")
    return data


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    data = read_bytes(path, limit)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise CheckpointError(f"Cannot read {path}: {error}. {DOWNLOAD_AGAIN}") from None


def read_json(path: Path, limit: int = MAX_FILE_BYTES) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    try:
        value = json.loads(read_text(path, limit)) if os.path.lexists(path) else {}
    except (ValueError, RecursionError) as error:
        raise damaged_file(path, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise damaged_file(path, "must hold a JSON object")
    return value
