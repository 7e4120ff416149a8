"""Chats with images, whose tower runs on the CPU, against the CPU's exact path."""

import numpy as np
import pytest
from support.images import logits_of, picture, question
from support.towers import CASES, Reference

from nybble import LLM

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]

EXACT = {"quant": "none", "activations": "float", "threads": 1, "context": 1024}
MESSAGES = [question("Look: ", picture(83, 51, 1), " and ", picture(9, 23, 2), "Which is larger?")]


@pytest.mark.parametrize(
    ("family", "share", "image_tokens"),
    [
        ("qwen4", "all layers", None),  # Its index turns by multimodal positions too.
        ("gemma4", "all layers", 280),  # One image needs more than the usual step.
        ("gemma4", "1 layers", 280),
    ],
)
def test_logits_match_the_cpu(tmp_path, family, share, image_tokens):
    Reference(CASES[family], tmp_path)
    with LLM(tmp_path, image_tokens=image_tokens, **EXACT) as cpu:
        expected, _ = logits_of(cpu, MESSAGES)
    with LLM(tmp_path, image_tokens=image_tokens, vram_budget=share, **EXACT) as gpu:
        got, _ = logits_of(gpu, MESSAGES)
        n_layers = gpu.loaded.settings.gpu.facts["layers"]
    assert np.abs(got - expected).max() <= 2.0**-10 * n_layers**0.5 * np.abs(expected).max()
