"""Each recent family keeps the same bits, and an agent's turns read only what changed.

test_state.py goes deeper, with one model for each kind of state.
"""

import pytest
from dialogue.kit import source
from dialogue.test_agent_loop import check_ten_turns
from support.recent import RECENT_FAMILIES, save_recent
from support.reference import random_tokens
from support.same_bits import load, outcome, script_drafts
from support.tiny import N_TOKENS

pytestmark = pytest.mark.slow

PROMPT = random_tokens(300)  # It reaches into a second segment.
SEEDED = {"max_tokens": 12, "temperature": 1.0, "seed": 7, "ignore_eos": True, "logprobs": N_TOKENS}
# By the start of a family's name. The others get Qwen3.5's, which drops earlier thinking.
_TEMPLATES = {
    "gemma4": "gemma4",
    "glm": "glm",
    "gpt_oss": "gpt-oss",
    "inkling": "inkling",
    "lfm2": "lfm2.5",
    "lfm3": "lfm3",
    "nemotron": "nemotron",
}


@pytest.fixture(scope="module", params=RECENT_FAMILIES)
def family(request, tmp_path_factory):
    return request.param, save_recent(request.param, tmp_path_factory.mktemp("family"))


def test_threads_chunks_batches_prefixes_and_drafts_keep_the_bits(family, monkeypatch):
    _, folder = family
    with load(folder) as llm:
        cold = outcome(llm.generate(PROMPT, speculate=False, **SEEDED))
    with load(folder, threads=2, chunk_tokens=37) as llm:
        replies = llm.generate_many([PROMPT[9:30], PROMPT, PROMPT[5:6]], **SEEDED)
        assert outcome(replies[1]) == cold
    script_drafts(monkeypatch, PROMPT, cold[0])
    with load(folder, speculate="lookup") as llm:
        llm.generate(PROMPT[:270], max_tokens=1)
        reply = llm.generate(PROMPT, **SEEDED)
    assert outcome(reply) == cold
    assert reply.timings.cached_tokens == 270
    assert 0 < reply.timings.accepted_tokens < reply.timings.drafted_tokens


def test_ten_turns_read_only_what_changed(family):
    name, folder = family
    template = next((own for start, own in _TEMPLATES.items() if name.startswith(start)), "qwen3.5")
    with load(folder, chat_template=source(template)) as llm:
        check_ten_turns(llm, template)
