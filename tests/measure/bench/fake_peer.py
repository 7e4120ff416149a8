"""Stands in for the benchmarks of llama.cpp or ik_llama.cpp, with their help and output formats.

Flash attention doubles its prefill and halves its decoding, and repacking triples both.
"""

import json
import os
import sys
import time

kind, words = globals()["KIND"], sys.argv[1:]
folder, name = os.path.split(sys.argv[0])
is_batched = "batched" in name

if words == ["--help"]:
    if is_batched:
        print("-npl n0,n1,...\n-fa,   --flash-attn [on|off|auto]")
        print("  -rtr,  --run-time-repack" if kind == "ik" else "")
    elif kind == "ik":
        print("  -p, --n-prompt <n>\n  -gp <pp,tg>\n  -fa, --flash-attn <0|1>")
        print("  -rtr, --run-time-repack <0|1>\n  -dev, --device")
    else:
        print("  --no-warmup\n  -p, --n-prompt <n>\n  -d, --n-depth <n>")
        print("  -fa, --flash-attn <on|off|auto>")
    sys.exit()

with open(os.path.join(folder, "calls"), "a") as log:
    is_first = log.tell() == 0
    print(*words[2:], file=log)
if kind == "failing":
    sys.exit("noise\n" * 50 + "error: failed to load model")
if kind == "mute" or (kind == "hasty" and is_first):
    sys.exit()
if kind == "stuck":
    with open(os.path.join(folder, "draft"), "w") as draft:
        draft.write(str(os.getpid()))
    os.rename(draft.name, os.path.join(folder, "pid"))
    time.sleep(100)

flags = dict(zip(words, [*words[1:], "1"], strict=True))
attention = 2 if flags.get("-fa") in ("1", "on") else 1
repacking = 3 if flags.get("-rtr") == "1" else 1
prefill, decode = 100 * attention * repacking, 10 / attention * repacking

if is_batched:
    print("|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |")
    print("|-------|--------|------|--------|----------|----------|----------|----------|")
    print("", flags["-npp"], flags["-ntg"], flags["-npl"], 0, 1, prefill, 1, decode, "", sep="| ")
    sys.exit()

# The warm-up's two tokens get a rate that would show if it were taken for the result.
tests = [(int(n), 0, 1e6 if n == "2" else prefill) for n in flags["-p"].split(",")]
tests += [(0, int(flags["-n"]), decode), (*map(int, flags.get("-gp", "0,0").split(",")), decode)]
print("[")
for n_prompt, n_gen, rate in tests:
    if n_prompt or n_gen:
        row = {"build_commit": "0", "n_prompt": n_prompt, "n_gen": n_gen, "avg_ts": rate}
        print("============ Repacked 9 tensors\n" * (kind == "ik") + json.dumps(row, indent=2))
print("]")
