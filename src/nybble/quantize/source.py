"""A float model's weights, named by what they do instead of by where a file keeps them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nybble.checkpoints import Checkpoint, Tensor
from nybble.checkpoints.tensor import from_floats
from nybble.errors import UnsupportedError
from nybble.models import build_plan, describe
from nybble.models import operations as ops
from nybble.models.blocks.normalization import Normalization
from nybble.models.mtp import build_mtp_plan
from nybble.models.operations import Operation, Vector
from nybble.models.plan import Plan, live_buffers
from nybble.models.spec import Spec
from nybble.quantize.expert_scales import apply_expert_scales
from nybble.quantize.value_heads import tile_value_heads

# The formats of folders hold models that have only these operations.
_KNOWN_OPERATIONS = (
    ops.Embed,
    ops.Norm,
    ops.Linear,
    ops.StoreKV,
    ops.Attend,
    ops.Experts,
    ops.SelectOutputRows,
)
_SUBJECT = "In AWQ and GPTQ folders, the quantizer"
_FIX = "Write GGUF instead, or quantize it as it loads, for example with --quant int4."
_SHARD_WEIGHTS = 1 << 27


class Part(NamedTuple):
    """One matrix or vector. A fused matrix of the file is several parts.

    Matrices in a layer   query, key, value, attention_out, gate, up, down, router
    Matrices outside      embedding, positions, widen, narrow, and head unless it is tied
    Vectors               a matrix's role + ".bias", or a norm's + ".weight" or ".bias"
    Norms                 attention_norm, query_norm, key_norm, attention_out_norm, ffn_norm,
                          ffn_out_norm, and outside the layers final_norm

    Other operations bring roles of their own. One that a layer has again gets a number, as in
    "ffn_norm_2.weight". Those of the MTP layer lie outside the layers, and start with "mtp_".
    A weight that several operations share has the first one's Part.
    """

    layer: int | None
    role: str
    expert: int | None = None  # or the number of a head's own matrix, or of a table's shard


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    spec: Spec
    plan: Plan
    matrices: dict[Part, Tensor]  # [n_out, n_in], with rows in the order that the Plan reads
    vectors: dict[Part, Vector]  # as the Plan applies them, so with any norm's offset added
    mtp: tuple[Operation, ...] = ()  # those of the MTP layer

    def part_of(self, values: Tensor | Vector) -> Part:
        """For a weight of `plan` or `mtp`."""
        return self._parts[id(values)]

    @cached_property
    def _parts(self) -> dict[int, Part]:
        return {id(values): part for part, values in (self.matrices | self.vectors).items()}

    def operations(self, layer: int) -> tuple[Operation, ...]:
        """Layer -1 is what comes before the layers, and n_layers what comes after."""
        starts = (0, *self.plan.layer_starts, len(self.plan.operations))
        return self.plan.operations[starts[layer + 1] : starts[layer + 2]]


def read_source(checkpoint: Checkpoint) -> Source:
    """Reads no matrix. Raises what `describe` and `build_plan` do."""
    spec = describe(checkpoint)
    scaled = apply_expert_scales(spec, checkpoint)
    plan = build_plan(spec, scaled)  # This checks the tensors before any is reordered.
    tiled, reordered = tile_value_heads(spec, scaled)
    if tiled is not spec:
        plan = build_plan(tiled, reordered)
    plan = replace(plan, operations=tuple(map(_with_short_shards, plan.operations)))
    source = Source(checkpoint, spec, plan, {}, {}, _mtp_operations(spec, scaled, plan))
    seen: set[int] = set()
    _add(source, None, "", [*source.operations(-1), *source.operations(spec.n_layers)], seen)
    for layer in range(spec.n_layers):
        _add(source, layer, "", source.operations(layer), seen)
    _add(source, None, "mtp_", source.mtp, seen)
    return source


def _with_short_shards(operation: Operation) -> Operation:
    """A part is rounded whole, and a table may be larger than memory."""
    if not isinstance(operation, ops.EmbedNgrams | ops.EmbedStored):
        return operation
    step = max(1, _SHARD_WEIGHTS // operation.table[0].shape[1])
    shards = (
        whole.rows(start, min(start + step, whole.shape[0]))
        for whole in operation.table
        for start in range(0, whole.shape[0], step)
    )
    return replace(operation, table=tuple(shards))


def _mtp_operations(spec: Spec, checkpoint: Checkpoint, model: Plan) -> tuple[Operation, ...]:
    """Qwen4's folders have a matrix for each half of the layer's input, and GGUF one for both."""
    mtp = build_mtp_plan(spec, checkpoint, model, spec.default_context)
    match operations := mtp.plan.operations if mtp else ():
        case embed, norm, ops.HeadLinear() as first, ops.HeadLinear() as second, ops.Scale(), *rest:
            halves = [each.heads[0].to_float32() for each in (first, second)]
            joined = from_floats(first.heads[0].name, np.hstack(halves))
            return embed, norm, replace(first, heads=(joined,) * len(first.heads)), *rest
    return operations


def _add(
    source: Source, layer: int | None, prefix: str, operations: Iterable[Operation], seen: set[int]
) -> None:
    """Give a Part to each weight whose id is not yet in `seen`."""
    counts: Counter[tuple[str, int | None]] = Counter()
    for operation in operations:
        for role, values, expert in _numbered_weights(operation):
            if id(values) in seen:
                continue
            seen.add(id(values))
            counts[role, expert] += 1
            name, dot, kind = role.partition(".")
            number = f"_{counts[role, expert]}" if counts[role, expert] > 1 else ""
            name = name or type(operation).__name__.lower()
            part = Part(layer, f"{prefix}{name}{number}{dot}{kind}", expert)
            if isinstance(values, Tensor):
                source.matrices[part] = values
            else:
                source.vectors[part] = values


def _numbered_weights(operation: Operation) -> Iterator[tuple[str, Tensor | Vector, int | None]]:
    is_list = isinstance(operation, ops.HeadLinear | ops.EmbedNgrams | ops.EmbedStored)
    for index, weight in enumerate(operation.weights()):
        yield weight.role, weight.values, index if is_list else weight.expert


def stem_of(spec: Spec, part: Part) -> str:
    """The name under which `spec` reads a part, without ".weight" or ".bias"."""
    role = part.role.partition(".")[0]
    if part.layer is None:
        prefix, stems = "", spec.embedding.stems() | spec.head.stems()
    else:
        prefix, stems = spec.names.layer.format(part.layer), spec.layers[part.layer].stems()
    norm = norm_of(spec, part)
    return prefix + (norm.name if norm and norm.name else stems[role])


def norm_of(spec: Spec, part: Part) -> Normalization | None:
    """The norm that a part belongs to, if any."""
    owner = spec.head if part.layer is None else spec.layers[part.layer]
    return owner.norms().get(part.role.partition(".")[0])


def check_plain(source: Source) -> None:
    """Refuse all but attention, FFNs and simple experts, in layers that share nothing."""
    if source.spec.pooler:
        raise UnsupportedError(f"A model for {source.spec.purpose} can be written only as GGUF.")
    for operation in source.plan.operations:
        if not isinstance(operation, _KNOWN_OPERATIONS) or operation.rare_trait():
            raise operation.unsupported_by(_SUBJECT, _FIX)
        if isinstance(operation, ops.Experts) and (operation.shared or not operation.accumulate):
            raise _lacks("shared experts" if operation.shared else "experts before a further step")
    for index in range(source.spec.n_layers):
        operations = source.operations(index)
        parts = (source.part_of(each) for op in operations for each in op.matrices())
        if any(part.layer != index for part in parts):
            raise _lacks("layers that share their weights")
        written = {slot for operation in operations for slot in operation.slots_written()}
        if not all(written.issuperset(operation.slots_read()) for operation in operations):
            raise _lacks("layers that share keys and values")
        if len(live_buffers(operations)) != 1:
            raise _lacks("layers that pass on more than one residual stream")


def _lacks(what: str) -> UnsupportedError:
    return UnsupportedError(f"{_SUBJECT} does not support this model's {what}. {_FIX}")
