"""Binding a shader's arguments by name, so that its WGSL need not declare them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from nybble.backends.gpu.activations import ACTIVATIONS_WGSL
from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, Shader, row_stride
from nybble.backends.gpu.wgsl import declare, uniform
from nybble.models.operations import Buffer, Vector


class Raw(NamedTuple):
    """A buffer that the shader indexes by itself."""

    gpu_buffer: GpuBuffer
    wgsl_type: str = "array<f32>"
    is_written: bool = False


Argument = int | float | Buffer | Vector | Raw | None


def bind(
    memory: MemoryPlan,
    code: Shader,
    workgroups: Callable[[int], tuple[int, int, int]],
    arguments: Mapping[str, Argument],
) -> Dispatch:
    """The shader also gets the activations. It must use each argument that is not a number.

        a number   is op.NAME, a u32 or an f32
        a Buffer   is NAME(row, i). Only `out` is written, by set_out(row, i, y).
        a Vector   is NAME(row, i) too, whatever the row
        None       is the same, and gives zeros
        a Raw      is NAME

    A Buffer may be `out` under another name.
    """
    fields: dict[str, int | float] = {}
    variables: dict[GpuBuffer, str] = {}
    places: dict[GpuBuffer, str] = {}
    functions = []
    for name, value in sorted(arguments.items(), key=lambda each: each[0] != "out"):
        if isinstance(value, int | float):
            fields[name] = value
            continue
        if isinstance(value, Raw):
            access = ", read_write" * value.is_written
            variables[value.gpu_buffer] = f"<storage{access}> {name}: {value.wgsl_type}"
            continue
        element = "0.0"
        if isinstance(value, Buffer):
            gpu_buffer, access = memory.buffer(value), ", read_write" * (name == "out")
            place = places.setdefault(gpu_buffer, f"{name}_values")
            variables.setdefault(gpu_buffer, f"<storage{access}> {place}: array<f32>")
            fields[f"{name}_stride"] = row_stride(value.width)
            element = f"{place}[row * op.{name}_stride + i]"
            if name == "out":
                functions.append(f"fn set_out(row: u32, i: u32, y: f32) {{ {element} = y; }}\n")
        elif value is not None:
            constant = memory.constant(np.asarray(value, np.float32))
            variables[constant] = f"<storage> {name}_values: array<f32>"
            element = f"{name}_values[i]"
        functions.append(f"fn {name}(row: u32, i: u32) -> f32 {{ return {element}; }}\n")
    members = (f"{name}: {'f32' if isinstance(x, float) else 'u32'}" for name, x in fields.items())
    header = f"struct Op {{ {', '.join(members)} }}\n"
    header += declare("<uniform> op: Op", *variables.values()) + "".join(functions)
    bindings = uniform(memory, *fields.values()), *variables
    return Dispatch(_with_header(code, header), bindings, workgroups)


@cache
def _with_header(code: Shader, header: str) -> Shader:
    return Shader(code.label, header + ACTIVATIONS_WGSL + code.source)
