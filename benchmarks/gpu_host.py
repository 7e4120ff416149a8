"""The host's time for each token that a GPU decodes, with a tiny random Llama of 32 layers.

    NYBBLE_GPU=software python benchmarks/gpu_host.py

It depends on the number of dispatches, and hardly on their size. The time is the CPU time of the
thread that steps, so it covers Python, wgpu and the driver. A software adapter runs its shaders on
other threads, which do not count. Encoding is hidden while the device runs the token before.

A round trip is what a split model pays to change devices: it writes a row, runs a layer's last
operation, waits and reads a row. Its time leaves out spinning, which lasts as long as the shader.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import thread_time

import numpy as np

from nybble.backends.cpu.layouts import choose_storage
from nybble.backends.gpu import device
from nybble.backends.gpu.adapters import choose_adapter
from nybble.backends.gpu.backend import GpuBackend
from nybble.backends.lone_sequence import LoneSequence
from nybble.checkpoints import open_checkpoint
from nybble.models import build_plan, describe

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.tiny import tiny_llama

WARM_UP = 3
# As in real models, a head is whole groups of 32, which saves a dispatch.
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def measure(action, n_rounds):
    """Each round's seconds: in all, and in each kind of call to wgpu."""
    from nybble.backends.gpu.native import Queue

    def counting(name, call):
        def counted(*arguments):
            started = thread_time()
            result = call(*arguments)
            rounds[-1][name] += thread_time() - started
            return result

        return counted

    rounds = []
    calls = {name: getattr(Queue, name) for name in ("write", "encode", "submit", "wait")}
    for name, call in calls.items():
        setattr(Queue, name, counting(name, call))
    for index in range(WARM_UP + n_rounds):
        rounds.append(Counter())
        started = thread_time()
        action(index)
        seconds = thread_time() - started
        rounds[-1].update({"the rest": seconds - rounds[-1].total(), "all": seconds})
    for name, call in calls.items():
        setattr(Queue, name, call)
    return rounds[WARM_UP:]


def report(title, rounds):
    print(f"{title}, in ms: median (quartiles)")
    for kind in rounds[0]:
        low, median, high = statistics.quantiles([1000 * each[kind] for each in rounds])
        print(f"  {kind:10} {median:6.3f} ({low:.3f} to {high:.3f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--activations", choices=["int8", "float"], default="int8")
    options = parser.parse_args()
    adapter, n_steps = choose_adapter(), WARM_UP + options.tokens
    device._SPIN_S = 0

    with tempfile.TemporaryDirectory() as folder:
        model = tiny_llama(Path(folder), num_hidden_layers=options.layers, **HEADS)
        with open_checkpoint(model) as checkpoint:
            plan = build_plan(describe(checkpoint), checkpoint)
            last = max(i for i, op in enumerate(plan.operations[:-1]) if op.label == "down")
            stream = plan.operations[last].writes()[0]
            gpu = GpuBackend(
                plan,
                choose_storage(plan, "int4", options.activations),
                adapter,
                kv="float16",
                activations=options.activations,
                n_pages=-(-n_steps // GpuBackend.page_tokens),
                threads=1,
                exported=[stream],
            )

    sequence, logits = LoneSequence(gpu, n_steps), np.empty((1, gpu.n_vocab), np.float32)
    chunks = [sequence.chunk([1], position, 1) for position in range(n_steps)]
    tokens = measure(lambda i: gpu.step([chunks[i]], logits, lambda: False), options.tokens)
    print(f"{adapter}: {options.layers} layers, {gpu.n_dispatches // n_steps} dispatches a token")
    report("A token", tokens)
    row = {stream: np.ones((1, stream.width), np.float32)}
    report("A round trip", measure(lambda _: gpu.submit(last, last + 1, row, [stream]).wait(), 200))
    gpu.close()


if __name__ == "__main__":
    main()
