"""Adding a LoRA adapter to a float checkpoint's weights, before they are quantized."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Tensor
from nybble.checkpoints.lora import Lora, Update
from nybble.errors import CheckpointError, ResourceError, UnsupportedError
from nybble.models import build_plan
from nybble.models.lora.fitting import Fitted, fit_lora
from nybble.quantize.source import Part, Source, read_source
from nybble.reporting import progress

_PIECE_WEIGHTS = 1 << 22


def merge_lora(source: Source, lora: Lora, folder: Path) -> Source:
    """The changed matrices keep their type, as in peft. They lie in a nameless file in `folder`."""
    updates: dict[Tensor, list[Update]] = {}
    stored = build_plan(source.spec, source.checkpoint)  # The source's Plan may reorder heads.
    for fitted in fit_lora(lora, source.checkpoint, source.spec, stored):
        updates.setdefault(fitted.sites[0].stored, []).append(_as_stored(fitted, source, lora))
    starts = {}
    try:
        with (
            TemporaryFile(dir=folder) as file,
            progress("Merging", sum(tensor.n_bytes for tensor in updates), "bytes") as advance,
        ):
            for tensor, own in updates.items():
                starts[tensor] = file.tell()
                for piece in _merged_rows(tensor, own, lora):
                    advance(file.write(piece.data))
                file.write(bytes(-file.tell() % mmap.PAGESIZE))
            file.flush()
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ResourceError(
            f"Cannot write the merged weights in {folder}: {error.strerror}. Free some disk space, "
            "or put the output on another disk."
        ) from None

    def drop_pages() -> None:
        if sys.platform != "win32":
            memory.madvise(mmap.MADV_DONTNEED)

    def merged(tensor: Tensor) -> Tensor:
        if tensor not in starts:
            return tensor
        data = np.frombuffer(memory, np.uint8, tensor.n_bytes, starts[tensor])
        return replace(tensor, blocks=data.reshape(tensor.blocks.shape), drop_pages=drop_pages)

    tensors = {name: merged(tensor) for name, tensor in source.checkpoint.tensors.items()}
    return read_source(replace(source.checkpoint, tensors=tensors))


def _as_stored(fitted: Fitted, source: Source, lora: Lora) -> Update:
    """The update, turned so that up @ down has the shape of the tensor in its file."""
    update, site = fitted.update, fitted.sites[0]
    is_tied = Part(None, "head") not in source.matrices
    if is_tied and site.matrix is source.matrices[Part(None, "embedding")]:
        raise UnsupportedError(
            f"{lora.path} adapts {update.module}, but in {source.checkpoint.name} the embedding "
            "and the head are one matrix, so it cannot be merged. Quantize the model without it, "
            "and give --lora when you run it."
        )
    is_in_layer = site.operation < source.plan.layer_starts[-1]
    if site.table or (source.spec.names.transposed and is_in_layer):
        return update._replace(down=update.up.T, up=update.down.T)
    return update


def _merged_rows(
    tensor: Tensor, updates: list[Update], lora: Lora
) -> Iterator[NDArray[np.generic]]:
    """The sums are float64, so that a resumed job gets the same bytes from any BLAS."""
    step = max(1, _PIECE_WEIGHTS // tensor.shape[1])
    for start in range(0, tensor.shape[0], step):
        stop = min(start + step, tensor.shape[0])
        values = tensor.rows(start, stop).to_float32().astype(np.float64)
        for _, down, up, scale in updates:
            values += (scale * up[start:stop].astype(np.float64)) @ down.astype(np.float64)
        with np.errstate(over="ignore"):
            rounded = values.astype("<f2" if tensor.encoding == "F16" else "<f4")
        if not np.isfinite(rounded).all():
            raise CheckpointError(
                f"Merging {lora.path} gives {tensor.name!r} values that {tensor.encoding} cannot "
                "hold. Check that the adapter belongs to this model."
            )
        if tensor.encoding == "BF16":  # This rounds to the nearest, and a tie to even.
            bits = rounded.view("<u4")
            rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")
        yield rounded
    tensor.drop_pages()
