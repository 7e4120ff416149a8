import os
import subprocess
import sys
import textwrap

import pytest
from support.tiny import tiny_llama

from nybble import LLM


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("api"))


@pytest.fixture
def llm(folder):
    with LLM(folder, quant="none", threads=1) as llm:
        yield llm


@pytest.fixture(scope="session")
def slow_folder(tmp_path_factory):
    """A small model that takes minutes over a prompt as long as its context."""
    config = {"num_hidden_layers": 8, "hidden_size": 256, "max_position_embeddings": 100_000}
    return tiny_llama(tmp_path_factory.mktemp("slow"), **config)


@pytest.fixture
def python():
    """Runs a script in a new interpreter, which must end cleanly, and returns its output."""

    def run(script, *arguments, **variables):
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=120, env=os.environ | variables
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
