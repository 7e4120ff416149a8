"""A safetensors folder with a config and a made-up tokenizer."""

from __future__ import annotations

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .configs import make_config
from .entries import Entry
from .families import list_entries
from .packing import PACKINGS
from .shapes import Shape


class Folder:
    def __init__(self, shape: Shape, format_name: str) -> None:
        packing = PACKINGS[format_name](shape.group_size)
        self._n_vocab = shape.n_vocab
        self._config = make_config(shape)
        if packing.settings:
            self._config["quantization_config"] = packing.settings
        # Bytes of odd lengths go last, which leaves every tensor aligned.
        self.entries = sorted(list_entries(shape, packing), key=lambda entry: entry.n_bytes % 4 > 0)

    def write(self, path: Path, is_hollow: bool) -> None:
        write_folder(path, self._config, self.entries, self._n_vocab, is_hollow)


def write_folder(
    path: Path,
    config: dict[str, object],
    entries: list[Entry],
    n_vocab: int,
    is_hollow: bool = False,
) -> None:
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    _write_tokenizer(path / "tokenizer.json", n_vocab)
    with (path / "model.safetensors").open("wb") as file:
        file.write(_make_header(entries))
        for entry in entries:
            entry.write(file, is_hollow)
        file.truncate()


def _make_header(entries: list[Entry]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in entries:
        span = [end, end := end + entry.n_bytes]
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_tokenizer(path: Path, n_vocab: int) -> None:
    texts = sorted(pre_tokenizers.ByteLevel.alphabet())
    texts += [f"<{token}>" for token in range(len(texts), n_vocab)]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(path))
