"""What a Projection does with its sums."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nybble.backends.gpu.activations import ACTIVATIONS, ACTIVATIONS_WGSL
from nybble.backends.gpu.memory import GpuBuffer, MemoryPlan, VectorPlace, row_stride
from nybble.checkpoints.tensor import Tensor
from nybble.models.operations import Projection, Vector

_VECTORS = ("bias", "gate_bias", "factors")
_ABSENT = 0xFFFFFFFF

FINISH_WGSL = f"""
const ABSENT = {_ABSENT}u;
struct Epilogue {{
  bias: u32,  // these three are places in `vectors`
  gate_bias: u32,
  factors: u32,
  activation: u32,
  has_gate: u32,
  rectified: u32,
  accumulate: u32,
  out_stride: u32,
  clip: f32,
  soft_cap: f32,
  threshold: f32,
  first_output: u32,
  gate_cap: f32,
  up_cap: f32,
  spare0: u32, spare1: u32,
}}

// `sums` are the weight's and the gate's. `output` counts on from one expert to the next.
fn finish(e: Epilogue, output: u32, sums: vec2f) -> f32 {{
  var y = sums.x + vector_or(e.bias, output, 0.0);
  let gate = sums.y + vector_or(e.gate_bias, output, 0.0);
  let activated = activate(e.activation, select(y, gate, e.has_gate != 0));
  if (e.rectified != 0) {{ y = relu(y); }}
  if (e.activation == {ACTIVATIONS.index("clamped_swiglu")}) {{ y = clip(y, SWIGLU_LIMIT) + 1; }}
  if (e.gate_cap > 0) {{
    y = soften(y, e.up_cap) * soften(gate, e.gate_cap) * sigmoid(gate);
  }} else {{
    y = select(activated, y * activated, e.has_gate != 0);
  }}
  if (e.clip > 0) {{ y = clip(y, e.clip); }}
  if (e.soft_cap > 0) {{ y = soften(y, e.soft_cap); }}
  return y * vector_or(e.factors, output, 1.0);
}}
"""
EPILOGUE_WGSL = ACTIVATIONS_WGSL + FINISH_WGSL


@dataclass(frozen=True)
class ExpertProjection(Projection):
    soft_caps: tuple[float, float] | None = None  # as in Experts
    stacked: tuple[Projection, ...] = ()  # the further experts of its job, which are like it


def vector_reader(has_vectors: bool) -> str:
    read = "if (start != ABSENT) { return vectors[start + output]; }" * has_vectors
    return f"fn vector_or(start: u32, output: u32, usual: f32) -> f32 {{ {read} return usual; }}\n"


def has_vectors(projection: Projection) -> bool:
    return any(getattr(projection, name) is not None for name in _VECTORS)


class Epilogues:
    """The epilogues of one dispatch, whose biases and factors share a binding."""

    def __init__(self) -> None:
        self._vectors: list[tuple[tuple[Tensor, str, range], Vector]] = []

    def add(
        self, projection: Projection, outputs: range, threshold: float = 0
    ) -> list[int | float]:
        """The fields of its struct Epilogue."""
        caps, stack = None, [projection]
        if isinstance(projection, ExpertProjection):
            caps, stack = projection.soft_caps, [projection, *projection.stacked]
        return [
            *(self._place(stack, name, outputs) for name in _VECTORS),
            ACTIVATIONS.index(projection.activation),
            projection.gate is not None,
            projection.rectified,
            projection.accumulate,
            row_stride(projection.out.width),
            float(projection.clip or 0),
            float(projection.soft_cap or 0),
            float(threshold),
            outputs.start,
            *map(float, caps or (0, 0)),
            *(0, 0),
        ]

    def bindings(self, memory: MemoryPlan) -> list[GpuBuffer]:
        if not self._vectors:
            return []
        names, vectors = zip(*self._vectors, strict=True)

        def make() -> GpuBuffer:
            gpu_buffer, start = memory.constant(np.concatenate(vectors, dtype=np.float32)), 0
            for (weight, name, outputs), vector in self._vectors:
                memory.vector_places[weight, name].append(VectorPlace(gpu_buffer, start, outputs))
                start += 4 * len(vector)
            return gpu_buffer

        # Layers that take turns in the same slots for experts then have one copy to overwrite.
        return [memory.shared((names, *(each.ctypes.data for each in vectors)), make)]

    def _place(self, stack: list[Projection], name: str, outputs: range) -> int:
        if getattr(stack[0], name) is None:
            return _ABSENT
        start = sum(len(vector) for _, vector in self._vectors)
        for each in stack:
            vector = getattr(each, name)[outputs.start : outputs.stop]
            self._vectors.append(((each.weight, name, outputs), vector))
        return start
