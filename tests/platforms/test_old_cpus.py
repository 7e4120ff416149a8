"""The package on emulated CPUs, where an instruction that they lack kills the process."""

import json
import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import outside
from support.numpy_llama import TOKENS, write_cases
from support.reference import relative_error

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
)

PROGRAM = """
import json, sys
import numpy as np
from nybble import LLM
from nybble.backends.cpu import available_isas

tokens, models = json.load(sys.stdin)
for index, (path, options) in enumerate(models):
    with LLM(path, **options) as llm:
        np.save(f"{index}.npy", llm.logits(tokens))
        llm.generate("Hi", max_tokens=4, temperature=0.8, top_p=0.9, seed=0)
print(*available_isas())
"""


@pytest.mark.parametrize("cpu", ["Nehalem", "SandyBridge"], ids=["no AVX", "AVX but no AVX2"])
def test_old_cpu_gets_right_logits_from_the_portable_kernels_and_one_warning(cpu, tmp_path):
    if "OPENBLAS_CORETYPE" in os.environ:
        pytest.skip("OPENBLAS_CORETYPE makes numpy use instructions that the emulated CPU lacks")
    qemu = shutil.which("qemu-x86_64")
    if not qemu:
        outside.absent("needs qemu-x86_64, from Debian's qemu-user")
    cases = write_cases(tmp_path)
    done = subprocess.run(
        [qemu, "-cpu", cpu, sys.executable, "-c", PROGRAM],
        input=json.dumps([TOKENS, [(str(case.path), case.options) for case in cases]]),
        env={name: value for name, value in os.environ.items() if name != "NYBBLE_ISA"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["portable"]
    assert done.stderr.count("the slow portable kernels run") == 1
    for index, case in enumerate(cases):
        logits = np.load(tmp_path / f"{index}.npy")
        assert relative_error(logits, case.expected) < case.tolerance, case.name
