"""Older byte-level vocabularies: vocab.json with merges.txt, and tiktoken ranks."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nybble.text import spelling
from nybble.text.encoders import Merges
from nybble.text.merges import merges_from_scores
from nybble.text.model_files import MAX_VOCABULARY_BYTES, damaged_file, read_json, read_text
from nybble.text.pieces import size_problem

# Single bytes and special tokens come from no merge. Many more mean that merges are missing.
_MAX_UNMERGED_TOKENS = 256 + 1024


def read_vocab_and_merges(vocab_path: Path, merges_path: Path) -> tuple[dict[str, int], Merges]:
    """Raises `CheckpointError`."""
    ids = read_json(vocab_path, MAX_VOCABULARY_BYTES)
    _check(vocab_path, ids)
    merges: dict[tuple[str, str], None] = {}
    for line in _lines(merges_path):
        left, _, right = line.partition(" ")
        if left == "#version:":
            continue
        if not (right and left in ids and right in ids and left + right in ids):
            raise damaged_file(merges_path, f"has the line {line[:60]!r}, which makes no token")
        merges[left, right] = None
    if len(ids) - len(merges) > _MAX_UNMERGED_TOKENS:
        raise damaged_file(
            merges_path, f"looks cut short: it has {len(merges):,} merges for {len(ids):,} tokens"
        )
    return ids, list(merges)


def read_ranks(path: Path) -> tuple[dict[str, int], Merges]:
    """Each line is a token in base64 and its rank, which is its id. Raises `CheckpointError`."""
    ids: dict[str, int] = {}
    for line in _lines(path):
        try:
            encoded, rank = line.split()
            token = spelling.byte_level_piece(base64.b64decode(encoded, validate=True))
            is_valid = bool(token) and ids.setdefault(token, int(rank)) == len(ids) - 1
        except ValueError:
            is_valid = False
        if not is_valid:
            raise damaged_file(
                path, f"has the line {line[:60]!r} where a new token of rank {len(ids)} should be"
            )
    _check(path, ids)
    # tiktoken joins the neighbours that make the lowest rank, as SentencePiece does by score.
    scores = -np.arange(len(ids), dtype=np.float64)
    return ids, merges_from_scores(list(ids), scores, list(ids.values()))


def _lines(path: Path) -> Iterator[str]:
    text = read_text(path, MAX_VOCABULARY_BYTES)
    return (match[0].rstrip() for match in re.finditer(r"\S[^\r\n]*", text))


def _check(path: Path, ids: dict[str, int]) -> None:
    if problem := size_problem(ids):
        raise damaged_file(path, problem)
    numbers = {token for token in ids.values() if type(token) is int}
    if numbers != set(range(len(ids))):
        raise damaged_file(path, f"does not number its tokens from 0 to {len(ids) - 1:,}")
    # The library would silently drop a missing byte from the text. UTF-8 never uses the others.
    for byte in (*range(0xC0), *range(0xC2, 0xF5)):
        if spelling.byte_level_piece(bytes([byte])) not in ids:
            raise damaged_file(path, f"has no token for the byte 0x{byte:02X}")
