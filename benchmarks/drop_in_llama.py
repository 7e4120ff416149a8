"""nybble's Llama against LLM, and beside llama-cpp-python's over a chat of three turns.

python benchmarks/drop_in_llama.py MODEL.gguf --peer "PYTHON"

PYTHON is a command whose Python can import the real llama_cpp. Rounds are interleaved. Each Llama
chats in a process of its own at the thread count where it decodes fastest, and each chat has a new
system message, so that the first turn finds nothing cached.
"""

import argparse
import importlib
import json
import os
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from statistics import median

CONTEXT = 2048
SYSTEM = "Visitor {} is here. You are a museum guide who answers at length and with examples."
QUESTIONS = (
    "Tell me the history of the printing press, and how it changed schools, trade and science.",
    "How were books made before that? Describe each craft, from the parchment to the binding.",
    "Now compare those changes with the ones that the telegraph and the telephone brought.",
)


def chat(llama, visitor, n_tokens, n_turns):
    """For each turn, the seconds to the first token and the tokens a second after it."""
    messages, turns = [{"role": "system", "content": SYSTEM.format(visitor)}], []
    for question in QUESTIONS[:n_turns]:
        messages.append({"role": "user", "content": question})
        started, times, texts = time.perf_counter(), [], []
        for chunk in llama.create_chat_completion(
            messages, temperature=0, max_tokens=n_tokens, stream=True
        ):
            if text := chunk["choices"][0]["delta"].get("content"):
                times.append(time.perf_counter())
                texts.append(text)
        turns.append((times[0] - started, (len(times) - 1) / (times[-1] - times[0])))
        messages.append({"role": "assistant", "content": "".join(texts)})
    return turns


def serve(module, model, threads):
    """Answer each line of arguments for `chat` with a line of its results."""
    llama = importlib.import_module(module).Llama(
        model, n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    for line in sys.stdin:
        print(json.dumps(chat(llama, *json.loads(line))), flush=True)
    llama.close()


@contextmanager
def worker(python, module, model, threads):
    command = [*python, __file__, model, "--serve", module, "--threads", str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:

        def ask(*arguments):
            time.sleep(0.1)  # for the other process's threads to stop spinning
            print(json.dumps(arguments), file=job.stdin, flush=True)
            return json.loads(job.stdout.readline() or sys.exit(f"{module} failed."))

        ask(0, 4, 1)
        yield ask


def spread(values, form):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def against_llm(args):
    from nybble.compat.llama_cpp import Llama

    llama = Llama(args.model, n_ctx=CONTEXT, n_threads=max(args.threads), verbose=False)
    llm = llama._llm  # the same weights at the same addresses
    prompt = "1, 2, 3,"  # its time counts, so it is short; the reply has no end in sight
    options = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1}
    options["max_tokens"] = args.tokens
    pairs = {
        "Whole": (
            lambda: len(llm.generate(prompt, **options).tokens),
            lambda: llama(prompt, **options)["usage"]["completion_tokens"],
        ),
        "Streamed": (
            lambda: sum(1 for _ in llm.stream(prompt, **options)),
            lambda: sum(1 for _ in llama(prompt, stream=True, **options)) - 1,
        ),
    }
    llama(prompt, **options)
    rates = defaultdict(list)
    for index in range(2 * args.rounds):
        for name, calls in pairs.items():
            for side in (0, 1) if index % 2 else (1, 0):
                started = time.perf_counter()
                rates[name, side].append(calls[side]() / (time.perf_counter() - started))
    llama.close()
    print("| Reply | LLM, tokens/s | Llama, tokens/s | Llama's share |\n|---|---|---|---|")
    for name in pairs:
        base, ours = rates[name, 0], rates[name, 1]
        shares = [mine / plain for mine, plain in zip(ours, base, strict=True)]
        print(
            f"| {name} | {spread(base, '.1f')} | {spread(ours, '.1f')} | {spread(shares, '.1%')} |"
        )


def beside_peer(args):
    engines = {
        "nybble": ([sys.executable], "nybble.compat.llama_cpp"),
        "llama-cpp-python": (shlex.split(args.peer), "llama_cpp"),
    }
    chosen, chats = {}, defaultdict(list)
    with ExitStack() as stack:
        for name, engine in engines.items():
            asks = {n: stack.enter_context(worker(*engine, args.model, n)) for n in args.threads}
            rates = {n: ask(1, 16, 1)[0][1] for n, ask in asks.items()}
            best = max(rates, key=rates.get)
            chosen[f"{name} | {best}"] = asks[best]
        for index in range(args.rounds):
            for name in list(chosen)[:: -1 if index % 2 else 1]:
                chats[name].append(chosen[name](2 + index, args.tokens, len(QUESTIONS)))
    print("\n| Llama | Threads | First token, ms: turn 1 | Turn 2 | Turn 3 | Decode, tokens/s |")
    print("|---|---|---|---|---|---|")
    for name, rounds in chats.items():
        turns = zip(*rounds, strict=True)
        cells = [spread([1e3 * wait for wait, _ in turn], ".0f") for turn in turns]
        cells.append(spread([rate for turns in rounds for _, rate in turns], ".1f"))
        print(f"| {name} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peer", help="without it, only Llama against LLM")
    parser.add_argument("-n", "--tokens", type=int, default=48)
    parser.add_argument("-t", "--threads", type=int, nargs="+", help="the counts to try")
    parser.add_argument("-r", "--rounds", type=int, default=4)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    n_cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    args.threads = args.threads or sorted({max(1, n_cpus // 2), n_cpus})
    if args.serve:
        serve(args.serve, args.model, args.threads[0])
        return
    print(f"Medians (lowest to highest); replies of {args.tokens} tokens.\n")
    against_llm(args)
    if args.peer:
        beside_peer(args)


if __name__ == "__main__":
    main()
