"""Putting a delta net's value heads in the order that GGUF files have them.

That moves the inputs of the output matrix from block to block, so it must precede the rounding.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Checkpoint, Tensor
from nybble.checkpoints.tensor import from_floats
from nybble.models.blocks.delta_net import GatedDeltaNet
from nybble.models.spec import Spec

Order = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class _PickedColumns(Tensor):
    """A float matrix whose inputs are reordered as its rows are read."""

    columns: Order = field(kw_only=True)

    @property
    def is_plain(self) -> bool:
        return False

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        values = super().read_rows(start, stop).view(f"u{self.blocks.shape[2]}")
        return np.take(values, self.columns, axis=1).view(np.uint8)


def tile_value_heads(spec: Spec, checkpoint: Checkpoint) -> tuple[Spec, Checkpoint]:
    """The same model, in which value head h belongs to key head h % n_key_heads.

    Qwen3-Next's matrices are laid out by key head, and stay so in GGUF.
    """
    nets = spec.blocks(GatedDeltaNet)
    is_as_gguf = checkpoint.format == "gguf" or any(n.names.qkv_gate_by_key_head for n in nets)
    if not nets or is_as_gguf or checkpoint.is_quantized:
        return spec, checkpoint
    tensors = dict(checkpoint.tensors)
    for index, layer in enumerate(spec.layers):
        for net in layer.blocks(GatedDeltaNet):
            for ending, axis, order in _orders(net):
                spellings = spec.names.spellings(spec.names.layer.format(index) + ending)
                name = next(filter(tensors.__contains__, spellings))
                tensors[name] = _reordered(tensors[name], axis, order)
    tiled = spec.map_blocks(GatedDeltaNet, lambda n: replace(n, names=replace(n.names, tiled=True)))
    return tiled, replace(checkpoint, tensors=tensors)


def _orders(net: GatedDeltaNet) -> Iterator[tuple[str, int, Order]]:
    """Each tensor's name, the axis that runs through the heads, and its new order."""
    names, n_before = net.names, 2 * net.n_key_heads * net.key_size
    heads = np.arange(net.n_value_heads).reshape(net.n_key_heads, -1).T.ravel()
    values = (heads[:, None] * net.value_size + np.arange(net.value_size)).ravel()
    qkv = np.concatenate([np.arange(n_before), n_before + values])
    stems = (*names.qkv_gate, *names.beta_alpha, names.convolution)
    for stem, order in zip(stems, (qkv, values, heads, heads, qkv), strict=True):
        yield f"{stem}.weight", 0, order
    yield names.decay, 0, heads
    yield names.alpha_bias, 0, heads
    yield f"{names.out}.weight", 1, values


def _reordered(tensor: Tensor, axis: int, order: Order) -> Tensor:
    if axis == 1:
        return _PickedColumns(**vars(tensor), columns=order)
    if len(tensor.shape) == 2:
        return tensor.pick_rows(order)
    return from_floats(tensor.name, tensor.to_float32()[order])
