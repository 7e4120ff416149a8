"""Multiplying a GGUF file's float experts by their tensors of scales, as they are read."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Checkpoint, Tensor
from nybble.checkpoints.tensor import from_floats
from nybble.models.blocks.mixture import Mixture
from nybble.models.spec import Spec


@dataclass(frozen=True, eq=False)
class _Scaled(Tensor):
    stored: Tensor = field(kw_only=True)

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        assert self.row_numbers is not None
        assert self.stored.row_scales is not None
        rows = self.row_numbers[start:stop]
        whole = replace(self.stored, shape=(len(self.blocks), self.shape[-1]))
        values = whole.pick_rows(rows).to_float32() * self.stored.row_scales[rows, None]
        return values.view(np.uint8)


def apply_expert_scales(spec: Spec, checkpoint: Checkpoint) -> Checkpoint:
    """Where the family needs a tensor of scales, it is left with ones."""
    scaled = [t for t in checkpoint.tensors.values() if t.is_float and t.row_scales is not None]
    if not scaled:
        return checkpoint
    tensors = dict(checkpoint.tensors)
    needed = tuple(name for mixture in spec.blocks(Mixture) for name in mixture.expert_factors)
    for tensor in scaled:
        rows = np.arange(len(tensor.blocks))
        plain = replace(tensor, encoding="F32", row_numbers=rows, row_scales=None)
        tensors[tensor.name] = _Scaled(**vars(plain), stored=tensor)
        if (name := tensor.name.removesuffix("weight") + "scale").endswith(needed):
            tensors[name] = from_floats(name, np.ones(tensor.shape[0], np.float32))
    return replace(checkpoint, tensors=tensors)
