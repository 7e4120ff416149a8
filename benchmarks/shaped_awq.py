"""Write a full-size AWQ checkpoint of random weights, to measure speed and memory on.

    python benchmarks/shaped_awq.py mistral-7b OUT

The file is streamed out, so writing takes little memory. Its text means nothing.
"""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

GROUP_SIZE = 128
PIECE_ELEMENTS = 1 << 22
ELEMENT_BYTES = {"I32": 4, "F16": 2}


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    max_position_embeddings: int


SHAPES = {
    "tiny": Shape(256, 512, 2, 4, 2, 32000, 512),
    "mistral-7b": Shape(4096, 14336, 32, 32, 8, 32000, 32768),
    "vicuna-7b": Shape(4096, 11008, 32, 32, 32, 32000, 4096),
    "llama-2-13b": Shape(5120, 13824, 40, 40, 40, 32000, 4096),
    "llama-3-8b": Shape(4096, 14336, 32, 32, 8, 128256, 8192),
    "codellama-34b": Shape(8192, 22016, 48, 64, 8, 32000, 16384),
    "deepseek-coder-33b": Shape(7168, 19200, 62, 56, 8, 32256, 16384),
}


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    bounds: tuple[float, float] = (0, 0)  # of floats

    @property
    def n_bytes(self) -> int:
        return prod(self.shape) * ELEMENT_BYTES[self.dtype]


def list_entries(shape: Shape) -> Iterator[Entry]:
    width, ffn_width = shape.hidden_size, shape.intermediate_size
    kv_width = width // shape.num_attention_heads * shape.num_key_value_heads
    for stem in ("model.embed_tokens", "lm_head"):
        yield Entry(f"{stem}.weight", "F16", (shape.vocab_size, width), (-0.04, 0.04))
    yield Entry("model.norm.weight", "F16", (width,), (1, 1))
    for layer in range(shape.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield Entry(f"{prefix}.{name}.weight", "F16", (width,), (1, 1))
        for name, n_out, n_in in [
            ("self_attn.q_proj", width, width),
            ("self_attn.k_proj", kv_width, width),
            ("self_attn.v_proj", kv_width, width),
            ("self_attn.o_proj", width, width),
            ("mlp.gate_proj", ffn_width, width),
            ("mlp.up_proj", ffn_width, width),
            ("mlp.down_proj", width, ffn_width),
        ]:
            n_groups = n_in // GROUP_SIZE
            scale = 1 / (6.5 * n_in**0.5)  # a random code less a random zero point deviates by 6.5
            yield Entry(f"{prefix}.{name}.qweight", "I32", (n_in, n_out // 8))
            yield Entry(f"{prefix}.{name}.qzeros", "I32", (n_groups, n_out // 8))
            yield Entry(f"{prefix}.{name}.scales", "F16", (n_groups, n_out), (scale / 2, scale))


def write_weights(file: BinaryIO, entries: list[Entry]) -> None:
    header, end = {}, 0
    for entry in entries:
        offsets = [end, end := end + entry.n_bytes]
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    rng = np.random.default_rng(0)
    for entry in entries:
        for n_left in range(prod(entry.shape), 0, -PIECE_ELEMENTS):
            count = min(n_left, PIECE_ELEMENTS)
            if entry.dtype == "I32":
                file.write(rng.integers(0, 1 << 32, count, dtype=np.uint32).data)
            else:
                file.write(rng.uniform(*entry.bounds, count).astype("<f2").data)


def make_config(shape: Shape) -> dict[str, object]:
    settings = {"bits": 4, "group_size": GROUP_SIZE, "version": "gemm", "zero_point": True}
    return shape._asdict() | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "quantization_config": {"quant_method": "awq"} | settings,
    }


def write_tokenizer(path: Path, n_vocab: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    texts = sorted(pre_tokenizers.ByteLevel.alphabet())
    texts += [f"<{token}>" for token in range(len(texts), n_vocab)]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write an AWQ checkpoint of random weights.")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path, help="a folder that does not exist yet")
    arguments = parser.parse_args()
    shape, out = SHAPES[arguments.shape], arguments.out
    entries = list(list_entries(shape))
    n_bytes = sum(entry.n_bytes for entry in entries)
    if out.exists():
        parser.error(f"{out} exists. Name a new folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(out.parent).free < n_bytes:
        parser.error(f"{out.parent} has less than the {n_bytes / 1e9:.2f} GB that this takes.")
    with tempfile.TemporaryDirectory(dir=out.parent) as temporary:
        folder = Path(temporary, "model")
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(make_config(shape)), encoding="utf-8")
        write_tokenizer(folder / "tokenizer.json", shape.vocab_size)
        with (folder / "model.safetensors").open("wb") as file:
            write_weights(file, entries)
        folder.rename(out)
    print(f"Wrote {n_bytes / 1e9:.2f} GB to {out}")


if __name__ == "__main__":
    main()
