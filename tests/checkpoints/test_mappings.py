import contextlib
import gc
import os
import re
from pathlib import Path

import pytest
from support.tiny import tiny_gguf, tiny_gpt2, tiny_llama

from nybble.checkpoints import open_checkpoint
from nybble.errors import CheckpointError
from nybble.models import build_plan, describe

pytestmark = pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs /proc")


@pytest.fixture(autouse=True)
def _without_the_collector():
    gc.disable()
    yield
    gc.enable()


def is_held(folder):
    files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return str(folder) in Path("/proc/self/maps").read_text() + "".join(files)


def resident_kib(path):
    mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    return int(re.search(r"Rss: +(\d+)", mapping)[1])


@pytest.mark.parametrize(
    "write",
    [
        tiny_gpt2,
        lambda folder: tiny_llama(folder, shards=2),
        lambda folder: tiny_gguf(folder / "m.gguf", split=8),
    ],
)
def test_files_go_with_the_checkpoint_and_the_plan(tmp_path, write):
    with open_checkpoint(write(tmp_path)) as checkpoint:
        plan = build_plan(describe(checkpoint), checkpoint)
    assert is_held(tmp_path)
    assert plan.operations[0].table.blocks.any()
    del plan
    assert not is_held(tmp_path)


def test_a_refused_file_is_let_go(tmp_path):
    path = tiny_gguf(tmp_path / "m.gguf")
    os.truncate(path, path.stat().st_size // 2)
    with contextlib.suppress(CheckpointError):
        open_checkpoint(path)
        pytest.fail("the file was not refused")
    assert not is_held(tmp_path)


def test_dropped_pages_leave_memory_and_can_be_read_again(tmp_path):
    path = tiny_llama(tmp_path, vocab_size=32768) / "model.safetensors"
    with open_checkpoint(path) as checkpoint:
        tensor = checkpoint.tensors["lm_head.weight"]
        data = tensor.blocks.tobytes()
        assert resident_kib(path) >= 8192
        tensor.rows(0, 1).drop_pages()
        assert resident_kib(path) < 256
        assert tensor.blocks.tobytes() == data
