"""A GGUF file of Qwen4, in the layout that llama.cpp's converter writes."""

from __future__ import annotations

from collections.abc import Iterator

import gguf

from .entries import Entry, floats, ones, scale_tile, tiled
from .gguf_file import GgufFile

_INTERVAL = 4  # Every fourth layer has attention, and the others have a delta net.
_STREAMS, _RANK = 4, 320
_KEY_HEADS, _DELTA_SIZE, _TAPS = 16, 128, 4
_INDEX_HEADS, _INDEX_SIZE, _BUDGET, _BLOCK_TOKENS = 4, 128, 2048, 4
_NGRAM_LAYER, _NGRAM_HEADS = 1, 16
_MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]


class _Hole(Entry):
    """Zeros that take no disk space. The n-gram table would take 11 GB or more."""

    def bytes_on_disk(self, is_hollow: bool) -> int:
        return 0


class Qwen4File(GgufFile):
    def _size(self, key: str) -> int:
        return int(str(self._shape.settings[key]))

    def _add_sizes(self, writer: gguf.GGUFWriter) -> None:
        shape, n_rows = self._shape, self._size("ngram_vocab_size_base")
        n_value_heads = self._size("linear_num_value_heads")
        super()._add_sizes(writer)
        numbers = {
            "expert_feed_forward_length": shape.ffn_width,
            "expert_shared_feed_forward_length": shape.ffn_width,
            "full_attention_interval": _INTERVAL,
            "ssm.conv_kernel": _TAPS,
            "ssm.state_size": _DELTA_SIZE,
            "ssm.group_count": _KEY_HEADS,
            "ssm.time_step_rank": n_value_heads,
            "ssm.inner_size": n_value_heads * _DELTA_SIZE,
            "hyper_connection.count": _STREAMS,
            "hyper_connection.low_rank": _RANK,
            "attention.indexer.head_count": _INDEX_HEADS,
            "attention.indexer.key_length": _INDEX_SIZE,
            "attention.indexer.top_k": _BUDGET,
        }
        ratios = [_BLOCK_TOKENS * _attends(layer) for layer in range(shape.n_layers)]
        lists = {"rope.dimension_sections": [11, 11, 10, 0], "attention.compress_ratios": ratios}
        if shape.n_layers > _NGRAM_LAYER:
            lists["ple.layers"] = [_NGRAM_LAYER]
            numbers |= {
                "ple.ngram_size": len(_MULTIPLIERS),
                "ple.heads_per_ngram": _NGRAM_HEADS // 2,
                "ple.conv_kernel": _TAPS,
                "ple.eos_token_id": 2,
                "embedding_length_per_layer_input": shape.width // _NGRAM_HEADS,
            }
            kinds = gguf.GGUFValueType
            for key, values in {
                "layer_multipliers": _MULTIPLIERS,
                "head_offsets": [head * n_rows for head in range(_NGRAM_HEADS)],
                "head_vocab_sizes": [n_rows - head for head in range(_NGRAM_HEADS)],
            }.items():
                writer.add_key_value(f"qwen4exp.ple.{key}", values, kinds.ARRAY, kinds.UINT64)
        for key, number in numbers.items():
            writer.add_uint32(f"qwen4exp.{key}", number)
        for key, values in lists.items():
            writer.add_array(f"qwen4exp.{key}", values)

    def _list_entries(self) -> Iterator[Entry]:
        shape, width = self._shape, self._shape.width
        yield self._token_embedding()
        for layer in range(shape.n_layers):
            at = f"blk.{layer}"
            if layer == _NGRAM_LAYER:
                yield from self._ngrams(at)
            yield from self._connection(f"{at}.hc_attn")
            yield from self._attention(at) if _attends(layer) else self._delta_net(at)
            yield from self._connection(f"{at}.hc_ffn")
            yield floats(f"{at}.ffn_gate_inp.weight", (shape.n_experts, width), width**-0.5, "<f4")
            yield floats(f"{at}.ffn_gate_inp_shexp.weight", (width,), width**-0.5, "<f4")
            for suffix, stack in ("exps", [shape.n_experts]), ("shexp", []):
                yield self._matrix(f"{at}.ffn_gate_{suffix}", *stack, shape.ffn_width, width)
                yield self._matrix(f"{at}.ffn_up_{suffix}", *stack, shape.ffn_width, width)
                yield self._matrix(f"{at}.ffn_down_{suffix}", *stack, width, shape.ffn_width)
        yield from self._connection("output_hc", writes=False)
        yield self._matrix("output", shape.n_vocab, width)

    def _connection(self, stem: str, writes: bool = True) -> Iterator[Entry]:
        wide = _STREAMS * self._shape.width
        yield ones(f"{stem}_norm.weight", wide, "<f4")
        down = f"{stem}_down_inject" if writes else f"{stem}_down"
        yield self._matrix(down, _RANK + _STREAMS * writes, wide)
        yield self._matrix(f"{stem}_up", wide, _RANK)

    def _attention(self, at: str) -> Iterator[Entry]:
        shape, width = self._shape, self._shape.width
        yield self._matrix(f"{at}.attn_q", 2 * shape.q_width, width)
        yield self._matrix(f"{at}.attn_k", shape.kv_width, width)
        yield self._matrix(f"{at}.attn_v", shape.kv_width, width)
        yield self._matrix(f"{at}.attn_output", width, shape.q_width)
        for letter, n_heads in ("q", _INDEX_HEADS), ("k", 1):
            yield ones(f"{at}.attn_{letter}_norm.weight", shape.head_size, "<f4")
            yield ones(f"{at}.indexer.{letter}_norm.weight", _INDEX_SIZE, "<f4")
            sizes = n_heads * _INDEX_SIZE, width
            yield floats(f"{at}.indexer.{letter}_proj.weight", sizes, width**-0.5)

    def _delta_net(self, at: str) -> Iterator[Entry]:
        width, n_heads = self._shape.width, self._size("linear_num_value_heads")
        n_values = n_heads * _DELTA_SIZE
        n_convolved = 2 * _KEY_HEADS * _DELTA_SIZE + n_values
        yield self._matrix(f"{at}.attn_qkv_gate", n_convolved + n_values, width)
        yield self._matrix(f"{at}.ssm_beta_alpha", 2 * n_heads, width)
        yield floats(f"{at}.ssm_conv1d.weight", (n_convolved, _TAPS), 0.5, "<f4")
        yield tiled(f"{at}.ssm_a", (n_heads,), scale_tile(-0.1, "<f4"), is_layout=True)
        yield floats(f"{at}.ssm_dt.bias", (n_heads,), 0.5, "<f4")
        yield ones(f"{at}.ssm_norm.weight", _DELTA_SIZE, "<f4")
        yield self._matrix(f"{at}.ssm_out", width, n_values)

    def _ngrams(self, at: str) -> Iterator[Entry]:
        width, n_rows = self._shape.width, _NGRAM_HEADS * self._size("ngram_vocab_size_base")
        yield _Hole(*self._matrix("per_layer_token_embd", n_rows, width // _NGRAM_HEADS))
        yield self._matrix(f"{at}.ple_key", _STREAMS * width, width)
        yield self._matrix(f"{at}.ple_value", width, width)
        for name in "key", "query", "conv":
            yield ones(f"{at}.ple_norm_{name}.weight", _STREAMS * width, "<f4")
        yield floats(f"{at}.ple_conv1d.weight", (_STREAMS * width, _TAPS), 0.5, "<f4")


def _attends(layer: int) -> bool:
    return (layer + 1) % _INTERVAL == 0
