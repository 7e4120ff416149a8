"""SentencePiece's tokenizer.model: a protocol buffer, of which few fields matter to encoding."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nybble.errors import UnsupportedError
from nybble.text.encoders import Merges
from nybble.text.merges import merges_from_scores
from nybble.text.model_files import MAX_VOCABULARY_BYTES, damaged_file, read_bytes
from nybble.text.pieces import MAX_TOKENS, Kind, size_problem

_VARINT, _SIZED, _FIXED32, _FIXED64 = 0, 2, 5, 1
# A field's key is its number times 8, plus one of the wire types above.
_PIECE, _TRAINER, _NORMALIZER = (number * 8 + _SIZED for number in (1, 2, 3))
_TEXT, _SCORE, _KIND = 1 * 8 + _SIZED, 2 * 8 + _FIXED32, 3 * 8
_ALGORITHM, _SPACE_IS_SUFFIX = 3 * 8, 24 * 8
_CHARACTER_MAP, _ADD_SPACE, _SQUEEZE_SPACES, _MARK_SPACES = 2 * 8 + _SIZED, 3 * 8, 4 * 8, 5 * 8
_NAMES = {"unk_token": (45, b"<unk>"), "bos_token": (46, b"<s>"), "eos_token": (47, b"</s>")}
_BPE = 2
_BYTE_PIECES = {f"<0x{byte:02X}>" for byte in range(256)}


@dataclass(frozen=True)
class SentencePieces:
    ids: dict[str, int]
    merges: Merges
    control: list[str]
    user_defined: list[str]
    named: dict[str, str]  # such as `eos_token`
    add_space: bool


def read_sentencepiece(path: Path) -> SentencePieces:
    """Raises `CheckpointError`, or `UnsupportedError` for any but a plain BPE model."""
    data = read_bytes(path, MAX_VOCABULARY_BYTES)
    if data.startswith(b"IQ== 0"):
        raise _unsupported(path, "tiktoken ranks, without the rule that splits text")
    try:
        pieces, settings = _parse(data)
    except (ValueError, IndexError) as error:
        reason = error if type(error) is ValueError else "it is cut short or garbled"
        raise damaged_file(path, f"is not a valid SentencePiece model: {reason}") from None
    trainer, normalizer = settings[_TRAINER], settings[_NORMALIZER]
    for is_used, feature in (
        (trainer.get(_ALGORITHM) != _BPE, "a Unigram, word or character model, not BPE"),
        (trainer.get(_SPACE_IS_SUFFIX), "a model with treat_whitespace_as_suffix"),
        (normalizer.get(_CHARACTER_MAP), "a model with normalization rules"),
        (normalizer.get(_SQUEEZE_SPACES, True), "a model with remove_extra_whitespaces"),
        (not normalizer.get(_MARK_SPACES, True), "a model without escape_whitespaces"),
    ):
        if is_used:
            raise _unsupported(path, feature)
    if problem := size_problem(pieces):
        raise damaged_file(path, problem)

    tokens = list(pieces)
    scores, kinds = np.array(list(pieces.values()), np.float64).T

    def of_kind(*wanted: Kind) -> list[int]:
        return list(np.flatnonzero(np.isin(kinds, wanted)).tolist())

    byte_pieces = {tokens[token] for token in of_kind(Kind.BYTE)}
    if len(of_kind(Kind.UNKNOWN)) != 1 or byte_pieces not in (set(), _BYTE_PIECES):
        raise damaged_file(path, "must have one unknown piece, and all 256 bytes or none")
    named = {
        name: trainer.get(number * 8 + _SIZED, default).decode("utf-8", "replace")
        for name, (number, default) in _NAMES.items()
    } | {"unk_token": tokens[of_kind(Kind.UNKNOWN)[0]]}
    return SentencePieces(
        ids={text: token for token, text in enumerate(tokens)},
        merges=merges_from_scores(tokens, scores, of_kind(Kind.NORMAL, Kind.USER_DEFINED)),
        control=[tokens[token] for token in of_kind(Kind.CONTROL, Kind.UNKNOWN)],
        user_defined=[tokens[token] for token in of_kind(Kind.USER_DEFINED)],
        named={name: text for name, text in named.items() if text in pieces},
        add_space=bool(normalizer.get(_ADD_SPACE, True)),
    )


def _unsupported(path: Path, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} holds {what}. nybble needs this model's tokenizer.json: copy it from the model's "
        "repository, or write it with transformers' save_pretrained."
    )


def _parse(data: bytes) -> tuple[dict[str, tuple[float, int]], dict[int, dict[int, Any]]]:
    """The score and kind of each piece, and the fields of the two groups of settings."""
    pieces: dict[str, tuple[float, int]] = {}
    settings: dict[int, dict[int, Any]] = {}
    for index, (key, value) in enumerate(_fields(data, MAX_TOKENS)):
        if key == _PIECE:
            piece = dict(_fields(value, 8))
            text, kind = piece.get(_TEXT, b"").decode(), piece.get(_KIND, 1)
            (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
            if not text or text in pieces or not 1 <= kind <= 6 or math.isnan(score):
                raise ValueError(f"piece {len(pieces):,} is empty, repeated or invalid")
            pieces[text] = score, kind
        elif index > len(pieces) + 16:
            raise ValueError("it has too many fields")
        elif key in (_TRAINER, _NORMALIZER):
            settings[key] = dict(_fields(value, 1 << 16))
    if len(settings) < 2:
        raise ValueError("it ends before its settings")
    return pieces, settings


def _fields(data: bytes, limit: int) -> Iterator[tuple[int, Any]]:
    """Each key with its integer or its bytes."""
    at = 0
    for _ in range(limit):
        if at == len(data):
            return
        key, at = _varint(data, at)
        wire = key & 7
        if wire in (_VARINT, _SIZED):
            number, at = _varint(data, at)
        elif wire in (_FIXED32, _FIXED64):
            number = 4 if wire == _FIXED32 else 8
        else:
            raise ValueError("it is not a protocol buffer")
        if wire == _VARINT:
            yield key, number
        elif at + number > len(data):
            raise ValueError("it is cut short")
        else:
            yield key, data[at : at + number]
            at += number
    raise ValueError(f"it has {limit:,} fields or more in one place")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("it has a number of over 64 bits")
