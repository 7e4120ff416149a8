"""A GGUF file, all of one type but its norms and routers, that llama.cpp also loads."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from pathlib import Path

import gguf
import numpy as np

from .blocks import block_tile
from .configs import QWEN3_DENSE_WIDTH
from .entries import Entry, floats, ones
from .shapes import Shape

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
_FILE_TYPES = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "MXFP4": "MXFP4_MOE"}


class GgufFile:
    def __init__(self, shape: Shape, type_name: str) -> None:
        self._shape = shape
        self._type_name = type_name
        self.entries = list(self._list_entries())

    def write(self, path: Path, is_hollow: bool) -> None:
        family = self._shape.family
        writer = gguf.GGUFWriter(path, ARCHITECTURES.get(family, family))
        file_type = _FILE_TYPES.get(self._type_name, self._type_name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{file_type}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._add_sizes(writer)
        _add_vocabulary(writer, self._shape.n_vocab)
        for entry in self.entries:
            kind = gguf.GGMLQuantizationType[entry.dtype]
            # With any dtype but bytes, the shape is taken to count weights.
            writer.add_tensor_info(entry.name, entry.shape, np.dtype("f4"), entry.n_bytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with path.open("r+b") as file:
            file.seek(path.stat().st_size)
            writer.write_padding(file, file.tell())
            for entry in self.entries:
                entry.write(file, is_hollow)
                writer.write_padding(file, file.tell())
            file.truncate()

    def _add_sizes(self, writer: gguf.GGUFWriter) -> None:
        _add_sizes(writer, self._shape)

    def _matrix(self, stem: str, *sizes: int, deviation: float | None = None) -> Entry:
        """Rows that are no whole number of blocks take Q5_0, as they do in Q4_K files."""
        block_size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self._type_name]][0]
        type_name = "Q5_0" if sizes[-1] % block_size else self._type_name
        n_weights, n_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
        tile = block_tile(type_name, deviation or sizes[-1] ** -0.5)
        n_blocks = prod(sizes) // n_weights
        return Entry(f"{stem}.weight", type_name, sizes, n_blocks * n_bytes, tile)

    def _token_embedding(self) -> Entry:
        """A mixture's tokens outweigh what its layers add, so that they choose experts evenly."""
        shape = self._shape
        deviation = 200 if shape.n_experts else 1
        return self._matrix("token_embd", shape.n_vocab, shape.width, deviation=deviation)

    def _list_entries(self) -> Iterator[Entry]:
        shape, width = self._shape, self._shape.width
        suffix, stack = ("_exps", [shape.n_experts]) if shape.n_experts else ("", [])
        yield self._token_embedding()
        for layer in range(shape.n_layers):
            at = f"blk.{layer}"
            yield ones(f"{at}.attn_norm.weight", width, "<f4")
            yield self._matrix(f"{at}.attn_q", shape.q_width, width)
            yield self._matrix(f"{at}.attn_k", shape.kv_width, width)
            yield self._matrix(f"{at}.attn_v", shape.kv_width, width)
            if shape.family == "qwen3_moe":
                yield from (
                    ones(f"{at}.attn_{x}_norm.weight", shape.head_size, "<f4") for x in "qk"
                )
            yield self._matrix(f"{at}.attn_output", width, shape.q_width)
            yield ones(f"{at}.ffn_norm.weight", width, "<f4")
            if shape.n_experts:
                yield floats(f"{at}.ffn_gate_inp.weight", (*stack, width), width**-0.5, "<f4")
            yield self._matrix(f"{at}.ffn_gate{suffix}", *stack, shape.ffn_width, width)
            yield self._matrix(f"{at}.ffn_up{suffix}", *stack, shape.ffn_width, width)
            yield self._matrix(f"{at}.ffn_down{suffix}", *stack, width, shape.ffn_width)
        yield ones("output_norm.weight", width, "<f4")
        yield self._matrix("output", shape.n_vocab, width)


def _add_sizes(writer: gguf.GGUFWriter, shape: Shape) -> None:
    is_qwen3 = shape.family == "qwen3_moe"
    writer.add_block_count(shape.n_layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(QWEN3_DENSE_WIDTH if is_qwen3 else shape.ffn_width)
    writer.add_head_count(shape.n_heads)
    writer.add_head_count_kv(shape.n_kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(int(shape.head_size * shape.rotated_share))
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_epsilon)
    if shape.n_experts:
        writer.add_expert_count(shape.n_experts)
        writer.add_expert_used_count(shape.n_chosen)
    if is_qwen3:
        writer.add_expert_feed_forward_length(shape.ffn_width)


def _add_vocabulary(writer: gguf.GGUFWriter, n_vocab: int) -> None:
    """SentencePiece that spells any text byte by byte."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens["▁"] = kinds.NORMAL
    tokens |= {f"▁{token}x": kinds.NORMAL for token in range(len(tokens), n_vocab)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types([int(kind) for kind in tokens.values()])
    writer.add_token_scores([0.0] * n_vocab)
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
