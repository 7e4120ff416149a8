import re
import sys
from unittest import mock

import pytest
from support.tiny import tiny_llama

from nybble import LLM
from nybble.cli import progress as display
from nybble.cli.app import dispatch
from nybble.errors import OptionError
from nybble.quantize.job.config import read_config
from nybble.quantize.job.store import Store
from nybble.reporting import progress


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ({}, ("best", "gguf", "Q4_K_M")),
        ({"method": "awq", "quant": "q4_0"}, ("awq", "gguf", "Q4_0")),
        ({"quant": "q5_k"}, ("best", "gguf", "Q5_K_M")),
        ({"quant": "int4"}, ("best", "awq", "int4")),
        ({"group": 64}, ("best", "awq", "int4")),
        ({"group": 64, "method": "gptq"}, ("gptq", "gptq", "int4")),
        ({"quant": "int3"}, ("best", "gptq", "int3")),
        ({"format": "gptq"}, ("best", "gptq", "int4")),
        ({"output": "x-Q8_0.gguf"}, ("best", "gguf", "Q8_0")),
        ({"output": "x.iq3_xxs.imatrix.GGUF"}, ("best", "gguf", "IQ3_XXS")),
        ({"output": "x_bf16_q5_k.gguf"}, ("best", "gguf", "Q5_K_M")),
        ({"output": "seq2_small-f16-tuned.gguf"}, ("best", "gguf", "Q4_K_M")),
        ({"output": "x-Q8_0.gguf", "quant": "Q4_0"}, ("best", "gguf", "Q4_0")),
        ({"output": "x-Q4_K_XL.gguf", "size": "9GB"}, ("best", "gguf", None)),
    ],
)
def test_flags_imply_the_rest(flags, chosen):
    config = read_config(**{"model": "model", "output": "out"} | flags)
    assert (config.method, config.format, config.quant) == chosen


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"quant": "Q4_0", "group": 64}, "--group is for awq and gptq"),
        ({"method": "rtn", "calibration": "text"}, "Leave --calibration out"),
        ({"method": "rtn", "windows": 8}, "Leave --windows out"),
        ({"calibration": "text", "seed": 0}, "nothing is random"),
        ({"format": "gguf", "quant": "int4"}, "does not fit the gguf format"),
        ({"format": "awq", "quant": "Q4_0"}, "does not fit the awq format"),
        ({"format": "awq", "quant": "int8"}, r"awq takes int4\.$"),
        ({"output": "x-Q4_K_S.gguf"}, "states the type Q4_K_S"),
        ({"quant": "IQ2_S"}, "or give --size. IQ2_M is mostly of IQ2_S matrices"),
        ({"output": "x-f16.gguf"}, "states the type F16"),
        ({"size": "9GB", "quant": "Q4_0"}, "either --size or --quant"),
        ({"size": "9GB", "format": "awq"}, "only a GGUF file"),
        ({"size": "9GB", "group": 64}, "--group is for awq and gptq"),
        ({"size": "9"}, "needs a unit, as in 9GB"),
        ({"size": "8.5"}, "needs a unit, as in 8.5GB"),
        ({"size": "9,5GB"}, "--size must be"),
        ({"group": 48}, "--group must be one of 128, 64, 32"),
        ({"method": "fast"}, "--method must be"),
        ({"windows": 0}, "--windows must be"),
        ({"seed": -1}, "--seed must be"),
        ({"threads": 0}, "threads must be"),
        ({"output": "out.gguf", "format": "awq"}, "is a folder"),
        ({"output": "out/"}, "is one file"),
        ({"output": "no/such/out"}, "There is no folder"),
        ({"output": "x" * 5000 + "/out"}, "There is no folder"),
        ({"output": "out.safetensors"}, "lone safetensors file"),
        ({"output": ""}, "-o needs"),
    ],
)
def test_a_flag_works_or_is_refused(flags, cause):
    with pytest.raises(OptionError, match=cause):
        read_config(**{"model": "model", "output": "out"} | flags)


@pytest.mark.parametrize("flags", ["--windows 2 --seed 3", "--method rtn --format gptq -t 1"])
def test_the_command_writes_a_model_and_prints_its_cost(
    tmp_path, monkeypatch, capsys, notices, flags
):
    model, output = tiny_llama(tmp_path / "model", max_position_embeddings=64), tmp_path / "out"
    arguments = ["nybble", "quantize", str(model), "-o", str(output), *flags.split()]
    monkeypatch.setattr(sys, "argv", arguments)
    assert dispatch() == 0
    printed = capsys.readouterr().out
    assert not any("int8" in notice for notice in notices())
    assert re.search(r"size: [\d.]+ kB, [\d.]+ bits per weight\nmean KL .*: 0\.\d+ ± ", printed)
    with LLM(output) as llm:
        assert len(llm.generate("Hi", max_tokens=3, ignore_eos=True).tokens) == 3


def test_an_interrupted_command_says_how_to_resume(tmp_path, monkeypatch, capsys):
    model, output = tiny_llama(tmp_path / "model", max_position_embeddings=64), tmp_path / "out"
    arguments = ["nybble", "quantize", str(model), "-o", str(output), "--method", "rtn"]
    monkeypatch.setattr(sys, "argv", arguments)
    monkeypatch.setattr(Store, "finish_stage", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        dispatch()
    assert f"{output}.partial, and the same command resumes it" in capsys.readouterr().err


def test_a_log_gets_a_line_now_and_then_with_the_time_left(monkeypatch, capsys):
    clock = iter([0, 10, 600, 601])
    with monkeypatch.context() as patch, display.lasting_progress():
        patch.setattr(display.time, "monotonic", lambda: next(clock))
        with progress("Quantizing", 100, "weights") as advance:
            for amount in (5, 5, 1):
                advance(amount)
    assert capsys.readouterr().err == "Quantizing: 10%, about 1:30:00 left\n"
