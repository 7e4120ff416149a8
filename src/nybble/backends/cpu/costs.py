"""What one token costs, counted from a Plan without loading it."""

from __future__ import annotations

from dataclasses import dataclass

from nybble.backends.cpu.backend import kv_bytes_per_token
from nybble.backends.cpu.layouts import choose_storage
from nybble.models.plan import Attend, Experts, KeepWanted, Linear, Plan


@dataclass(frozen=True)
class Costs:
    """An operation is a multiplication or an addition."""

    weight_bytes: int  # that a step reads
    decode_operations: int  # in the matrices, for a token whose logits are wanted
    prefill_operations: int  # for one whose logits are not
    kv_bytes: int  # read for each earlier position
    attention_operations: int  # in float32, for each earlier position


def count_costs(plan: Plan, quant: str, kv: str = "float16") -> Costs:
    storages = choose_storage(plan, quant)
    n_bytes = n_operations = n_prefill_operations = n_attention_operations = 0
    for operation in plan.operations:
        if isinstance(operation, Linear):
            for projection in operation.projections:
                for tensor in filter(None, (projection.weight, projection.gate)):
                    n_bytes += storages[tensor].n_bytes
                    n_operations += 2 * tensor.n_weights
        elif isinstance(operation, Experts):
            for expert in operation.experts[: operation.n_chosen]:
                for tensor in (expert.gate, expert.up, expert.down):
                    n_bytes += storages[tensor].n_bytes
                    n_operations += 2 * tensor.n_weights
        elif isinstance(operation, Attend):
            n_attention_operations += 4 * operation.n_heads * operation.slot.head_size
        elif isinstance(operation, KeepWanted):
            n_prefill_operations = n_operations
    return Costs(
        n_bytes,
        n_operations,
        n_prefill_operations,
        kv_bytes_per_token(plan, kv),
        n_attention_operations,
    )
