"""Checks an installed nybble on this machine, with no download and no torch.

    python tests/platforms/smoke.py [KERNEL_SET...]

Every kernel set that the CPU offers must give the logits that numpy does, and the ones named must
be among them. Needs the `gguf` package.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.numpy_llama import TOKENS, write_cases
from support.reference import relative_error

from nybble import LLM
from nybble.backends.cpu import available_isas


def check_logits(isa, case):
    os.environ["NYBBLE_ISA"] = isa
    with LLM(case.path, **case.options) as llm:
        logits = llm.logits(TOKENS)
        first = llm.logits(TOKENS[:1])
    del os.environ["NYBBLE_ISA"]
    error = relative_error(logits, case.expected)
    print(f"{isa:9} {case.name:24} error {error:.5f}, limit {case.tolerance}", flush=True)
    assert error < case.tolerance
    assert np.array_equal(first[0], logits[0]), "one token and many give different bits"


def check_command(model):
    with LLM(model) as llm:
        reply = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=16, temperature=0)
    flags = ["-p", "Hi", "-n", "16", "--temp", "0"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "nybble", "run", model, *flags], stdin=subprocess.DEVNULL
    )
    # Windows ends lines in its own way.
    assert printed.decode().replace("\r", "") == reply.text.replace("\r", "") != ""


def main(required):
    isas = available_isas()
    assert set(required) <= set(isas), f"expected the kernel sets {required}, found {isas}"
    with tempfile.TemporaryDirectory() as folder:
        cases = write_cases(Path(folder))
        for isa in isas:
            for case in cases:
                check_logits(isa, case)
        check_command(cases[0].path)
    print("ok")


if __name__ == "__main__":
    main(sys.argv[1:])
