"""The stages of quantizing: the embedding, each layer, and the head."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import fmean
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Tensor
from nybble.models.operations import Buffer, Vector
from nybble.quantize.calibrating.executor import SPILL_BYTES, ParallelExecutor
from nybble.quantize.calibrating.forward import Forward, Site, read_floats
from nybble.quantize.calibrating.kernels import Rows
from nybble.quantize.calibrating.lowering import Stage, lower
from nybble.quantize.coded import Coded, GridName
from nybble.quantize.grids import decode, make_grid
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.methods import scales
from nybble.quantize.methods.folding import FoldedLayer, find_channels, foldable_weights
from nybble.quantize.methods.refitting import FloatSite, Refitting
from nybble.quantize.methods.solving import Clipping, Matrix, Solver, StaticFeedback
from nybble.quantize.source import Part, Source

METHODS = ("rtn", "awq", "gptq", "best")

State = dict[str, NDArray[Any]]  # what the layers pass on, in each model that the method follows
Keep = Callable[[Part, Coded | Vector], None]

_PATHS = {"rtn": (), "awq": ("float",), "gptq": ("quantized",), "best": ("float", "quantized")}
# Up to this many bits on average, the errors of calibrating in 8 bits are lost among the result's.
_MOST_BITS_FOR_INT8 = 5.5


class Quantizer:
    """`windows` are the calibration tokens, [n_windows, n_tokens]; rtn needs none."""

    def __init__(
        self,
        source: Source,
        grid_of: Callable[[Part], GridName | None],
        method: str,
        windows: NDArray[np.int32] | None,
        scratch: Path,
        threads: int,
    ) -> None:
        self._source, self._method, self._stages = source, method, lower(source)
        self.n_stages = len(self._stages)
        self._grids = {
            tensor: make_grid(name)
            for part, tensor in source.matrices.items()
            if (name := grid_of(part))
        }
        self._can_fold = foldable_weights(source, self._grids.__contains__)
        self._head = source.plan.linears[-1]
        inner = [each for each in self._grids if source.part_of(each).layer is not None]
        n_bits = sum(each.n_weights * self._grids[each].bits for each in inner)
        self._int8 = n_bits <= _MOST_BITS_FOR_INT8 * sum(each.n_weights for each in inner)
        self._windows = np.empty((0, 1), np.int32) if windows is None else windows
        self._executor = ParallelExecutor(scratch, threads)

    def __enter__(self) -> Quantizer:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.close()

    @property
    def state_bytes(self) -> int:
        """The size of the largest state."""
        width = max(sum(buffer.width for buffer in stage.carried) for stage in self._stages)
        return len(_PATHS[self._method]) * 4 * self._windows.size * width

    @property
    def scratch_bytes(self) -> int:
        """The most that activations take on disk, if every buffer of a layer were kept twice."""

        def n_spilled(stage: Stage) -> int:
            read = {each for op in stage.operations if op.matrices() for each in op.buffers_read()}
            sizes = [4 * self._windows.size * buffer.width for buffer in read | stage.carried]
            return 2 * sum(size for size in sizes if size >= SPILL_BYTES)

        return len(_PATHS[self._method]) * max(map(n_spilled, self._stages))

    def run(self, stage: int, state: State, keep: Keep) -> State:
        """Do one stage, from the state that the one before returned. `keep` gets its results."""
        given = self._stages[stage - 1].carried if stage else ()
        paths = {
            name: Forward(
                self._executor,
                self._windows,
                {buffer: state[_key(name, buffer)] for buffer in given},
                int8=self._int8,
                runners_up=name == _PATHS[self._method][-1],
            )
            for name in _PATHS[self._method]
        }
        if stage == self.n_stages - 1:
            self._finish(paths, keep)
            return {}
        layer = stage - 1 if stage else None
        own = {each for each in self._grids if self._source.part_of(each).layer == layer}
        own -= set(self._head.matrices())
        if paths and stage == 0:
            next(iter(paths.values())).run(*self._stages[0])
            paths = dict.fromkeys(paths, next(iter(paths.values())))
        elif paths:
            own -= self._calibrate(FoldedLayer(self._stages[stage]), own, paths, keep)
        self._round_plainly(filter(own.__contains__, self._grids), keep)
        return {
            _key(name, buffer): values
            for name, path in paths.items()
            for buffer, values in path.buffers.items()
        }

    def _calibrate(
        self, layer: FoldedLayer, own: set[Tensor], paths: dict[str, Forward], keep: Keep
    ) -> set[Tensor]:
        """Quantize those of `own` that the layer multiplies, and return them."""
        ideals: dict[Tensor, Site] = {}
        done: set[Tensor] = set()
        lock = Lock()

        def quantize(site: Site) -> dict[Tensor, Rows]:
            solver = None
            decoded: dict[Tensor, Rows] = {}
            for tensor in filter(own.__contains__, site.tensors):
                change = layer.inputs.get(tensor)
                ideal = FloatSite(ideals[tensor], change) if tensor in ideals else None
                solver = solver or make_solver(self._method, self._executor, site, ideal)
                rows = partial(layer.rows, tensor)
                coded = solver.solve(Matrix(rows, tensor.shape[0], self._grids[tensor]))
                decoded[tensor] = partial(_decode_rows, coded)
                with lock:
                    keep(self._source.part_of(tensor), coded)
                    done.add(tensor)
            return decoded

        def observe(site: Site) -> dict[Tensor, Rows]:
            if site.weights is None:
                ideals.update(dict.fromkeys(site.tensors, site))
            elif "quantized" not in paths:  # All the experts' inputs would be too much to keep.
                quantize(site)
            return {}

        if "float" in paths:
            paths["float"].run(*layer.stage, observe)
            self._fold(layer, ideals)
            for part, vector in layer.changed_vectors(self._source).items():
                keep(part, vector)
        if "quantized" in paths:
            paths["quantized"].run(layer.operations(), layer.stage.carried, quantize)
        else:
            for site in dict.fromkeys(ideals.values()):
                quantize(site)
        return done

    def _fold(self, layer: FoldedLayer, ideals: dict[Tensor, Site]) -> None:
        for channels in find_channels(layer.stage, self._can_fold):
            first = channels.consumers[0]
            inputs, grid = ideals[first].inputs, self._grids[first]
            if self._method == "best":
                n_levels = fmean(2 ** self._grids[each].bits for each in channels.consumers)
                layer.fold(channels, scales.balance(channels, inputs, n_levels, self._executor))
            elif channels.can_scale:
                layer.fold(channels, scales.search(channels, inputs, grid, self._executor))

    def _finish(self, paths: dict[str, Forward], keep: Keep) -> None:
        (head,) = self._head.matrices()
        if head not in self._grids:
            return
        if not paths or self._grids[head].bits == 8:  # Calibration would gain nothing.
            self._round_plainly([head], keep)
            return
        for path in paths.values():
            path.run(*self._stages[-1])
        *ideal, site = (Site((head,), path.buffers[self._head.source]) for path in paths.values())
        part = self._source.part_of(head)
        # Refitting a tied head would change the embedding.
        refits = ideal and part.role == "head"
        solver = make_solver(
            self._method, self._executor, site, FloatSite(ideal[0], None) if refits else None
        )
        keep(part, solver.solve(self._unread(head)))

    def _round_plainly(self, tensors: Iterable[Tensor], keep: Keep) -> None:
        for tensor in tensors:
            keep(self._source.part_of(tensor), Solver(self._executor).solve(self._unread(tensor)))

    def _unread(self, tensor: Tensor) -> Matrix:
        return Matrix(partial(read_floats, tensor), tensor.shape[0], self._grids[tensor])


def make_solver(
    method: str, executor: ParallelExecutor, site: Site, ideal: FloatSite | None = None
) -> Solver:
    if method == "rtn":
        return Solver(executor)
    if method == "awq":
        return Clipping(executor, site, ideal.change.scales if ideal and ideal.change else None)
    return StaticFeedback(executor, site) if method == "gptq" else Refitting(executor, site, ideal)


def _key(path: str, buffer: Buffer) -> str:
    return path if buffer.name == "residual" else f"{path} {buffer.name} {buffer.width}"


def _decode_rows(coded: Coded, rows: slice) -> Floats:
    parameters = {name: values[rows] for name, values in coded.parameters.items()}
    return decode(Coded(coded.grid, coded.codes[rows], parameters))
