"""Whether llama.cpp gives nybble's logits on the GGUF files that `nybble quantize` writes.

    python benchmarks/llama_cpp_logits.py ~/llama.cpp/build/bin [--only REGEX] [MODEL ...]

The folder holds a shared build's libllama. Without a MODEL, a tiny model of each family is written
as floats and as Q8_0, which takes the test environment. A MODEL is a GGUF file, compared as it is.
An embedder's vector for one text stands in for the logits.
Each figure is the median over positions of the logits' RMS difference over their deviation.
llama.cpp rounds the activations of quantized matrices, so the limit beside it grows by twice what
such rounding does in nybble. The exit status is 1 if any figure is above its limit.
"""

import argparse
import ctypes
import multiprocessing
import re
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

sys.path.append(str(Path(__file__).parents[1] / "tests"))

# The prompt is read in one step and the rest token by token, past every tiny model's window.
TOKENS = np.random.default_rng(0).integers(0, 256, 72).tolist()
N_PROMPT = 40
TEXT = "the cat sat on a mat, and who is the dog? what is a passage: 42."
# Both engines keep KV in 16 bits, and llama.cpp looks GELU up in a table of them.
FLOAT_LIMIT = 0.002


class Opaque(ctypes.Structure):
    """Room for any of llama.cpp's structures, which are only handed back to it."""

    _fields_ = (("words", ctypes.c_uint64 * 128),)


def run_llama_cpp(build: Path, model: Path, is_embedder: bool) -> NDArray[np.float32]:
    library = ctypes.CDLL(str(next(build.glob("*llama.[sd][oyl]*"))))

    def call(name: str, result: type | None, *arguments: object) -> object:
        function = getattr(library, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        return ctypes.c_void_p(value) if result is ctypes.c_void_p else value

    @ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
    def log(level: int, text: bytes, _: object) -> None:
        if b"error" in text:
            sys.stderr.write(text.decode(errors="replace"))

    pointer = ctypes.c_void_p
    call("log_set", None, log, None)
    call("backend_init", None)
    loaded = call(
        "model_load_from_file", pointer, bytes(model), call("model_default_params", Opaque)
    )
    if not loaded:
        raise ValueError("llama.cpp cannot load it")
    context = call("init_from_model", pointer, loaded, call("context_default_params", Opaque))
    call("set_n_threads", None, context, 1, 1)
    vocabulary, floats = call("model_get_vocab", pointer, loaded), ctypes.POINTER(ctypes.c_float)

    def step(tokens: list[int]) -> None:
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if call("decode", ctypes.c_int, context, call("batch_get_one", Opaque, array, len(array))):
            raise ValueError("llama.cpp cannot run it")

    if is_embedder:
        call("set_embeddings", None, context, True)
        text, room = TEXT.encode(), (ctypes.c_int32 * 512)()
        step(
            room[
                : call("tokenize", ctypes.c_int, vocabulary, text, len(text), room, 512, True, True)
            ]
        )
        width = call("model_n_embd_out", ctypes.c_int, loaded)
        vector = np.array(call("get_embeddings_seq", floats, context, 0)[:width], np.float32)
        return vector[None] / np.linalg.norm(vector)
    rows, n_vocab = [], call("vocab_n_tokens", ctypes.c_int, vocabulary)
    for tokens in (TOKENS[:N_PROMPT], *([token] for token in TOKENS[N_PROMPT:])):
        step(tokens)
        rows.append(call("get_logits_ith", floats, context, -1)[:n_vocab])
    return np.array(rows, np.float32)


def run_nybble(model: Path, activations: str) -> NDArray[np.float32]:
    from nybble import LLM

    with LLM(model, quant="none", activations=activations, context=len(TOKENS), threads=1) as llm:
        if llm.loaded.pooler:
            return llm.embed([TEXT], normalize=True)
        return llm.logits(TOKENS)[N_PROMPT - 1 :]


def distance(logits: NDArray[np.float32], exact: NDArray[np.float32]) -> float:
    return float(np.median(np.sqrt(np.mean((logits - exact) ** 2, axis=1))) / exact.std())


def check(build: Path, name: str, model: Path) -> bool:
    exact = run_nybble(model, "float")
    # llama.cpp ends its process when it meets what it cannot run.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            theirs = process.submit(run_llama_cpp, build, model, len(exact) == 1).result()
        except (ValueError, BrokenExecutor) as error:
            print(f"{name:35} {error}")
            return False
    found = distance(theirs, exact)
    limit = FLOAT_LIMIT + 2 * distance(run_nybble(model, "int8"), exact)
    print(f"{name:35} {found:.4f} {'<' if found < limit else 'is above'} {limit:.4f}", flush=True)
    return found < limit


def tiny_files(only: str, root: Path) -> Iterator[tuple[str, Path]]:
    from support import gguf_writing, written
    from support.mtp import FAMILIES

    makers = written.EARLIER | written.RECENT | {f"{n} mtp": written.with_mtp(n) for n in FAMILIES}
    makers |= {name: make for name, make in written.POOLED.items() if "embedder" in name}
    for name in filter(re.compile(only).search, makers):
        makers[name](folder := root / name / "model")
        yield f"{name}, floats", written.write_floats(folder, root / "floats.gguf")
        yield f"{name}, Q8_0", gguf_writing.write_q8_0(folder, root / "8.gguf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("build", type=Path)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--only", default="", metavar="REGEX")
    arguments = parser.parse_intermixed_args()
    with TemporaryDirectory() as root:
        given = [(path.name, path) for path in arguments.models]
        files = given or tiny_files(arguments.only, Path(root))
        results = [check(arguments.build, name, path) for name, path in files]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
