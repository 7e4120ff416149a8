"""Products with matrices whose rows are inputs. The row of an input that is zero is not read."""

from __future__ import annotations

from functools import cache

from nybble._core import Layout
from nybble.backends.gpu.memory import Dispatch, MemoryPlan, Shader, row_stride
from nybble.backends.gpu.products.binding import GRID_WGSL, THREADS, grid
from nybble.backends.gpu.products.epilogue import EPILOGUE_WGSL, Epilogues, vector_reader
from nybble.backends.gpu.products.matrices import cut_matrix
from nybble.backends.gpu.products.reading import READING_WGSL, reader
from nybble.backends.gpu.products.traits import GROUP, divide_up
from nybble.backends.gpu.wgsl import declare, uniform
from nybble.models.operations import Buffer, Projection

_LEAST_SUBGROUP = 4  # WebGPU promises this

# A workgroup takes one group of outputs for one token, and its threads share out the inputs. The
# parts of a cut matrix pass their sums on through `carried`.
_MAIN = """
struct Job {{
  weight: Matrix,
  epilogue: Epilogue,
  start: u32,
  stop: u32,
  n_inputs: u32,
  n_outputs: u32,
}}
var<workgroup> partial: array<Floats, THREADS>;

@compute @workgroup_size({n_threads})
fn main(place: Place{builtins}) {{
  let index = count_off(place.workgroup, place.grid);
  let token = index % rows.count;
  let group = index / rows.count;
  if (group >= job.weight.n_groups) {{ return; }}
  var sums = Floats();
  for (var input = job.start + place.thread; input < job.stop; input += {n_threads}) {{
    let x = source[token * job.weight.input_stride + input];
    if (x != 0) {{
      let weights = read_weight(job.weight, input - job.start, group);
      {add}
    }}
  }}
  {share}
  workgroupBarrier();
  let output = group * 32 + place.thread;
  if (place.thread >= 32 || output >= job.n_outputs) {{ return; }}
  var sum = 0.0;
  for (var i = 0u; i < n_shares; i++) {{ sum += partial[i][place.thread / 4][place.thread % 4]; }}
  let at = token * job.epilogue.out_stride + output;
  {carry}
  var y = finish(job.epilogue, output, vec2f(sum, 0));
  if (job.epilogue.accumulate != 0) {{ y += out[at]; }}
  out[at] = y;
}}
"""
_CARRY = """if (job.start > 0) { sum += carried[at]; }
  if (job.stop < job.n_inputs) { carried[at] = sum; return; }"""
_SUBGROUP_BUILTINS = """, @builtin(subgroup_id) subgroup: u32,
        @builtin(num_subgroups) n_shares: u32, @builtin(subgroup_invocation_id) lane: u32"""


def project_transposed(
    memory: MemoryPlan, source: Buffer, projection: Projection
) -> list[Dispatch]:
    assert projection.gate is None
    parts, width = cut_matrix(memory, projection.weight), projection.out.width
    assert parts[0].storage.order is None
    epilogues = Epilogues()
    epilogue = epilogues.add(projection, range(width))
    vectors = epilogues.bindings(memory)
    shared = [memory.rows, memory.buffer(source), memory.buffer(projection.out), *vectors]
    if len(parts) > 1:
        shared.append(memory.scratch("carried sums", 4 * memory.max_rows * row_stride(width)))
    limits = memory.capabilities
    n_threads = min(limits.workgroup_threads, THREADS * _LEAST_SUBGROUP)
    layout = parts[0].storage.layout
    shader = _shader(layout, n_threads * limits.has_subgroups, bool(vectors), len(parts) > 1)
    workgroups = grid(memory, lambda n_rows: n_rows * divide_up(width, GROUP))
    dispatches = []
    for part in parts:
        matrix = part.fields(part.rows.start, row_stride(source.width))
        job = [*matrix, *epilogue, part.rows.start, part.rows.stop, source.width, width]
        dispatches.append(
            Dispatch(shader, (uniform(memory, *job), part.gpu_buffer, *shared), workgroups)
        )
    return dispatches


@cache
def _shader(layout: Layout, subgroup_threads: int, has_vectors: bool, is_cut: bool) -> Shader:
    """`subgroup_threads` is the workgroup's size if it can sum by subgroups, or else 0."""
    variables = declare(
        "<uniform> job: Job",
        "<storage> weight: array<u32>",
        "<storage> rows: Rows",
        "<storage> source: array<f32>",
        "<storage, read_write> out: array<f32>",
        *["<storage> vectors: array<f32>"] * has_vectors,
        *["<storage, read_write> carried: array<f32>"] * is_cut,
    )
    share = "partial[place.thread] = sums;\n  let n_shares = THREADS;"
    if subgroup_threads:
        share = "".join(f"sums[{i}] = subgroupAdd(sums[{i}]);\n  " for i in range(8))
        share += "if (lane == 0) { partial[subgroup] = sums; }"
    main = _MAIN.format(
        n_threads=subgroup_threads or THREADS,
        builtins=_SUBGROUP_BUILTINS if subgroup_threads else "",
        add=" ".join(f"sums[{i}] += x * weights[{i}];" for i in range(8)),
        share=share,
        carry=_CARRY * is_cut,
    )
    common = GRID_WGSL + READING_WGSL + EPILOGUE_WGSL + vector_reader(has_vectors)
    read = reader("weight", layout, rounded=False, has_f16=False)
    return Shader(f"transposed {layout.name}", common + variables + read + main)
