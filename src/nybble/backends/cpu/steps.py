"""How many tokens a step takes on the CPU, and what memory that costs."""

from __future__ import annotations

from nybble import _core
from nybble.backends.base import USUAL_STEP_TOKENS
from nybble.models.operations import Experts
from nybble.models.plan import Plan

# With this many tokens, reading and unpacking a matrix take a few percent of its product's time.
_TOKENS_PER_EXPERT = 128
_MOST_RESIDENT_TOKENS = 2048
_FLOAT_BYTES = 4
_ROUNDED_BYTES = 2  # for an input in 8 bits, with its share of the scales and sums


def step_tokens(plan: Plan, is_streaming: bool = False) -> int:
    """Dense matrices gain nothing from long steps, but an expert sees only a share of a step.

    Streamed experts are read again in every step, so their steps are as long as can be.
    """
    if plan.is_encoder and plan.max_rows:
        return plan.max_rows
    if is_streaming:
        return _core.MAX_STEP_TOKENS
    n_wanted = max(
        (_TOKENS_PER_EXPERT * len(op.experts) // op.n_chosen for op in _mixtures(plan)), default=0
    )
    n_steps = max(1, -(-n_wanted // USUAL_STEP_TOKENS))
    return max(min(n_steps * USUAL_STEP_TOKENS, _MOST_RESIDENT_TOKENS), plan.max_rows or 0)


def working_bytes(plan: Plan, n_tokens: int) -> int:
    """About what a step of `n_tokens` takes for its buffers, rounded inputs and experts' tables."""
    buffers = {buffer for op in plan.operations for buffer in op.buffers_written()} - {plan.logits}
    widths = [buffer.width for buffer in buffers]
    n_bytes = n_tokens * (_FLOAT_BYTES * sum(widths) + _ROUNDED_BYTES * max(widths, default=0))
    return n_bytes + max((_table_bytes(op, n_tokens) for op in _mixtures(plan)), default=0)


def _mixtures(plan: Plan) -> list[Experts]:
    return [op for op in plan.operations if isinstance(op, Experts)]


def _table_bytes(op: Experts, n_tokens: int) -> int:
    batches = [(op.experts[0], min(n_tokens * op.n_chosen, _core.MOST_EXPERT_ROWS))]
    if op.shared:
        batches.append((op.shared, n_tokens))
    return sum(
        n_rows * (_FLOAT_BYTES + _ROUNDED_BYTES) * sum(expert.down.shape)
        for expert, n_rows in batches
    )
