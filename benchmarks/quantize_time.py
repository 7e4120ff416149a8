"""The time of `nybble quantize` with its defaults, over that of another version.

python -m benchmarks.quantize_time MODEL --against OTHER_PYTHON [--layers N]

MODEL is a hub name. With --layers it is cut short, and must be one file shaped like Llama.
"""

import argparse
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nybble.checkpoints import open_checkpoint


def cut_short(model, n_layers, folder):
    from safetensors.torch import load_file, save_file

    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": n_layers}
    (folder / "config.json").write_text(json.dumps(config))
    kept = {
        name: values
        for name, values in load_file(model / "model.safetensors").items()
        if all(int(layer) < n_layers for layer in re.findall(r"layers\.(\d+)", name))
    }
    save_file(kept, folder / "model.safetensors")
    return folder


def seconds(python, model, out, args):
    """By the clock, and of the CPU."""
    flags = ["-o", out, "--quant", args.quant, "-t", str(args.threads)]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [python, "-m", "nybble", "quantize", model, *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    out.unlink()
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--against", required=True)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--quant", default="Q4_0")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("-t", "--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    with open_checkpoint(args.model) as checkpoint:
        model = Path(checkpoint.path)
    with tempfile.TemporaryDirectory() as folder:
        if args.layers:
            model = cut_short(model, args.layers, Path(folder) / "model")
        out, pythons = Path(folder) / "out.gguf", (sys.executable, args.against)
        rounds = [[seconds(each, model, out, args) for each in pythons] for _ in range(args.rounds)]
    for which, name in enumerate(("Clock", "CPU")):
        ours, theirs = ([each[side][which] for each in rounds] for side in range(2))
        ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        print(
            f"{name}: {statistics.median(ours):.0f} s against {statistics.median(theirs):.0f} s, "
            f"a ratio of {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
