"""The Hadamard transform of a matrix's inputs, and its inverse for a table's rows."""

from __future__ import annotations

from functools import partial

from nybble.backends.gpu.kernel import Argument, Raw, bind
from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, Shader
from nybble.backends.gpu.products.traits import divide_up
from nybble.backends.gpu.wgsl import shader
from nybble.checkpoints.tensor import Hadamard
from nybble.errors import UnsupportedError

_LEAST_SPAN = 256  # values in a workgroup


def transform(
    memory: MemoryPlan,
    hadamard: Hadamard,
    source: GpuBuffer,
    out: GpuBuffer,
    rows_per_token: int = 1,
) -> Dispatch:
    """It is the inverse if `out` is `source`. The rows have no padding."""
    width, limits = len(hadamard.factors), memory.capabilities
    if 4 * hadamard.size > limits.workgroup_bytes:
        raise UnsupportedError(
            f"The model's Hadamard transform mixes {hadamard.size:,} values, but this GPU takes at "
            f'most {limits.workgroup_bytes // 4:,}. Use device="cpu".'
        )
    factors = memory.shared(hadamard, partial(memory.constant, hadamard.factors))
    arguments: dict[str, Argument] = {
        "width": width,
        "size": hadamard.size,
        "rows_per_token": rows_per_token,
        "is_inverse": out is source,
        "factors": Raw(factors),
        "out": Raw(out, is_written=True),
    }
    fetched = "out[row + i]"
    if out is not source:
        arguments["source"], fetched = Raw(source), "source[row + i]"
        if hadamard.order is not None:
            order = memory.shared((hadamard, "order"), partial(memory.constant, hadamard.order))
            arguments["order"], fetched = Raw(order, "array<u32>"), "source[row + order[i]]"
    span = max(hadamard.size, _LEAST_SPAN)
    code = shader("hadamard", SPAN=span, THREADS=min(span // 2, limits.workgroup_threads, 256))
    fetch = f"fn fetch(row: u32, i: u32) -> f32 {{ return {fetched}; }}\n"
    return bind(
        memory,
        Shader(code.label, fetch + code.source),
        lambda n_rows: (divide_up(width, span), n_rows, rows_per_token),
        arguments,
    )
