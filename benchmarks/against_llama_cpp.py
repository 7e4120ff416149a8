"""Time nybble's public API beside llama-bench, interleaved, on one GGUF file.

python benchmarks/against_llama_cpp.py MODEL.gguf PATH/TO/llama-bench
"""

import argparse
import json
import random
import statistics
import subprocess
import time

from nybble import LLM


def time_ours(llm, rng, n_prompt, n_new):
    def seconds(n_tokens, max_tokens):
        prompt = rng.sample(range(300, 30_000), n_tokens)
        start = time.perf_counter()
        result = llm.generate(prompt, max_tokens=max_tokens, ignore_eos=True)
        assert result.timings.cached_tokens == 0
        return time.perf_counter() - start

    return n_prompt / seconds(n_prompt, 1), n_new / seconds(1, n_new)


def time_peer(args):
    command = [args.peer, "-m", args.model, "-t", args.threads, "-p", args.prompt, "-n", args.new]
    command += ["-fa", "0,1", "-r", 1, "-o", "json"]
    rows = json.loads(
        subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    )
    return [max(row["avg_ts"] for row in rows if row[key]) for key in ("n_prompt", "n_gen")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("peer")
    for name, default in {"threads": 2, "prompt": 512, "new": 128, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    rng = random.Random(0)
    with LLM(args.model, threads=args.threads) as llm:
        time_ours(llm, rng, 64, 4)
        rounds = [
            (time_ours(llm, rng, args.prompt, args.new), time_peer(args))
            for _ in range(args.rounds)
        ]
    for index, work in enumerate(["prefill", "decode"]):
        ours, peer = ([pair[side][index] for pair in rounds] for side in (0, 1))
        ratios = [a / b for a, b in zip(ours, peer, strict=True)]
        print(
            f"{work}: {statistics.median(ours):.1f} against {statistics.median(peer):.1f} tokens/s,"
            f" ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
