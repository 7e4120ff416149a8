"""The tensors whose presence or shape tells a reader what a file's keys leave out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from nybble.checkpoints import Tensor
from nybble.models import gguf
from nybble.models.blocks.attention import Attention
from nybble.models.blocks.base import Layer
from nybble.models.blocks.encoder import TypedEmbedding
from nybble.models.blocks.feed_forward import FeedForward
from nybble.models.blocks.mamba2 import Mamba2
from nybble.models.blocks.mixture import Mixture
from nybble.models.blocks.short_convolution import ShortConvolution
from nybble.quantize.outputs.gguf.tracing import Placeholder
from nybble.quantize.source import Part, Source

# llama.cpp asks these of every layer of their kind, or nybble knows the architecture by them.
_BY_ARCHITECTURE = {
    "inkling2": "ffn_gate_up_exps.weight",
    "inkling2_loop": "ffn_gate_up_exps.weight",
    "qwen3next": "ssm_ba.weight",
}


def marking_tensors(source: Source, architecture: str) -> dict[str, Tensor]:
    """For a folder's model."""
    spec, shapes = source.spec, {"token_embd.weight": (source.spec.n_vocab, source.spec.width)}
    if tables := source.plan.tables_on_disk:
        n_rows = sum(shard.shape[0] for shard in tables)
        shapes["per_layer_token_embd.weight"] = (n_rows, tables[0].shape[1])
    if isinstance(spec.embedding, TypedEmbedding):
        shapes["token_types.weight"] = (spec.embedding.n_types, spec.width)
    names = ["output.weight"] * (Part(None, "head") in source.matrices)
    if any(norm.has_bias for norm in spec.head.norms().values()):
        names.append("output_norm.bias")
    if architecture in ("lfm2", "lfm2moe"):
        names.append("token_embd_norm.weight")
    for index, layer in enumerate(spec.layers):
        own = [*_layer_markers(layer), *filter(None, [_BY_ARCHITECTURE.get(architecture)])]
        names += (f"blk.{index if layer.number is None else layer.number}.{name}" for name in own)
    if source.mtp:
        ends = ("eh_proj", "shared_head_norm")
        names += (f"blk.{spec.n_layers}.nextn.{end}.weight" for end in ends)
    markers: dict[str, Tensor] = {name: Placeholder.of(name) for name in names}
    return markers | {name: Placeholder.of(name, shape) for name, shape in shapes.items()}


def _layer_markers(layer: Layer) -> Iterator[str]:
    if "ffn_out_norm" in layer.norms():
        yield "post_ffw_norm.weight"
    if layer.parallel and "ffn_norm" in layer.norms():
        yield "attn_norm_2.weight"
    for branch in layer.branches:
        match block := branch.block:
            case Attention():
                is_fused = isinstance(block.names.qkv, str)
                names = replace(gguf.ATTENTION, qkv="attn_qkv") if is_fused else gguf.ATTENTION
                stems = replace(block, names=names).stems()
                yield from (f"{stems[role]}.bias" for role in block.biases)
                yield from [f"{stems['value']}.weight"] * (not block.value_from_key)
                yield from ["attn_gate.weight"] * bool(block.names.gate)
            case FeedForward():
                yield from (f"ffn_{role}.bias" for role in block.biases)
            case Mixture():
                yield "ffn_gate_inp.weight"
                yield from ["exp_probs_b.bias"] * bool(block.sigmoid and block.sigmoid.bias)
            case Mamba2():
                yield from ["ssm_conv1d.bias"] * block.convolution_has_bias
                yield from ["ssm_in.bias"] * block.projections_have_biases
            case ShortConvolution():
                yield from ["shortconv.conv.bias"] * block.has_biases
