"""The core's own operations, run on arrays by the executor's threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.base import NO_STATE, Chunk
from nybble.backends.cpu.layouts import Storage
from nybble.backends.cpu.program import translate
from nybble.backends.cpu.weights import PackedWeights
from nybble.checkpoints import Tensor
from nybble.errors import CheckpointError
from nybble.models.operations import Buffer, Linear, Operation, Projection
from nybble.models.plan import Plan
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.grids.kinds import Floats

Rows = Callable[[slice], Floats]

_STEP_TOKENS = 512
_PIECE_WEIGHTS = 1 << 19  # A piece of a matrix then stays in the cache while it is prepared.
_NO_LOGITS = Buffer("no logits", 1)


class Packed(NamedTuple):
    matrix: _core.Matrix
    memory: NDArray[np.uint8]


def pack(tensor: Tensor, rows: Rows, executor: ParallelExecutor, *, int8: bool) -> Packed:
    """`rows` gives the weights, which have the tensor's shape."""
    n_out, n_in = tensor.shape
    storage = Storage(_core.Layout.FLAT8 if int8 else _core.Layout.F32, n_out, n_in)
    memory = _core.allocate(storage.n_bytes)
    matrix = _core.Matrix(*storage.shape, memory)

    def fill(piece: slice) -> None:
        values = np.ascontiguousarray(rows(piece), np.float32).view(np.uint8)
        if not executor.workers.repack(matrix, piece.start, "F32", values):
            raise CheckpointError(
                f"Tensor {tensor.name!r} holds a weight above 65504. Download the model again."
            )

    executor.run(fill, n_out, piece_rows(n_in))
    return Packed(matrix, memory)


def piece_rows(n_in: int) -> int:
    return _core.STRIP_ROWS * max(1, _PIECE_WEIGHTS // (n_in * _core.STRIP_ROWS))


class Program:
    """Some operations with their matrices. Each thread that runs them has its own buffers."""

    def __init__(
        self,
        operations: Sequence[Operation],
        packed: Mapping[Tensor, Packed],
        n_tokens: int,  # in the longest sequence
        executor: ParallelExecutor,
        *,
        int8: bool,
    ) -> None:
        self._step_tokens = min(n_tokens, _STEP_TOKENS)
        self._plan = Plan(tuple(operations), _NO_LOGITS)
        self._n_pages = -(-n_tokens // _core.PAGE_TOKENS)
        self._executor, self._own = executor, threading.local()
        matrices = {tensor: each.matrix for tensor, each in packed.items()}
        self._weights = PackedWeights(list(packed.values()), matrices, {})
        self._program, self._indices = translate(
            self._plan,
            self._weights,
            activations="int8" if int8 else "float",
            kv="float16",
            integer_attention=int8,
            max_rows=self._step_tokens,
        )

    def run(
        self, tokens: list[int], inputs: Mapping[Buffer, Floats], outputs: Mapping[Buffer, Floats]
    ) -> None:
        """Fill `outputs` for one sequence, from its start."""
        model, tables, states = self._model()
        state = NO_STATE
        for turn, start in enumerate(range(0, len(tokens), self._step_tokens)):
            rows, next_state = slice(start, start + self._step_tokens), states[turn % 2]
            model.begin(
                [Chunk(tokens[rows], start, tables, 0, state=state, next_state=next_state)], None
            )
            for buffer, values in inputs.items():
                model.rows(self._indices[buffer])[:] = values[rows]
            model.run(0, len(self._plan.operations), bool)
            for buffer, values in outputs.items():
                values[rows] = model.rows(self._indices[buffer])
            state = next_state

    def _model(self) -> tuple[_core.Model, list[list[int]], list[int]]:
        plan, own = self._plan, self._own
        if not hasattr(own, "model"):
            own.model = model = _core.Model(self._executor.workers, self._program, self._weights)
            own.tables = [
                [model.allocate_page(group) for _ in range(self._n_pages)]
                for group in range(len(plan.cache_groups))
            ]
            own.states = [
                model.allocate_state() if plan.recurrent_slots else NO_STATE for _ in range(2)
            ]
        return own.model, own.tables, own.states


def multiplier(
    shape: tuple[int, int], rows: Rows, n_tokens: int, executor: ParallelExecutor
) -> Callable[[Floats], Floats]:
    """A function for x @ weights.T in 8 bits, which takes `n_tokens` rows of x at a time."""
    tensor = Tensor("calibration's own", "F32", shape, np.empty(0, np.uint8), lambda: None)
    out, source = Buffer("product", tensor.shape[0]), Buffer("factor", tensor.shape[1])
    packed = {tensor: pack(tensor, rows, executor, int8=True)}
    linear = Linear(source, (Projection(tensor, out),))
    program = Program([linear], packed, n_tokens, executor, int8=True)

    def multiply(x: Floats) -> Floats:
        product = np.empty((len(x), out.width), np.float32)
        program.run([0] * len(x), {source: x}, {out: product})
        return product

    return multiply
