"""The dispatches of Norm and SelectOutputRows."""

from __future__ import annotations

import numpy as np

from nybble.backends.gpu.fusing import offer_rounding
from nybble.backends.gpu.memory import Dispatch, MemoryPlan, row_stride
from nybble.backends.gpu.wgsl import reduction, shader, uniform
from nybble.models.operations import Buffer, Norm, SelectOutputRows

_FEW_THREADS, _MANY_THREADS = 64, 256


def norm(memory: MemoryPlan, op: Norm) -> list[Dispatch]:
    width, has_bias = len(op.weight) // op.n_groups, op.bias is not None
    is_wide = width > 512 and memory.capabilities.workgroup_threads >= _MANY_THREADS
    stride, is_centred = row_stride(op.out.width), op.kind == "layer"
    bindings = [
        uniform(
            memory,
            width,
            op.n_groups,
            stride,
            is_centred,
            has_bias,
            op.accumulate,
            float(op.epsilon),
        ),
        memory.constant(op.weight if op.bias is None else np.concatenate([op.weight, op.bias])),
        memory.buffer(op.out),
    ]
    if op.source != op.out:
        bindings.append(memory.buffer(op.source))
    n_threads = _MANY_THREADS if is_wide else _FEW_THREADS
    code = shader(
        reduction(memory),
        "norm_in_place" if op.source == op.out else "norm_apart",
        "norm",
        THREADS=n_threads,
        QUADS=-(-width // (4 * n_threads)),
    )
    n_runs = op.out.width // width
    dispatch = Dispatch(code, tuple(bindings), lambda n_rows: (n_runs, n_rows, 1))
    return [offer_rounding(memory, dispatch, None if width % 32 else memory.buffer(op.out))]


def select_rows(memory: MemoryPlan, op: SelectOutputRows) -> list[Dispatch]:
    """Move the wanted rows to the top. The caller has already set `memory.rows` to them."""

    def keep(buffer: Buffer) -> Dispatch:
        stride = row_stride(buffer.width)
        return Dispatch(
            shader("rows", "select_rows", THREADS=_FEW_THREADS),
            (uniform(memory, stride), memory.rows, memory.buffer(buffer)),
            lambda _: (-(-stride // _FEW_THREADS), 1, 1),
        )

    return [keep(buffer) for buffer in dict.fromkeys(op.buffers)]
