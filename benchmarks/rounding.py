"""Each type's error in one layer's outputs, ours over llama.cpp's with an imatrix, and its time.

python -m benchmarks.rounding MODEL --text FILE --ggml LIBGGML_BASE [TYPE...]

MODEL is shaped like Llama. Both sides learn from the same 24 windows and are judged on 8 others.
Widths are cut to a multiple of 256. Times are for one thread, without factoring and refitting.
"""

import argparse
import ctypes
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.coded import GridName
from nybble.quantize.grids import decode, make_grid
from nybble.quantize.grids.rounding import order_by_block, search_groups
from nybble.quantize.methods.factoring import Factor, plan_revision
from nybble.quantize.methods.solving import EFFORT
from nybble.quantize.methods.statistics import damped_diagonal

TYPES = ["Q4_0", "IQ4_NL", "Q4_K", "IQ4_XS", "Q3_K", "IQ3_S", "IQ3_XXS", "Q2_K", "IQ2_S"]
MATRICES = ["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]
N_LEARNT, N_JUDGED, WINDOW, N_ROWS = 24, 8, 256, 256


def read_layer(args):
    """For each matrix: some rows, the Hessian to learn from, and the inputs to judge on."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(
        args.model, dtype=torch.float32, num_hidden_layers=args.layer + 1
    )
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text()[:100_000]).input_ids
    inputs = {model.layers[-1].get_submodule(name): None for name in MATRICES}
    for module in inputs:
        module.register_forward_pre_hook(lambda module, x: inputs.update({module: x[0].numpy()}))
    with torch.no_grad():
        model(torch.tensor(tokens[: (N_LEARNT + N_JUDGED) * WINDOW]).view(-1, WINDOW))
    for module, windows in inputs.items():
        n_in = module.in_features // 256 * 256
        learnt, judged = (x[:, 1:, :n_in].reshape(-1, n_in) for x in np.split(windows, [N_LEARNT]))
        yield module.weight.detach().numpy()[:N_ROWS, :n_in].copy(), learnt.T @ learnt, judged


def round_ours(kind, weights, hessian, executor):
    grid, diagonal = make_grid(GridName(kind)), damped_diagonal(hessian, N_LEARNT * WINDOW)
    order = order_by_block(hessian.diagonal(), grid)
    loss = Factor(hessian, diagonal, order, executor).loss
    revision = plan_revision(hessian, diagonal, order, grid)
    start = time.thread_time()
    return decode(search_groups(weights, grid, loss, EFFORT, revision)), time.thread_time() - start


def round_theirs(kind, weights, hessian, ggml):
    kind, imatrix = gguf.GGMLQuantizationType[kind], hessian.diagonal() / (N_LEARNT * WINDOW)
    blocks = np.zeros(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
    ggml.ggml_quantize_init(int(kind))
    start = time.thread_time()
    sizes = map(ctypes.c_int64, (0, *weights.shape))
    ggml.ggml_quantize_chunk(int(kind), weights.ctypes, blocks.ctypes, *sizes, imatrix.ctypes)
    seconds = time.thread_time() - start
    return gguf.quants.dequantize(blocks, kind), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--ggml", type=ctypes.CDLL, required=True)
    parser.add_argument("--layer", type=int, default=3)
    args = parser.parse_intermixed_args()
    layer = list(read_layer(args))
    n_weights = sum(weights.size for weights, _, _ in layer)
    print("| Type | Error, ours over llama.cpp's | Range | Our ns a weight | llama.cpp's |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ParallelExecutor(Path(folder), 1) as executor:
        for kind in args.types:
            ratios, seconds = [], np.zeros(2)
            for weights, hessian, x in layer:
                ours = round_ours(kind, weights, hessian, executor)
                theirs = round_theirs(kind, weights, hessian, args.ggml)
                errors = [
                    np.square(x @ (rounded - weights).T).sum() for rounded, _ in (ours, theirs)
                ]
                ratios.append(errors[0] / errors[1])
                seconds += ours[1], theirs[1]
            spread = f"{np.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
            times = " | ".join(f"{each:.0f}" for each in seconds * 1e9 / n_weights)
            print(f"| {kind} | {spread} | {times} |", flush=True)


if __name__ == "__main__":
    main()
