"""Streaming for mixtures so tiny that any real budget would hold all their experts."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from nybble import LLM, _core
from nybble.backends.cpu.experts import ExpertBounds
from nybble.loading.budget import MemoryNeeds


@contextmanager
def streamed(model, **options):
    """An LLM with room for one expert of each size. It checks that experts were read."""
    allot = MemoryNeeds.allot

    def allot_no_room(*arguments):
        bounds = ExpertBounds(room_bytes=1, n_buffers=2, is_short=True)
        changes = {"expert_bounds": bounds, "step_tokens": _core.MAX_STEP_TOKENS}
        return replace(allot(*arguments), resident_share=0.1, **changes)

    with patch.object(MemoryNeeds, "allot", allot_no_room):
        llm = LLM(model, memory_budget="2GB", **options)
    with llm:
        yield llm
        assert llm.loaded.engine.backend.experts.counts().n_misses
