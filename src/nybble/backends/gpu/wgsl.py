"""Assembling shaders from the files in shaders/."""

from __future__ import annotations

import re
import struct
from functools import cache
from importlib.resources import files
from itertools import product

import numpy as np
from numpy.typing import NDArray

from nybble.backends.gpu.memory import GpuBuffer, MemoryPlan, Shader


@cache
def shader(*parts: str, **constants: int | bool) -> Shader:
    """The files of these names, joined, after some constants. The last one names the shader."""
    lines = [
        f"const {name} = {str(value).lower() if isinstance(value, bool) else f'{value}u'};"
        for name, value in constants.items()
    ]
    folder = files("nybble.backends.gpu") / "shaders"
    for part in parts:
        for line in (folder / f"{part}.wgsl").read_text(encoding="utf-8").splitlines():
            lines += _unroll(line, constants) if "$" in line else [line]
    return Shader(parts[-1], "\n".join(lines))


def _unroll(line: str, constants: dict[str, int]) -> list[str]:
    """A line with $NAME stands once for each number below that constant.

    Variables that are numbered in this way stay in registers, which an array might not.
    """
    names = list(dict.fromkeys(re.findall(r"\$([A-Z]+)", line)))
    template = re.sub(r"\$([A-Z]+)", r"%(\1)d", line.replace("%", "%%"))
    counts = product(*(range(constants[name]) for name in names))
    return [template % dict(zip(names, numbers, strict=True)) for numbers in counts]


def reduction(memory: MemoryPlan) -> str:
    """The part that defines workgroup_sum and workgroup_max."""
    return "reduce_subgroups" if memory.capabilities.has_subgroups else "reduce_tree"


def pack_fields(*fields: int | float) -> NDArray[np.uint8]:
    """A struct of u32 and f32."""
    data = struct.pack("<" + "".join("f" if isinstance(x, float) else "I" for x in fields), *fields)
    return np.frombuffer(data, np.uint8)


def uniform(memory: MemoryPlan, *fields: int | float) -> GpuBuffer:
    """Layers that agree share it."""
    data = pack_fields(*fields)
    return memory.shared(
        ("uniform", data.tobytes()), lambda: memory.constant(data, is_uniform=True)
    )


def declare(*variables: str) -> str:
    """Each is "<address space> name: type". They are bound in this order."""
    return "".join(f"@group(0) @binding({i}) var{each};\n" for i, each in enumerate(variables))
