"""The KL of our files over that of llama.cpp's at the same size, on prose and on code.

python -m benchmarks.quality MODEL Q4_0 IQ4_NL --work DIR --llama-cpp DIR --wikitext DIR

Each type names a peer: llama-quantize with an imatrix, once from WikiText-2's validation text and
once from the text that nybble calibrated on. Ours has no calibration file and is no larger.
llama-perplexity judges them all. Every step's result stays in the work folder, so delete a file
to have it made again.
"""

import argparse
import heapq
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

from nybble.checkpoints import open_checkpoint
from nybble.loading import read_tokenizer

TEXTS = ("prose", "code")
LABELS = {
    "wiki": "llama.cpp, imatrix from WikiText-2",
    "own": "llama.cpp, imatrix from nybble's text",
    "ours": "nybble quantize --size",
}


class Steps:
    def __init__(self, args):
        self.args, self.work = args, args.work
        self.work.mkdir(parents=True, exist_ok=True)

    def made(self, name, make):
        """The work folder's file `name`, which `make` writes if it is not there."""
        path = self.work / name
        if not path.exists():
            print(f"making {path}", file=sys.stderr, flush=True)
            draft = self.work / f"draft-{os.getpid()}-{name}"
            make(draft)
            draft.rename(path)
        return path

    def tool(self, name, *arguments):
        return run(self.args.llama_cpp / "bin" / name, *arguments)

    def on_windows(self, name, model, n_windows, *arguments):
        sizes = ["-c", 512, "-b", 512, "--chunks", n_windows, "-t", self.args.threads]
        return self.tool(name, "-m", model, *sizes, *arguments)

    def floats(self):
        def convert(path):
            with open_checkpoint(self.args.model) as checkpoint:
                folder = checkpoint.path
            converter = next(self.args.llama_cpp.glob("**/convert_hf_to_gguf.py"))
            run(sys.executable, converter, folder, "--outtype", "f16", "--outfile", path)

        return self.made("f16.gguf", convert)

    def test_text(self, kind):
        if kind == "prose":
            return self.args.wikitext / "wiki.test.raw"
        code = "".join(Path(each.__file__).read_text() for each in (heapq, textwrap, shlex))
        return self.made("code.txt", lambda path: path.write_text(code))

    def judge(self, model, kind):
        """The mean KL and its standard error."""
        n = self.args.test_windows

        def perplexity(model, logits, *flags):
            flags = ["-f", self.test_text(kind), "--kl-divergence-base", logits, *flags]
            return self.on_windows("llama-perplexity", model, n, *flags)

        base = self.made(f"{kind}-{n}.logits", lambda path: perplexity(self.floats(), path))
        status = model.stat()
        log = self.made(
            f"{model.stem}-{status.st_mtime_ns:x}-{kind}-{n}.log",
            lambda path: path.write_text(perplexity(model, base, "--kl-divergence")),
        )
        return tuple(map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log.read_text()).groups()))

    def peer(self, quant, source):
        n = self.args.imatrix_windows

        def gather(path):
            text = self.args.wikitext / "calibration.txt" if source == "wiki" else self.own_text()
            flags = ["-f", text, "-o", path, "--no-ppl", "--parse-special"]
            self.on_windows("llama-imatrix", self.floats(), n, *flags)

        def quantize(path):
            imatrix = self.made(f"imatrix-{source}-{n}.gguf", gather)
            files = [imatrix, self.floats(), path]
            self.tool("llama-quantize", "--imatrix", *files, quant, self.args.threads)

        return self.made(f"{source}-{n}-{quant}.gguf", quantize)

    def own_text(self):
        def decode(path):
            with open_checkpoint(self.args.model) as checkpoint:
                tokenizer = read_tokenizer(checkpoint)
            windows = np.load(self.work / "own-text.npy").tolist()
            path.write_text("".join(map(tokenizer.decode, windows)))

        return self.made("own-text.txt", decode)

    def ours(self, quant):
        """The file, and the seconds and memory that it took."""
        path, size = self.work / f"ours-{quant}.gguf", self.peer(quant, "wiki").stat().st_size
        costs = path.with_suffix(".json")
        if not path.exists():
            command = [sys.executable, "-m", "nybble", "quantize", self.args.model, "-o", path]
            command += ["--size", f"{size}B", "-t", self.args.threads]
            command += shlex.split(self.args.flags)
            costs.write_text(json.dumps(self.watch(command, Path(f"{path}.partial", "text.npy"))))
        return path, json.loads(costs.read_text())

    def watch(self, command, text):
        """Run a job, and keep the text that it writes for itself."""
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=sys.stderr)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if text.exists():
                self.made("own-text.npy", lambda path: shutil.copy(text, path))
            time.sleep(0.5)
        _, process.returncode, usage = ended
        if process.returncode:
            sys.exit("nybble quantize failed.")
        return {
            "wall_s": time.perf_counter() - start,
            "cpu_s": usage.ru_utime + usage.ru_stime,
            "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        }

    def point(self, path):
        return {"bytes": path.stat().st_size} | {kind: self.judge(path, kind) for kind in TEXTS}


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def print_row(name, point, ours=None):
    cells = [name, f"{point['bytes'] / 1e6:.1f}"]
    for kind in TEXTS:
        cells.append("{:.4f} ± {:.4f}".format(*point[kind]))
        cells.append(f"{ours[kind][0] / point[kind][0]:.2f}" if ours else "")
    print("|", " | ".join(cells), "|", flush=True)


def plot(points, title, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullLocator

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), TEXTS, strict=True):
        for maker, by_quant in points.items():
            dots = sorted((each["bytes"] / 1e6, each[kind][0]) for each in by_quant.values())
            (drawn,) = axes.plot(*zip(*dots, strict=True), "o", label=LABELS[maker])
            # The line leaves out a file that a smaller one beats.
            best = [dot for n, dot in enumerate(dots) if all(kl > dot[1] for _, kl in dots[:n])]
            axes.plot(*zip(*best, strict=True), color=drawn.get_color())
        for quant, each in points["wiki"].items():
            place = each["bytes"] / 1e6, each[kind][0]
            axes.annotate(quant, place, (4, 4), textcoords="offset points", fontsize=8)
        axes.set(title=f"{title} on {kind}", xlabel="File size, MB", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.margins(0.15, 0.1)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("KL from the float model (lower is better)")
    figure.axes[1].legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model")
    add("quants", nargs="*", metavar="TYPE")
    add("--work", type=Path, required=True, help="a folder for this model alone")
    add("--llama-cpp", type=Path, required=True, help="has bin/, and the converter at any depth")
    add("--wikitext", type=Path, required=True, help="has calibration.txt and wiki.test.raw")
    add("--imatrix-windows", type=int, default=32)
    add("--test-windows", type=int, default=12)
    add("--flags", default="", help="more flags for nybble quantize")
    add("--peer-only", nargs="+", default=[], metavar="TYPE", help="more peers, without ours")
    add("--judge", type=Path, nargs="+", default=[], metavar="GGUF", help="other files to judge")
    add("--plot", type=Path, metavar="PNG")
    add("-t", "--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    steps, points = Steps(args), {}
    print("| File | MB | KL on prose | Ours over it | KL on code | Ours over it |")
    print("|---|---|---|---|---|---|")
    for path in args.judge:
        print_row(path.name, steps.point(path))
    for quant in [*args.quants, *args.peer_only]:
        ours = None
        if quant in args.quants:
            path, costs = steps.ours(quant)
            ours = points.setdefault("ours", {})[quant] = steps.point(path)
            took = f"{costs['wall_s']:.0f} s, {costs['cpu_s']:.0f} CPU s"
            print_row(f"nybble ({took}, {costs['peak_bytes'] / 1e9:.2f} GB)", ours)
        for source in ["wiki", "own"] if ours else ["wiki"]:
            point = points.setdefault(source, {})[quant] = steps.point(steps.peer(quant, source))
            print_row(f"{quant}, {LABELS[source]}", point, ours)
    if args.plot:
        plot(points, Path(args.model).name, args.plot)


if __name__ == "__main__":
    main()
