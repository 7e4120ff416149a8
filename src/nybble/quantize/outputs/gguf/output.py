"""A model's GGUF file: the type of each matrix, and its bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints.tensor import FLOAT_ENCODINGS
from nybble.errors import OptionError
from nybble.quantize.coded import GridName
from nybble.quantize.outputs.base import Results
from nybble.quantize.outputs.gguf import container
from nybble.quantize.outputs.gguf.container import CHUNK_WEIGHTS, Entry
from nybble.quantize.outputs.gguf.conversion import convert
from nybble.quantize.outputs.gguf.layout import GgufTensor, Layout, Piece, place_of
from nybble.quantize.outputs.gguf.mixes import QUANTS, choose_type
from nybble.quantize.outputs.gguf.packing import pack
from nybble.quantize.outputs.gguf.provenance import provenance_keys
from nybble.quantize.outputs.gguf.refusals import to_halves
from nybble.quantize.source import Part, Source

Bytes = NDArray[np.uint8]


class GgufOutput:
    def __init__(self, source: Source, quant: str, method: str = "rtn") -> None:
        if quant not in QUANTS:
            raise OptionError(f"quant must be one of {', '.join(QUANTS)}, not {quant!r}.")
        self.description = f"GGUF {quant}"
        self._source, conversion = source, convert(source)
        self._layout = layout = Layout(source, conversion)
        self.tensors = layout.tensors
        written = {*layout.vector_shapes, *(tensor.name for tensor in self.tensors)}
        self._copies = {n: each for n, each in conversion.copies.items() if n not in written}
        self._metadata = {
            **conversion.checkpoint.config,
            **provenance_keys(source.checkpoint, method),
            **_type_keys(quant),
        }
        self._n_key_bytes = container.key_bytes(self._metadata)
        self._set_types({tensor.name: self._choose(quant, tensor) for tensor in self.tensors})

    def with_types(self, kinds: Mapping[str, str], description: str) -> GgufOutput:
        """The same file, except that the tensors of these names have these types."""
        other = copy(self)
        other.description = description
        other._set_types({**self.kinds, **kinds})
        n_weights: Counter[str] = Counter()
        for tensor in self.tensors:
            n_weights[other.kinds[tensor.name]] += prod(tensor.shape)
        ((main, _),) = n_weights.most_common(1)
        quant = next((name for name in QUANTS if QUANTS[name] == main), main)
        other._metadata = self._metadata | _type_keys(quant)
        return other

    def bytes_with(self, kinds: Mapping[str, str]) -> int:
        """The file's exact size if the tensors of these names had these types."""
        return container.file_bytes(self._n_key_bytes, self._table({**self.kinds, **kinds}))

    def grid(self, part: Part) -> GridName | None:
        kind = self._kind_of[part]
        return None if kind in FLOAT_ENCODINGS else GridName(kind)

    def write(self, path: Path, results: Results, advance: Callable[[int], None]) -> None:
        entries = self._table(self.kinds)
        for name, values in self._layout.vectors(results.vector).items():
            entries[name] = entries[name]._replace(chunks=[values])
        for tensor in self.tensors:
            entry = entries[tensor.name]
            entries[tensor.name] = entry._replace(chunks=self._chunks(tensor, entry, results))
        ordered = {name: entries[name] for name in sorted(entries, key=place_of)}
        container.write_file(path, self._metadata, ordered, advance)

    def _set_types(self, kinds: dict[str, str]) -> None:
        self.kinds = kinds  # by the names of `tensors`
        self._kind_of = {part: kinds[each.name] for each in self.tensors for part in each.parts}
        self.n_bytes = self.bytes_with({})

    def _table(self, kinds: Mapping[str, str]) -> dict[str, Entry]:
        return {
            **{name: container.copy_of(tensor) for name, tensor in self._copies.items()},
            **{name: Entry("F32", shape) for name, shape in self._layout.vector_shapes.items()},
            **{each.name: Entry(kinds[each.name], each.shape) for each in self.tensors},
        }

    def _choose(self, quant: str, tensor: GgufTensor) -> str:
        part = tensor.parts[-1]
        if tensor.keeps_floats:
            return "F32" if part.role.endswith(("positions", "router")) else "F16"
        head = "head" if Part(None, "head") in self._source.matrices else "embedding"
        spec, n_in = self._source.spec, tensor.shape[-1]
        return choose_type(quant, spec, part, n_in, is_head=part.role == head)

    def _chunks(self, tensor: GgufTensor, entry: Entry, results: Results) -> Iterator[Bytes]:
        n_rows, n_written = prod(tensor.shape[:-1]), 0
        row_bytes = entry.n_bytes // n_rows
        if all(isinstance(piece.rows, range) for piece in tensor.pieces):
            for piece in tensor.pieces:
                yield np.zeros((piece.rows[0] - n_written, row_bytes), np.uint8)
                yield from self._rows(piece, results)
                n_written = piece.rows[-1] + 1
            yield np.zeros((n_rows - n_written, row_bytes), np.uint8)
            return
        whole = np.zeros((n_rows, row_bytes), np.uint8)
        for piece in tensor.pieces:
            whole[piece.rows] = np.concatenate(list(self._rows(piece, results)))
        yield whole

    def _rows(self, piece: Piece, results: Results) -> Iterator[Bytes]:
        matrix, kind = self._source.matrices[piece.part], self._kind_of[piece.part]
        n_out, n_in = matrix.shape
        coded = None if kind in FLOAT_ENCODINGS else results.matrix(piece.part)
        step = max(1, CHUNK_WEIGHTS // n_in)
        for start in range(0, n_out, step):
            if coded:
                yield pack(coded, slice(start, start + step))
                continue
            values: NDArray[Any] = matrix.rows(start, min(start + step, n_out)).to_float32()
            matrix.drop_pages()
            if kind == "F16":
                values = to_halves(values, matrix.name, self._source.checkpoint)
            yield values.view(np.uint8)


def _type_keys(quant: str) -> dict[str, int]:
    import gguf

    file_type = gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"]
    return {
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "general.file_type": int(file_type),
    }
