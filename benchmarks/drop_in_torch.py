"""The ipex_llm and awq stand-ins beside LLM, and BenchmarkWrapper beside `nybble bench --config`.

python benchmarks/drop_in_torch.py FLOAT_FOLDER AWQ_FOLDER
"""

import argparse
import csv
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

from nybble.compat.awq import AutoAWQForCausalLM
from nybble.compat.ipex_llm.transformers import AutoModelForCausalLM
from nybble.compat.ipex_llm.utils import BenchmarkWrapper

N_PROMPT = 16
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}


class Clock(list):
    def put(self, ids=None):
        self.append(perf_counter())

    def end(self):
        del self[0]  # the prompt

    def rate(self):
        return (len(self) - 1) / (self[-1] - self[0])


def random_ids(n_tokens):
    return torch.randint(10, 250, (1, n_tokens))


def by_llm(llm, n_tokens, **sampling):
    clock, options = Clock(), {"temperature": 0} | sampling
    prompt = random_ids(N_PROMPT)[0].tolist()
    for _ in llm.stream(prompt, max_tokens=n_tokens, ignore_eos=True, **options):
        clock.put()
    return clock.rate()


def by_generate(model, n_tokens, **sampling):
    clock, lengths = Clock(), {"min_new_tokens": n_tokens, "max_new_tokens": n_tokens}
    ids = random_ids(N_PROMPT)
    model.generate(ids, do_sample=bool(sampling), streamer=clock, **lengths, **sampling)
    return clock.rate()


def by_forward(model, n_tokens):
    """As AutoAWQ's benchmark does it: one token a call, and torch picks the next."""
    clock, ids = Clock(), random_ids(N_PROMPT)
    for _ in range(n_tokens):
        ids = model(ids, use_cache=True)[0][:, -1].max(1)[1].unsqueeze(1)
        clock.put()
    return clock.rate()


def by_forward_alone(model, n_tokens):
    """The same calls with no choosing, which is the script's own work."""
    clock, ids = Clock(), [random_ids(N_PROMPT), *random_ids(n_tokens - 1).split(1, dim=1)]
    for each in ids:
        model(each, use_cache=True)
        clock.put()
    return clock.rate()


def in_turn(first, second, n_rounds):
    """Two lists of results. The order changes with each round."""
    results = {first: [], second: []}
    for index in range(n_rounds):
        for run in (second, first) if index % 2 else (first, second):
            results[run].append(run())
    return results[first], results[second]


def spread(values, style):
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def print_row(name, ours, base):
    ratios = [one / other for one, other in zip(ours, base, strict=True)]
    cells = [name, spread(ours, ".1f"), spread(base, ".1f"), spread(ratios, ".1%")]
    print(f"| {' | '.join(cells)} |", flush=True)


def compare_rates(ipex, awq, n_tokens, n_rounds):
    print("| Decoding, tokens/s | Stand-in | `LLM` | Ratio |\n|---|---|---|---|")
    for name, run, model, llm, sampling in [
        ("ipex_llm `generate`, greedy", by_generate, ipex, ipex.llm, {}),
        ("ipex_llm `generate`, sampled", by_generate, ipex, ipex.llm, SAMPLING),
        ("awq `generate`, greedy", by_generate, awq, awq.model.llm, {}),
        ("awq forward calls alone", by_forward_alone, awq, awq.model.llm, {}),
        ("awq forward calls and `torch.max`", by_forward, awq, awq.model.llm, {}),
    ]:
        run(model, 3, **sampling)
        ours, base = (
            partial(run, model, n_tokens, **sampling),
            partial(by_llm, llm, n_tokens, **sampling),
        )
        print_row(name, *in_turn(ours, base, n_rounds))


def by_wrapper(folder, ids, n_out):
    """Loads anew, as the command does: where the weights land in memory changes their speed."""
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    timed = BenchmarkWrapper(model)
    for _ in range(2):  # the first warms up
        timed.generate(ids, do_sample=False, min_new_tokens=n_out, max_new_tokens=n_out)
    model.llm.close()
    return 1e3 * timed.first_cost, 1e3 * timed.rest_cost_mean


def by_command(folder, pair):
    config = {"repo_id": [folder], "in_out_pairs": [pair], "warm_up": 1, "num_trials": 1}
    with TemporaryDirectory() as scratch:
        path, results = Path(scratch, "config.yaml"), Path(scratch, "results.csv")
        path.write_text("".join(f"{k}: {json.dumps(v)}\n" for k, v in config.items()), "utf-8")
        command = [sys.executable, "-m", "nybble", "bench", "--config", path, "--csv", results]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        (row,) = csv.DictReader(results.read_text("utf-8").splitlines())
    return float(row["1st token avg latency (ms)"]), float(row["2+ avg latency (ms/token)"])


def compare_timers(folder, pair, n_rounds):
    n_in, n_out = map(int, pair.split("-"))
    wrapped = partial(by_wrapper, folder, random_ids(n_in), n_out)
    ours, base = in_turn(wrapped, partial(by_command, folder, pair), n_rounds)
    print(f"\n| {pair}, ms | `BenchmarkWrapper` | `nybble bench` | Ratio |\n|---|---|---|---|")
    for index, name in enumerate(["First token", "Later tokens"]):
        print_row(name, [each[index] for each in ours], [each[index] for each in base])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("awq_model")
    parser.add_argument("-n", "--tokens", type=int, default=24)
    parser.add_argument("-r", "--rounds", type=int, default=21)
    parser.add_argument("--in-out", default="1024-128")
    parser.add_argument("--timer-rounds", type=int, default=9)
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.rounds:
        ipex = AutoModelForCausalLM.from_pretrained(args.model, load_in_4bit=True)
        awq = AutoAWQForCausalLM.from_quantized(args.awq_model, device_map="cpu")
        compare_rates(ipex, awq, args.tokens, args.rounds)
    if args.timer_rounds:
        compare_timers(str(Path(args.model).absolute()), args.in_out, args.timer_rounds)


if __name__ == "__main__":
    main()
