"""A checkpoint's own MTP layer: its arithmetic, and that it changes no reply."""

import functools
import itertools
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.gpu import adapter  # noqa: F401
from support.mtp import FAMILIES, MtpModel
from support.qwen3_5 import tiny_qwen3_5
from support.reference import FLOAT_TOLERANCE, random_tokens, relative_error

from nybble import LLM
from nybble.cli.facts import gather_facts
from nybble.engine.speculation import mtp
from nybble.engine.speculation.lengths import LengthChooser
from nybble.errors import CheckpointError, OptionError

pytestmark = pytest.mark.slow

PROMPT = random_tokens(20)
GREEDY = {"temperature": 0, "end_tokens": []}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family: MtpModel(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def draft_lengths(monkeypatch):
    """Takes the clock out of the choice: the steps draft these lengths in turn."""

    def set_lengths(*lengths):
        turns = itertools.cycle(lengths)

        def choose(self, chances, *others):
            length = next(turns)
            return {request: length for request, row in chances.items() if row and length}

        monkeypatch.setattr(LengthChooser, "choose", choose)

    monkeypatch.setattr("nybble.engine.speculation.drafter._LEAST_CHANCE", 0)
    return set_lengths


@pytest.fixture
def guesses(monkeypatch):
    """The length of the request and the layer's logits, for each guess."""
    seen, draw = [], mtp.draw_guess

    def record(request, task, draft, logits):
        seen.append((len(request.tokens), logits.copy()))
        return draw(request, task, draft, logits)

    monkeypatch.setattr(mtp, "draw_guess", record)
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_guesses_match_the_reference_in_both_formats(models, family, draft_lengths, guesses):
    model, expected = models(family), None
    for path in (model.folder, model.gguf):
        draft_lengths(3, 0, 0, 1, 3)
        guesses.clear()
        with LLM(path, quant="none", threads=1, speculate="mtp") as llm:
            reply = llm.generate(PROMPT, max_tokens=40, **GREEDY).tokens
        lengths = [length for length, _ in guesses]
        length = max(each for each in lengths if lengths.count(each) == 3)
        if expected is None:
            expected = model.reference(PROMPT, reply[: length - len(PROMPT)], 3)
        ours = np.array([logits for each, logits in guesses if each == length])
        assert relative_error(ours, expected) < FLOAT_TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4"])
@pytest.mark.parametrize("speculate", [None, "mtp"])
def test_replies_are_the_plain_ones(models, family, speculate, draft_lengths, monkeypatch):
    monkeypatch.setattr(mtp, "_MAX_POSITIONS", 32)
    monkeypatch.setattr(mtp, "_RECENT_TOKENS", 6)
    draft_lengths(2, 3, 1, 2, *[0] * 7, *[2] * 20)
    prompts = [PROMPT[:n] for n in (1, 5, 9, 12, 20)]
    few = {"logit_bias": dict.fromkeys(b"ab", 50), "temperature": 2, "seed": 1, "logprobs": 1}
    path, n_accepted = models(family).folder, 0
    with (
        LLM(path, threads=1, speculate=speculate) as llm,
        LLM(path, threads=1, speculate=False) as plain,
    ):
        assert llm.loaded.settings.speculate == (speculate or "mtp and lookup")
        for n, options in [(1, few), (3, few | {"grammar": "root ::= [ab]+"}), (5, GREEDY)]:
            ours, theirs = (
                each.generate_many(prompts[:n], max_tokens=60, **options) for each in (llm, plain)
            )
            assert [(r.tokens, r.logprobs) for r in ours] == [
                (r.tokens, r.logprobs) for r in theirs
            ]
            n_accepted += sum(reply.timings.accepted_tokens for reply in ours)
    assert n_accepted > 20


def test_accepted_guesses_leave_the_layer_as_plain_steps_do(models, draft_lengths, guesses):
    options = {"logit_bias": dict.fromkeys(b"ab", 50), "max_tokens": 80, **GREEDY}
    first_logits = []
    for lengths in [(1,), (4, 0, 2)]:
        draft_lengths(*lengths)
        guesses.clear()
        with LLM(models("qwen4").folder, threads=1, speculate="mtp") as llm:
            assert llm.generate(PROMPT, **options).timings.accepted_tokens
        first_logits.append({length: logits.tobytes() for length, logits in reversed(guesses)})
    one, other = first_logits
    assert len(common := one.keys() & other.keys()) > 5
    assert all(one[length] == other[length] for length in common)


def test_the_memory_figure_counts_the_layer_but_not_its_shared_matrices(models):
    model = models("qwen3_5")
    stored = load_file(model.folder / "model.safetensors")
    n_bytes = sum(v.nbytes for name, v in stored.items() if name.startswith("mtp.") and v.ndim == 2)
    kv_bytes = 4 * 1024 * 2 * 2 * 32 * 2  # sequences, positions, K and V, heads, size, float16
    facts, plain = (gather_facts(str(model.folder), "none", speculate=on) for on in (None, False))
    assert facts["mtp_bytes"] == facts["weight_bytes"] - plain["weight_bytes"]
    assert facts["mtp_bytes"] == pytest.approx(n_bytes + kv_bytes, rel=0.01)
    with LLM(model.folder, quant="none") as llm:
        assert llm.loaded.settings.weight_bytes == facts["weight_bytes"]


def test_a_layer_without_room_is_left_out_unless_it_is_asked_for(models, monkeypatch):
    monkeypatch.setattr("nybble.loading.mtp.resident_room", lambda *given: 1000)
    for speculate, expected in [(None, "lookup"), ("mtp", "mtp")]:
        with LLM(models("qwen3_5").folder, quant="none", speculate=speculate) as llm:
            assert llm.loaded.settings.speculate == expected


@pytest.mark.parametrize("damage", ["missing", "NaN"])
def test_a_damaged_layer_is_refused_only_if_it_is_asked_for(models, tmp_path, notices, damage):
    folder = shutil.copytree(models("qwen3_5").folder, tmp_path / "damaged")
    tensors, name = load_file(folder / "model.safetensors"), "mtp.layers.0.mlp.up_proj.weight"
    tensors[name] = tensors[name] * np.nan
    if damage == "missing":
        del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder, quant="int8") as llm:
        assert llm.loaded.settings.speculate == "lookup"
    assert name in notices()[0]
    with pytest.raises(CheckpointError, match=name):
        LLM(folder, quant="int8", speculate="mtp")


def test_asking_for_a_layer_that_cannot_run_is_refused(tmp_path):
    with pytest.raises(OptionError, match="has no MTP layer"):
        LLM(tiny_qwen3_5(tmp_path), speculate="mtp")


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("share", ["all layers", "1 layers"])
def test_the_layer_drafts_for_a_model_on_the_gpu(models, draft_lengths, guesses, share):
    exact, runs = {"quant": "none", "activations": "float", "threads": 1, "context": 128}, []
    for options in ({}, {"vram_budget": share}):
        draft_lengths(3, 0, 1)
        guesses.clear()
        with LLM(models("qwen3_5").folder, speculate="mtp", **exact, **options) as llm:
            tokens = llm.generate(PROMPT, max_tokens=8, **GREEDY).tokens
        runs.append((tokens, np.array([logits for _, logits in guesses])))
    (expected_tokens, expected), (tokens, logits) = runs
    assert tokens == expected_tokens
    assert relative_error(logits, expected) < FLOAT_TOLERANCE
