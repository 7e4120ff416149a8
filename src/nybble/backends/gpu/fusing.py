"""Having the shader that writes a buffer also round it for the products that read it.

Besides the host's time, each dispatch costs a card some microseconds in which it reads no weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, Shader
from nybble.backends.gpu.wgsl import shader
from nybble.models.operations import Buffer, Operation

_NO_ROUNDING = """
const ROUNDS = false;
fn round_quad(thread: u32, quad: u32, x: vec4f, is_live: bool) {}
"""


@dataclass(frozen=True, kw_only=True)
class Rounding(Dispatch):
    """It only rounds all of `source`, in its own order. No other values go to `rounded`."""

    source: GpuBuffer
    rounded: GpuBuffer


@dataclass(frozen=True, kw_only=True)
class Writer(Dispatch):
    """It writes whole groups of `out`, and the dispatch that `fused` gives can round them too."""

    out: GpuBuffer
    fused: Callable[[], Dispatch]


def offer_rounding(
    memory: MemoryPlan,
    dispatch: Dispatch,
    out: GpuBuffer | None,
    fused: Callable[[], Dispatch] | None = None,
) -> Dispatch:
    """Complete a shader that passes what it writes to shaders/round.wgsl's `round_quad`.

    Unless a product wants `out` rounded, that function does nothing and the constant ROUNDS is
    false. `fused` gives another form of the dispatch for when one does. None is never rounded.
    """
    code = _without_rounding(dispatch.shader)
    n_bound = sum(not each.is_uniform for each in dispatch.bindings)
    if out is None or n_bound >= memory.capabilities.storage_bindings:
        return replace(dispatch, shader=code)
    fields = code, dispatch.bindings, dispatch.workgroups, dispatch.row_counts
    return Writer(*fields, out=out, fused=fused or (lambda: dispatch))


def with_rounding(dispatch: Dispatch, rounded: GpuBuffer) -> Dispatch:
    code = _with_rounding(dispatch.shader, len(dispatch.bindings))
    return replace(dispatch, shader=code, bindings=(*dispatch.bindings, rounded))


def fuse_rounding(
    memory: MemoryPlan, operations: Sequence[Operation], dispatches: Sequence[list[Dispatch]]
) -> list[list[Dispatch]]:
    """A fused Rounding stays in the list, for a piece of a step that begins after its writer."""
    changes: dict[int, list[Dispatch]] = {}  # by the dispatch's id
    last_writes: dict[GpuBuffer, int] = {}
    for index, (op, own) in enumerate(zip(operations, dispatches, strict=True)):
        for place, rounding in enumerate(own):
            if not isinstance(rounding, Rounding):
                continue
            origin, users = index, _binding(own[:place], rounding.source)
            if not users and rounding.source in last_writes:
                origin = last_writes[rounding.source]
                users = _binding(dispatches[origin], rounding.source)
            if writers := _find_writers(users, rounding.source):
                for writer in writers:
                    changes[id(writer)] = [with_rounding(writer.fused(), rounding.rounded)]
                covered = writers[0].row_counts
                changes[id(rounding)] = [
                    replace(rounding, row_counts=covered, done_by=origin),
                    replace(rounding, row_counts=range(covered.stop, rounding.row_counts.stop)),
                ]
        last_writes |= {memory.buffer(x): index for x in op.writes() if isinstance(x, Buffer)}
    return [
        [new for old in own for new in changes.get(id(old), [old]) if new.row_counts]
        for own in dispatches
    ]


def _binding(dispatches: Sequence[Dispatch], gpu_buffer: GpuBuffer) -> list[Dispatch]:
    return [each for each in dispatches if gpu_buffer in each.bindings]


def _find_writers(users: Sequence[Dispatch], out: GpuBuffer) -> list[Writer]:
    """The Writers of `out`, if with 1 to some number of rows nothing else touches it."""
    writers = [each for each in users if isinstance(each, Writer) and each.out is out]
    if len({each.row_counts for each in writers}) != 1 or writers[0].row_counts.start != 1:
        return []
    n_running = sum(each.row_counts.start in writers[0].row_counts for each in users)
    return writers if n_running == len(writers) else []


@cache
def _without_rounding(code: Shader) -> Shader:
    return Shader(code.label, code.source + _NO_ROUNDING)


@cache
def _with_rounding(code: Shader, binding: int) -> Shader:
    variable = f"\n@group(0) @binding({binding}) var<storage, read_write> rounded: array<u32>;\n"
    label = code.label if code.label == "round" else f"{code.label} and round"
    return Shader(label, code.source + variable + shader("round", ROUNDS=True).source)
