"""What AWQ's and GPTQ's Hugging Face folders share: everything but a layer's packing."""

from __future__ import annotations

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from math import gcd
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Tensor
from nybble.checkpoints.folder import CONFIG, GENERATION_CONFIG, list_files
from nybble.errors import OptionError, UnsupportedError
from nybble.models.blocks.feed_forward import FeedForward
from nybble.models.operations import Vector
from nybble.quantize.coded import Coded, GridName
from nybble.quantize.outputs.base import Results
from nybble.quantize.outputs.folder_shards import Bundle, Entry, write_json, write_shards
from nybble.quantize.outputs.naming import Stored, spelling, stored_tensors
from nybble.quantize.source import Part, Source, check_plain, norm_of
from nybble.reporting import say_once

GROUP_SIZES = (128, 64, 32)  # those that every loader has kernels for

_COPY_BYTES = 32 << 20
_COMPANIONS = (
    GENERATION_CONFIG,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "qwen.tiktoken",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_LICENCES = ("LICENSE", "LICENCE", "MODEL_LICENSE", "NOTICE", "USE_POLICY")


class FolderOutput(ABC):
    """The layers' matrices are quantized. Embeddings, the head and routers keep their floats."""

    format_name: ClassVar[str]
    grid_kind: ClassVar[str]
    bit_widths: ClassVar[tuple[int, ...]]

    def __init__(self, source: Source, bits: int, group_size: int | None) -> None:
        self._source, self._bits = source, bits
        if source.checkpoint.format == "gguf":
            raise UnsupportedError(
                f"{source.checkpoint.name} is a GGUF file, which lacks the config and tokenizer "
                f"files of a folder in {self.format_name}'s format. Write GGUF, or quantize the "
                "Hugging Face model that it was made from."
            )
        check_plain(source)
        if bits not in self.bit_widths:
            raise OptionError(
                f"{self.format_name} is written at {_either(self.bit_widths)} bits, not {bits}. "
                "Choose other bits or another format."
            )
        self._stored = {
            self._full_name(stored): stored
            for name, stored in stored_tensors(source).items()
            if stored.parts or name.startswith(source.spec.names.skipped)
        }
        self._shapes = {  # [n_out, n_in] of each module to quantize
            name.removesuffix(".weight"): self._shape(stored)
            for name, stored in self._stored.items()
            if any(map(self._is_quantized, stored.parts))
        }
        self._group_size = self._choose_group_size(group_size)
        self._check_rows()
        self._check_model()
        self.description = f"{self.format_name}, {bits} bits, groups of {self._group_size}"
        bundles = self._bundles(_Unchanged(source))
        self.n_bytes = sum(bundle.n_bytes for bundle in bundles) + sum(
            file.stat().st_size for file in self._companions()
        )

    def grid(self, part: Part) -> GridName | None:
        if not self._is_quantized(part):
            return None
        return GridName(self.grid_kind, self._bits, self._group_size)

    def write(self, path: Path, results: Results, advance: Callable[[int], None]) -> None:
        path.mkdir()
        write_shards(path, self._bundles(results), advance)
        for file in self._companions():
            copy = path / file.relative_to(self._source.checkpoint.path)
            copy.parent.mkdir(exist_ok=True)
            advance(shutil.copyfile(file, copy).stat().st_size)
        config = {**self._source.checkpoint.config, "quantization_config": self._settings()}
        write_json(path / CONFIG, config)

    @abstractmethod
    def _check_model(self) -> None:
        """Raise for a trait that the format has no place for."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The config's quantization_config."""

    @abstractmethod
    def _entries(self, n_out: int, n_in: int) -> list[Entry]:
        """The tensors that stand for a module's weight, named within the module."""

    @abstractmethod
    def _pack(self, coded: Coded) -> Iterable[NDArray[Any]]:
        """An array for each of `_entries`."""

    def _bundles(self, results: Results) -> Iterator[Bundle]:
        for name, stored in self._stored.items():
            module = name.removesuffix(".weight")
            if module in self._shapes:
                yield self._quantized(module, stored, results)
            elif self._has_changed(stored, results):
                yield self._changed(name, stored, results)
            else:
                yield copied(name, stored.tensor)

    def _quantized(self, module: str, stored: Stored, results: Results) -> Bundle:
        entries = self._entries(*self._shapes[module])
        return Bundle(
            [entry._replace(name=f"{module}.{entry.name}") for entry in entries],
            lambda: self._pack(stored.matrix(results.matrix)),
        )

    def _has_changed(self, stored: Stored, results: Results) -> bool:
        vectors = self._source.vectors
        return any(
            part in vectors and not np.array_equal(vectors[part], results.vector(part))
            for part in stored.parts
        )

    def _changed(self, name: str, stored: Stored, results: Results) -> Bundle:
        """As float32: the matrices were fitted to these very values, and vectors are small."""
        values = stored.vector(results.vector)
        norm = norm_of(self._source.spec, next(iter(stored.parts)))
        if norm and name.endswith(".weight"):
            values = values - np.float32(norm.offset)
        if np.abs(values).max() > np.finfo(np.float16).max:
            say_once(
                "Channel scales took a norm or bias beyond float16's range. nybble runs the model "
                "as it is, but other programs must load it as bfloat16 or float32."
            )
        return Bundle([Entry(name, "F32", values.shape)], lambda: [values.astype("<f4")])

    def _activation_scales(self) -> Iterator[tuple[str, int, Tensor | None]]:
        """The name and size of AWQ's divisors in each FFN that may have them, and their tensor."""
        spec, tensors = self._source.spec, self._source.checkpoint.tensors
        for index, layer in enumerate(spec.layers):
            for ffn in layer.blocks(FeedForward):
                if ffn.names.activation_scales:
                    name = spec.names.layer.format(index) + ffn.names.activation_scales
                    yield name, ffn.width, tensors.get(spelling(self._source, name))

    def _is_quantized(self, part: Part) -> bool:
        return part in self._source.matrices and part.layer is not None and part.role != "router"

    def _full_name(self, stored: Stored) -> str:
        """Other loaders need whole names, and a tied matrix under the embedding's."""
        name, spec = stored.tensor.name, self._source.spec
        names = spec.names
        if name.startswith(spec.head.name) and Part(None, "embedding") in stored.parts:
            return f"{spec.embedding.name}.weight"
        whole = (names.optional_prefix, spec.head.name, *names.other_prefixes, *names.skipped)
        return name if name.startswith(whole) else names.optional_prefix + name

    def _shape(self, stored: Stored) -> tuple[int, int]:
        matrices = [self._source.matrices[part] for part in stored.parts]
        return sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1]

    def _choose_group_size(self, wanted: int | None) -> int:
        if wanted is not None and wanted not in GROUP_SIZES:
            raise OptionError(f"The group size must be {_either(GROUP_SIZES)}, not {wanted}.")
        common = gcd(*(n_in for _, n_in in self._shapes.values()))
        fitting = [size for size in GROUP_SIZES if common % size == 0]
        size = wanted or max(fitting, default=min(GROUP_SIZES))
        for module, (_, n_in) in self._shapes.items():
            if n_in % size:
                raise UnsupportedError(
                    f"{self.format_name} needs whole groups, but {module} has {n_in} inputs, which "
                    f"groups of {size} do not divide. "
                    + (f"Use groups of {_either(fitting)}." if fitting else "Write GGUF instead.")
                )
        return size

    def _check_rows(self) -> None:
        multiple = 32 // gcd(32, self._bits)
        for module, (n_out, _) in self._shapes.items():
            if n_out % multiple:
                raise UnsupportedError(
                    f"{self.format_name} at {self._bits} bits packs {multiple} outputs together, "
                    f"but {module} has {n_out}. Write GGUF instead."
                )

    def _companions(self) -> list[Path]:
        """A model's own Python code is never run, but other loaders need it."""
        checkpoint = self._source.checkpoint
        has_code = "auto_map" in checkpoint.config
        files = [
            checkpoint.path / name
            for name in list_files(checkpoint.path)
            if name in _COMPANIONS
            or name.upper().startswith(_LICENCES)
            or (has_code and name.endswith(".py"))
        ]
        files += sorted((checkpoint.path / "additional_chat_templates").glob("*.jinja"))
        return [file for file in files if file.is_file()]


class _Unchanged:
    """Results that are enough to tell the size."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def matrix(self, part: Part) -> Coded:
        raise AssertionError(part)

    def vector(self, part: Part) -> Vector:
        return self._source.vectors[part]


def copied(name: str, tensor: Tensor) -> Bundle:
    def arrays() -> Iterator[NDArray[np.uint8]]:
        step = max(1, _COPY_BYTES * len(tensor.blocks) // max(1, tensor.n_bytes))
        for start in range(0, len(tensor.blocks), step):
            yield tensor.read_rows(start, start + step)
            tensor.drop_pages()

    return Bundle([Entry(name, tensor.encoding, tensor.shape)], arrays)


def _either(numbers: Iterable[int]) -> str:
    *others, last = map(str, sorted(numbers))
    return f"{', '.join(others)} or {last}" if others else last
