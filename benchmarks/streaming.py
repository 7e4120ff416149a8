"""Streamed experts against the same model in memory, or against llama.cpp on a larger one.

python benchmarks/streaming.py MODEL.gguf [--shares 0.25 0.33] [--in-out 4096-64]
python benchmarks/streaming.py MODEL.gguf --memory-budget 8GB
python benchmarks/streaming.py MODEL.gguf --against PATH/TO/llama-bench

Every run is a new process. Before a streamed one, the file is dropped from the system's cache.
Each decoded token is a new random one, because a reply of random weights would repeat itself and
so choose the same experts. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from statistics import median
from time import perf_counter, time

_READ_BYTES, _N_READERS = 1 << 20, 8


def drop_from_cache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(path, seconds=0.5):
    """Bytes a second, from direct reads at random places by several threads."""
    from nybble import _core

    file = os.open(path, os.O_RDONLY | os.O_DIRECT)
    starts = range(0, os.path.getsize(path) - _READ_BYTES, _READ_BYTES)
    hole, places = -1, []
    for start in starts:  # A shaped file may have holes, which are read without the disk.
        hole = hole if hole > start else os.lseek(file, start, os.SEEK_HOLE)
        places += [start] * (hole >= start + _READ_BYTES)

    def read(_):
        # A read into small pages is cut into many requests, and the disk would seem slower.
        buffer, choose, n_bytes = _core.allocate(4 * _READ_BYTES), random.Random().choice, 0
        buffer = buffer[:_READ_BYTES]
        while perf_counter() < started + seconds:
            n_bytes += os.preadv(file, [buffer], choose(places))
        return n_bytes

    started = perf_counter()
    with ThreadPoolExecutor(_N_READERS) as pool:
        rate = sum(pool.map(read, range(_N_READERS))) / (perf_counter() - started)
    os.close(file)
    return rate


def trial(path, budget, n_in, n_out, launched):
    from nybble import LLM
    from nybble.machine import peak_memory

    draw = random.Random(0).randrange

    def force_random_token(tokens, logits):
        logits[draw(300, len(logits))] = 1e9
        return logits

    with LLM(path, memory_budget=budget, context=n_in + n_out + 1, speculate=False) as llm:
        settings = llm.loaded.settings
        options = {"ignore_eos": True, "temperature": 0, "process_logits": force_random_token}
        llm.generate([draw(300, settings.n_vocab) for _ in range(8)], max_tokens=1, **options)
        first_token = time() - launched
        llm.loaded.finish_loading()
        prompt = [draw(300, settings.n_vocab) for _ in range(n_in)]
        prefill = llm.generate(prompt, max_tokens=1, **options).timings
        decode = llm.generate(prompt[-1:], max_tokens=n_out, **options).timings
    forecast = settings.streaming
    chosen_bytes = forecast.read_bytes_per_token / (1 - forecast.resident_share) if forecast else 0
    return {
        "first token": first_token,
        "prefill": prefill.prefill_tokens_per_second,
        "decode": decode.decode_tokens_per_second,
        "share": forecast.resident_share if forecast else 1,
        "hit rate": decode.expert_hit_rate,
        "missed": chosen_bytes * (1 - decode.expert_hit_rate),
        "predicted": forecast and forecast.tokens_per_second,
        "peak": peak_memory(),
    }


def run(path, budget, n_in, n_out, *, is_cold=True):
    if is_cold:
        drop_from_cache(path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(trial, path, budget, n_in, n_out, time()).result()
    return result | {"disk": disk_rate(path)} if is_cold else result


def run_peer(program, path, n_in, n_out):
    """Repacking would copy all the weights into memory, so it is off where the program has it."""
    drop_from_cache(path)
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    flags = ["--repack", "0"] * ("--repack" in usage)
    sizes = ["-p", str(n_in), "-n", str(n_out), "-r", "1", "--no-warmup"]
    command = [program, "-m", path, *sizes, *flags, "-o", "json"]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {"prefill" if row["n_prompt"] else "decode": row["avg_ts"] for row in rows}


def show(label, values, unit=""):
    values = list(values)
    print(f"  {label:<34}{median(values):8.2f} ({min(values):.2f} to {max(values):.2f}) {unit}")


def report(runs):
    show("disk", (each["disk"] / 1e9 for each in runs), "GB/s")
    show("process start to first token", (each["first token"] for each in runs), "s")
    show("peak memory", (each["peak"] / 1e9 for each in runs), "GB")
    show("share of the experts in memory", (each["share"] for each in runs))
    show("hit rate in decoding", (each["hit rate"] for each in runs))
    for phase in ("prefill", "decode"):
        show(phase, (each[phase] for each in runs), "tokens/s")
    if all(each["predicted"] for each in runs):
        show("predicted over decode", (each["predicted"] / each["decode"] for each in runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--shares", nargs="+", type=float, default=[1 / 3], help="of the file")
    parser.add_argument("--memory-budget", help="run only this budget, and nothing in memory")
    parser.add_argument("--against", metavar="LLAMA_BENCH")
    parser.add_argument("--in-out", default="4096-64")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    path, sizes, rounds = args.model, [int(n) for n in args.in_out.split("-")], range(args.rounds)

    from nybble.machine import describe

    print(f"{describe()['cpu']}; a file of {os.path.getsize(path) / 1e9:.2f} GB")
    if args.against or args.memory_budget:
        pairs = [
            (
                run(path, args.memory_budget, *sizes),
                args.against and run_peer(args.against, path, *sizes),
            )
            for _ in rounds
        ]
        report([ours for ours, _ in pairs])
        for phase in ("prefill", "decode") if args.against else ():
            show(f"{phase} over llama.cpp's", (ours[phase] / peer[phase] for ours, peer in pairs))
        return
    budgets = [int(share * os.path.getsize(path)) for share in args.shares]
    table = [
        [run(path, None, *sizes, is_cold=False), *(run(path, each, *sizes) for each in budgets)]
        for _ in rounds
    ]
    for index, budget in enumerate(budgets, 1):
        print(f"A budget of {budget / 1e9:.2f} GB")
        pairs = [(row[0], row[index]) for row in table]
        report([streamed for _, streamed in pairs])
        show("prefill over that in memory", (b["prefill"] / a["prefill"] for a, b in pairs))
        # The allowance is the time in memory, plus the missed bytes at 80% of the disk's rate.
        allowed = [1 / a["decode"] + b["missed"] / (0.8 * b["disk"]) for a, b in pairs]
        times = [1 / streamed["decode"] for _, streamed in pairs]
        show("a token's time over its allowance", map(float.__truediv__, times, allowed))


if __name__ == "__main__":
    main()
