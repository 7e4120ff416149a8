"""The dispatches of the operations that gate, scale or mix the values of each row."""

from __future__ import annotations

from nybble.backends.gpu.activations import ACTIVATIONS
from nybble.backends.gpu.fusing import offer_rounding
from nybble.backends.gpu.kernel import Argument, Raw, bind
from nybble.backends.gpu.memory import Dispatch, MemoryPlan, Shader
from nybble.backends.gpu.wgsl import reduction, shader
from nybble.models import operations as ops

_THREADS = 64
_MANY_THREADS = 256
_BLOCKS_AT_ONCE = 4  # in shaders/mix_blocks.wgsl


def compile_scaling(memory: MemoryPlan, op: ops.Operation) -> list[Dispatch] | None:
    """None if the operation is of another kind."""
    match op:
        case ops.Gate():
            return _by_value(
                memory,
                op,
                "let y = source(row, i) * activate(op.activation, gate(row, i / op.run));",
                out=op.out,
                source=op.source,
                gate=op.gate,
                activation=ACTIVATIONS.index(op.activation),
                run=op.out.width // op.gate.width,
            )
        case ops.Scale():
            return _by_value(
                memory,
                op,
                "let y = op.factor * source(row, op.first + i) + before(row, i);",
                out=op.out,
                source=op.source,
                before=op.out if op.accumulate else None,
                factor=float(op.factor),
                first=op.first,
            )
        case ops.Clamp():
            return _by_value(
                memory,
                op,
                "let y = cut_off(-cut_off(-source(row, i), -op.least), op.most);",
                out=op.out,
                source=op.source,
                least=float(op.least),
                most=float(op.most),
            )
        case ops.ScaleByPosition():
            return _by_value(
                memory,
                op,
                "let n_periods = f32(rows.each[row].position / op.period);"
                "let y = out(row, i) * (1 + op.strength * log(1 + n_periods));",
                out=op.buffer,
                rows=Raw(memory.rows, "Rows"),
                strength=float(op.strength),
                period=op.period,
            )
        case ops.BlendMessage():
            return _by_value(
                memory,
                op,
                "let kept = (1 - forget(row, i)) * pair(row, i);"
                "let y = kept + gain(row, i) * pair(row, op.width + i);",
                out=op.out,
                pair=op.pair,
                forget=op.forget,
                gain=op.gain,
            )
        case ops.MixStreams():
            return _by_value(
                memory,
                op,
                "var y = 0.0;"
                "for (var at = i; at < op.end; at += op.width) {"
                "  y += source(row, at) * sigmoid(gates(row, at));"
                "}",
                out=op.out,
                source=op.source,
                gates=op.gates,
                end=op.source.width,
            )
        case ops.WriteStreams():  # Without gates, 2 sigmoid(0) is 1.
            return _by_value(
                memory,
                op,
                "let weight = 2 * sigmoid(gates(row, i / op.run));"
                "let y = before(row, i) + weight * source(row, i % op.run);",
                out=op.out,
                source=op.source,
                gates=op.gates,
                before=op.out if op.gates else None,
                run=op.source.width,
            )
        case ops.GateByKeys():
            width = op.value.width
            arguments: dict[str, Argument] = {"out": op.out, "value": op.value}
            arguments |= {"queries": op.queries, "keys": op.keys}
            return [_by_run(memory, "gate_by_keys", width, op.out.width // width, arguments)]
        case ops.ClipHeads():
            return [_clip_heads(memory, op)]
        case ops.MixBlocks():
            return _mix_blocks(memory, op)
    return None


def _by_value(
    memory: MemoryPlan, op: ops.Operation, statements: str, out: ops.Buffer, **arguments: Argument
) -> list[Dispatch]:
    """The statements compute y, the value of `out` in this row and column i."""
    code = shader("rows", "by_value", THREADS=_THREADS, LANES=4)
    formula = f"fn compute(row: u32, i: u32) -> f32 {{ {statements} return y; }}\n"
    dispatch = bind(
        memory,
        Shader(op.label, formula + code.source),
        lambda n_rows: (-(-out.width // (4 * _THREADS)), n_rows, 1),
        {"out": out, "width": out.width, **arguments},
    )
    return [offer_rounding(memory, dispatch, memory.buffer(out))]


def _by_run(
    memory: MemoryPlan, name: str, width: int, n_runs: int, arguments: dict[str, Argument]
) -> Dispatch:
    """A workgroup takes one run of `width` values in one row."""
    is_wide = width > 2 * _MANY_THREADS and memory.capabilities.workgroup_threads >= _MANY_THREADS
    code = shader("rows", reduction(memory), name, THREADS=_MANY_THREADS if is_wide else _THREADS)
    return bind(memory, code, lambda n_rows: (n_runs, n_rows, 1), {"width": width, **arguments})


def _clip_heads(memory: MemoryPlan, op: ops.ClipHeads) -> Dispatch:
    arguments: dict[str, Argument] = {
        "out": op.buffer,
        "rows": Raw(memory.rows, "Rows"),
        "scales": op.scales,
        "has_scales": op.scales is not None,
        "limit": float(op.limit),
        "log_strength": float(op.log_strength),
        "log_floor": float(op.log_floor),
    }
    return _by_run(memory, "clip_heads", op.head_size, op.buffer.width // op.head_size, arguments)


def _mix_blocks(memory: MemoryPlan, op: ops.MixBlocks) -> list[Dispatch]:
    """A shader binds only a few blocks, so the softmax runs on from one dispatch to the next."""
    totals = memory.scratch("blocks' totals", 2 * 4 * memory.max_rows)
    dispatches = []
    for turn, start in enumerate(range(0, len(op.blocks), _BLOCKS_AT_ONCE)):
        blocks = op.blocks[start : start + _BLOCKS_AT_ONCE]
        arguments: dict[str, Argument] = {
            "out": op.out,
            "query": op.query,
            "totals": Raw(totals, is_written=True),
            "first": op.first,
            "epsilon": float(op.epsilon),
            "turn": turn,
            "n_blocks": len(blocks),
        }
        arguments |= {f"block{i}": each for i, each in enumerate(blocks)}
        arguments |= {f"block{i}": None for i in range(len(blocks), _BLOCKS_AT_ONCE)}
        dispatches.append(_by_run(memory, "mix_blocks", len(op.query), 1, arguments))
    return dispatches
