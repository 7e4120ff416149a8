"""The dispatches of StoreIndex and ChooseBlocks."""

from __future__ import annotations

from collections.abc import Sequence

from nybble.backends.gpu.attention import THREADS, bank_bindings, bank_shader
from nybble.backends.gpu.memory import ANY_ROWS, Dispatch, MemoryPlan, row_stride
from nybble.backends.gpu.pages import PAGE_BLOCKS, Bank
from nybble.backends.gpu.steps import INDEX_LAG, StepLayout
from nybble.backends.gpu.wgsl import shader, uniform
from nybble.models.operations import ChooseBlocks, StoreIndex

_MOST_SCORE_BYTES = 32 << 20  # A step whose rows' scores take more is chosen for in batches.
_ENOUGH_WORKGROUPS = 2048


def store_index(
    memory: MemoryPlan, layout: StepLayout, op: StoreIndex, banks: Sequence[Bank]
) -> list[Dispatch]:
    return [
        Dispatch(
            bank_shader(bank, "store_index"),
            (*bank_bindings(memory, layout, bank, op.key, op.rope, INDEX_LAG), bank.gpu_buffer),
            lambda n_rows: (n_rows, 1, 1),
        )
        for bank in banks
    ]


def choose_blocks(
    memory: MemoryPlan, layout: StepLayout, op: ChooseBlocks, banks: Sequence[Bank]
) -> list[Dispatch]:
    n_blocks = banks[-1].pages.stop * PAGE_BLOCKS
    room = min(_MOST_SCORE_BYTES, memory.capabilities.binding_bytes)
    batch_rows = max(1, min(memory.max_rows, room // (4 * n_blocks)))
    scores = memory.scratch("blocks' scores", 4 * batch_rows * n_blocks)

    def choose_from(first_row: int) -> list[Dispatch]:
        def choosing(n_rows: int) -> tuple[int, int, int]:
            return min(batch_rows, n_rows - first_row), 1, 1

        def scoring(n_rows: int) -> tuple[int, int, int]:
            n_own = choosing(n_rows)[0]
            return min(-(-n_blocks // THREADS), -(-_ENOUGH_WORKGROUPS // n_own)), n_own, 1

        choice = uniform(memory, first_row, op.out.width - 1, n_blocks, row_stride(op.out.width))
        row_counts, dispatches = ANY_ROWS[first_row:], []
        for bank in banks:
            common = bank_bindings(memory, layout, bank, op.query, op.rope)
            bindings = (*common, choice, bank.gpu_buffer, scores)
            dispatches.append(
                Dispatch(bank_shader(bank, "score_blocks"), bindings, scoring, row_counts)
            )
        bindings = (choice, memory.rows, scores, memory.buffer(op.out))
        return [
            *dispatches,
            Dispatch(shader("rows", "choose_blocks"), bindings, choosing, row_counts),
        ]

    return [each for first in range(0, memory.max_rows, batch_rows) for each in choose_from(first)]
