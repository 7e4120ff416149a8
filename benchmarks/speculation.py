"""Decode speed with speculation, as a multiple of the plain speed, on a few fixed tasks.

In each round the ways take turns to go first, and all must give the same tokens. A speed is the
tokens after the first over the time that a reader waited for them. The targets for lookup on
SmolLM2-360M-Instruct are 1.6 on tasks that quote their input and 0.97 on free prose.

python benchmarks/speculation.py MODEL [--draft MODEL]
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack
from statistics import median
from time import perf_counter
from typing import NamedTuple

from speculation_tasks import PROSE, QUOTING

from nybble import LLM

TASKS = QUOTING | PROSE
GROUPS = {"**all that quote**": QUOTING, "**all free prose**": PROSE}


class Run(NamedTuple):
    tokens: list[int]
    seconds: float
    n_drafted: int
    n_accepted: int


def run(llm, prompt, **options):
    started = perf_counter()
    reply = llm.chat([{"role": "user", "content": prompt}], **options)
    timings = reply.timings
    seconds = perf_counter() - started - timings.first_token_seconds
    return Run(reply.tokens, seconds, timings.drafted_tokens, timings.accepted_tokens)


def measure(ways, n_rounds, **options):
    """For each way, its rounds, each with a Run for each task."""
    rounds = defaultdict(lambda: [{} for _ in range(n_rounds)])
    names = list(ways)
    for index in range(n_rounds):
        for turn, (task, prompt) in enumerate(TASKS.items(), index):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                speculate = name != "plain"
                result = run(ways[name], prompt, speculate=speculate, **options)
                rounds[name][index][task] = result
            if len({tuple(rounds[name][index][task].tokens) for name in names}) > 1:
                raise SystemExit(f"Speculation changed the reply to {task!r}.")
    return rounds


def cells(rounds, tasks):
    def seconds(way):
        return [sum(runs[task].seconds for task in tasks) for runs in rounds[way]]

    n_tokens = sum(len(rounds["plain"][0][task].tokens) - 1 for task in tasks)
    yield f"{n_tokens / median(seconds('plain')):.1f}"
    for way in [way for way in rounds if way != "plain"]:
        ratios = [plain / own for plain, own in zip(seconds("plain"), seconds(way), strict=True)]
        yield f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        runs = [runs[task] for runs in rounds[way] for task in tasks]
        n_drafted = sum(each.n_drafted for each in runs)
        n_accepted = sum(each.n_accepted for each in runs)
        yield f"{n_accepted / n_drafted:.0%} of {n_drafted}" if n_drafted else "none drafted"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", help="a smaller model with the same vocabulary")
    parser.add_argument("--quant", default="auto")
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("-n", "--tokens", type=int, default=112)
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-r", "--rounds", type=int, default=5)
    args = parser.parse_args()
    with ExitStack() as stack:

        def load(speculate):
            llm = LLM(args.model, quant=args.quant, threads=args.threads, speculate=speculate)
            return stack.enter_context(llm)

        ways = dict.fromkeys(("plain", "lookup"), load("lookup"))
        if args.draft:
            ways["draft model"] = load(args.draft)
        rounds = measure(ways, args.rounds, max_tokens=args.tokens, temperature=args.temp, seed=1)

    head = ["Task", "Plain, tokens/s"]
    for way in list(ways)[1:]:
        head += [f"{way.capitalize()}, times plain", "Accepted"]
    rows = {task: [task] for task in TASKS} | GROUPS
    table = [head, ["---"] * len(head)]
    table += [[name, *cells(rounds, tasks)] for name, tasks in rows.items()]
    for row in table:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
