"""Running GgufOutput without a quantizer."""

import base64
import shutil
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file, save_file

from nybble.checkpoints import open_checkpoint
from nybble.quantize.coded import Coded
from nybble.quantize.outputs.gguf import GgufOutput
from nybble.quantize.source import read_source
from support import outside
from support.tiny import tiny_llama


def on_the_grid(values):
    """Weights that Q8_0 holds exactly, so that a file of them is the very same model."""
    return ((values * 256).round() / 256).clip(-127 / 256, 127 / 256)


def plan_gguf(model, quant="Q8_0"):
    source = read_source(open_checkpoint(model))
    return source, GgufOutput(source, quant)


def write_q8_0(model, path):
    """Each block's scale is the least power of two that reaches its weights."""
    source, output = plan_gguf(model)

    def matrix(part):
        tensor = source.matrices[part]
        blocks = tensor.to_float32().reshape(tensor.shape[0], -1, 32)
        scales = 2 ** np.ceil(np.log2(np.abs(blocks).max(axis=2).clip(1e-3).astype("f8") / 127))
        codes = np.rint(blocks / scales[..., None] + 128).astype("uint8").reshape(tensor.shape)
        return Coded(output.grid(part), codes, {"scales": scales.astype("float16")})

    reported = []
    output.write(path, SimpleNamespace(matrix=matrix, vector=source.vectors.get), reported.append)
    assert sum(reported) == path.stat().st_size == output.n_bytes
    return path


def round_matrices(tensors):
    tensors |= {name: on_the_grid(values) for name, values in tensors.items() if values.ndim > 1}


def copy_on_the_grid(name, folder):
    original = outside.shared("data", "checkpoints", name)
    tensors = load_file(original / "model.safetensors")
    round_matrices(tensors)
    save_file(tensors, tiny_llama(folder) / "model.safetensors")
    shutil.copyfile(original / "config.json", folder / "config.json")
    if name == "qwen1":
        words = [*(bytes([byte]) for byte in range(256)), b"It"]
        lines = [b"%s %d" % (base64.b64encode(word), rank) for rank, word in enumerate(words)]
        (folder / "qwen.tiktoken").write_bytes(b"\n".join(lines))
    return folder
