"""The dispatches of the operations that carry a state along a sequence."""

from __future__ import annotations

from functools import partial

import numpy as np

from nybble.backends.gpu.activations import ACTIVATIONS
from nybble.backends.gpu.kernel import Argument, Raw, bind
from nybble.backends.gpu.memory import Dispatch, MemoryPlan
from nybble.backends.gpu.products.traits import divide_up
from nybble.backends.gpu.states import LOGGED_ROWS, StatePool
from nybble.backends.gpu.wgsl import shader
from nybble.errors import UnsupportedError
from nybble.models.operations import Convolve, DeltaRule, SelectiveScan

_CHANNELS = 64  # in a workgroup of a convolution
_SLICE_ROWS = 16  # of a head's matrix, which a thread keeps of one column
_MOST_COLUMNS, _MOST_THREADS = 32, 256
_MOST_STAGED_TOKENS, _STAGED_SLICES = 8, 64  # The queries and keys then take 8 KB.
# A grid cannot depend on the number of chunks, so each layer of it takes every so-manieth chunk.
_MOST_LAYERS = 8


def convolve(memory: MemoryPlan, states: StatePool, op: Convolve) -> list[Dispatch]:
    (n_kept, width), n_taps = op.slot.shape, len(op.taps)
    n_heads = op.tap_offsets.width // n_taps if op.tap_offsets else 1
    logged, n_workgroups = states.add_log(width), divide_up(width, _CHANNELS)
    common: dict[str, Argument] = {
        "runs": Raw(states.runs, "Runs"),
        "states": Raw(states.add_slot(n_kept * width), is_written=True),
        "logged": Raw(logged, is_written=True),
        "width": width,
        "n_taps": n_taps,
        "dilation": op.dilation,
    }
    replay = shader("runs", "history", "replay_convolution", THREADS=_CHANNELS)
    states.replays.append(bind(memory, replay, lambda _: (n_workgroups, 1, 1), common))
    arguments = common | {
        "out": op.out,
        "source": op.source,
        "taps": op.taps,
        "bias": op.bias,
        "tap_offsets": op.tap_offsets,
        "head_size": width // n_heads,
        "activation": ACTIVATIONS.index(op.activation),
    }
    code = shader("runs", "history", "convolve", THREADS=_CHANNELS, LOGGED_ROWS=LOGGED_ROWS)
    return [bind(memory, code, lambda n_rows: (n_workgroups, n_rows, 1), arguments)]


def delta_rule(memory: MemoryPlan, states: StatePool, op: DeltaRule) -> list[Dispatch]:
    arguments: dict[str, Argument] = {
        "source": op.qkv,
        "steps": op.alpha,
        "by_head": np.concatenate([op.alpha_bias, op.decay]),
        "beta": op.beta,
        "n_key_heads": op.n_key_heads,
        "is_tiled": op.tiled,
        "epsilon": float(op.epsilon),
    }
    return [_recur(memory, states, op, "delta_rule", arguments)]


def selective_scan(memory: MemoryPlan, states: StatePool, op: SelectiveScan) -> list[Dispatch]:
    arguments: dict[str, Argument] = {
        "source": op.xbc,
        "steps": op.steps,
        "by_head": np.concatenate([op.step_bias, op.decay]),
        "skip": op.skip,
        "n_groups": op.n_groups,
    }
    return [_recur(memory, states, op, "selective_scan", arguments)]


def _recur(
    memory: MemoryPlan,
    states: StatePool,
    op: DeltaRule | SelectiveScan,
    name: str,
    arguments: dict[str, Argument],
) -> Dispatch:
    n_heads, key_size, value_size = op.slot.shape
    n_slices = divide_up(key_size, _SLICE_ROWS)
    if n_slices > _STAGED_SLICES:
        raise UnsupportedError(
            f"The model's recurrent heads have {key_size:,} rows, but the GPU back end takes at "
            f'most {_STAGED_SLICES * _SLICE_ROWS:,}. Use device="cpu".'
        )
    most_threads = min(_MOST_THREADS, memory.capabilities.workgroup_threads)
    n_columns = min(_MOST_COLUMNS, most_threads // n_slices, value_size)
    n_tiles = divide_up(value_size, n_columns)
    slot = states.add_slot(n_heads * n_tiles * n_columns * n_slices * _SLICE_ROWS)
    logged = states.add_log(n_heads * (n_slices * _SLICE_ROWS + 1 + n_tiles * n_columns))
    common: dict[str, Argument] = {
        "runs": Raw(states.runs, "Runs"),
        "states": Raw(slot, "array<vec4f>", is_written=True),
        "logged": Raw(logged, is_written=True),
        "n_heads": n_heads,
        "n_tiles": n_tiles,
    }
    tiled = partial(shader, "runs", "matrix_state", SLICES=n_slices, COLUMNS=n_columns)
    replay = bind(memory, tiled("replay_recurrence"), lambda _: (n_tiles, n_heads, 1), common)
    states.replays.append(replay)
    n_staged = min(_MOST_STAGED_TOKENS, _STAGED_SLICES // n_slices)
    code = tiled("recurrence", name, TOKENS=n_staged, LOGGED_ROWS=LOGGED_ROWS)
    arguments |= common | {"out": op.out, "key_size": key_size, "value_size": value_size}
    return bind(
        memory, code, lambda n_rows: (n_tiles, n_heads, min(n_rows, _MOST_LAYERS)), arguments
    )
