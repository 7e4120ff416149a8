"""Calibration text that the model writes itself."""

from __future__ import annotations

import asyncio
import random
from typing import Any

import numpy as np

from nybble.engine.options import NEUTRAL_OPTIONS
from nybble.errors import TemplateError
from nybble.llm import LLM
from nybble.quantize.job import seed_texts
from nybble.quantize.job.config import QuantizeConfig
from nybble.quantize.job.encoder import N_HELD_OUT, Encoder, Windows
from nybble.quantize.source import Source
from nybble.reporting import Advance, progress, say_once, silence

_CACHE_BYTES = 2_000_000_000  # The windows in progress share this much KV cache.
# Many short passages cover more subjects than a few long ones, and more of them run at once.
_PIECES = 2  # of a window, each of which is written by itself
_LOOP_TOKENS = 24  # A passage ends where this many tokens come a second time.
# Held-out text stays close to the model's own distribution, whatever its generation config prefers.
_SAMPLING = {**NEUTRAL_OPTIONS, "min_p": 0.01, "repeat_penalty": 1.05}
# People's text surprises a model more than its own does. Text that is sampled a little hot has
# a third more different tokens, and calibrates better even for ordinary prose and code.
_HOT_SAMPLING = _SAMPLING | {"temperature": 1.2, "min_p": 0.002}


def write_windows(config: QuantizeConfig, source: Source, encoder: Encoder) -> Windows:
    """The held-out windows depend only on the seed, so the reports of all methods compare."""
    kinds = _encode_seed_texts(encoder, random.Random(config.seed))
    numbers = [*range(N_HELD_OUT, N_HELD_OUT + config.n_windows), *range(N_HELD_OUT)]
    n_tokens = len(numbers) * encoder.n_tokens
    with silence():  # A notice of quantizing on load would seem to be about the output.
        llm = LLM(config.model, threads=config.threads, context=encoder.n_tokens, lora=config.lora)
    with llm, progress("Preparing: writing text", n_tokens, "tokens") as advance:
        writer = _TextWriter(llm, encoder, kinds, config.seed, advance)
        return np.array(asyncio.run(writer.windows(numbers)), np.int32).reshape(len(numbers), -1)


def _encode_seed_texts(encoder: Encoder, rng: random.Random) -> list[list[list[int]]]:
    """For each kind of text, its seed texts in a random order."""
    prose, code, foreign = (
        [list(encoder.text([text])) for text in texts]
        for texts in (seed_texts.PROSE, seed_texts.CODE, seed_texts.OTHER_LANGUAGES)
    )
    chats = []
    if encoder.has_template:
        try:
            chats = [
                encoder.chat([{"role": "user", "content": text}], opens_reply=True)
                for text in seed_texts.QUESTIONS
            ]
        except TemplateError as error:
            say_once(f"the calibration text will hold no chats. {error}")
    for kind in (prose, code, foreign, chats):
        rng.shuffle(kind)
    kinds = [prose[::3], code[::2], chats[::2], foreign]
    kinds += [prose[1::3], code[1::2], chats[1::2], prose[2::3]]
    return [kind for kind in kinds if kind]


class _TextWriter:
    def __init__(
        self, llm: LLM, encoder: Encoder, kinds: list[list[list[int]]], seed: int, advance: Advance
    ) -> None:
        self._llm, self._encoder, self._kinds = llm, encoder, kinds
        self._seed, self._advance = seed, advance

    async def windows(self, numbers: list[int]) -> list[int]:
        """Their tokens, end to end."""
        piece_bytes = self._llm.loaded.settings.costs.kv_bytes * self._encoder.n_tokens // _PIECES
        places = asyncio.Semaphore(max(1, _CACHE_BYTES // max(1, piece_bytes)))

        async def in_turn(number: int) -> list[int]:
            async with places:
                return await self._piece(number)

        pieces = (in_turn(_PIECES * number + i) for number in numbers for i in range(_PIECES))
        return [token for piece in await asyncio.gather(*pieces) for token in piece]

    async def _piece(self, number: int) -> list[int]:
        """Passages of one kind, until it is full."""
        rng = random.Random(f"{self._seed} {number}")
        turn = number // len(self._kinds)
        # Each turn starts one kind later, so that every kind also opens windows.
        choices, encoder = self._kinds[(number + turn) % len(self._kinds)], self._encoder
        place = number % _PIECES
        n_tokens = len(range(place, encoder.n_tokens, _PIECES))
        sampling = _SAMPLING if number < _PIECES * N_HELD_OUT else _HOT_SAMPLING
        tokens: list[int] = []
        seed_text = choices[turn % len(choices)]
        while len(tokens) < n_tokens:
            joint = encoder.separator if tokens or place else encoder.start
            self._extend(tokens, joint + seed_text, n_tokens)
            if len(tokens) < n_tokens:
                prompt = encoder.start + seed_text
                await self._continue(
                    tokens, n_tokens, prompt, sampling | {"seed": rng.getrandbits(64)}
                )
            seed_text = rng.choice(choices)
        return tokens

    async def _continue(
        self, tokens: list[int], n_tokens: int, prompt: list[int], sampling: dict[str, Any]
    ) -> None:
        seen = set()
        async with self._llm.astream(
            prompt, **sampling | {"max_tokens": n_tokens - len(tokens)}
        ) as pieces:
            async for piece in pieces:
                self._extend(tokens, [piece.token], n_tokens)
                if (tail := tuple(tokens[-_LOOP_TOKENS:])) in seen:
                    break
                seen.add(tail)

    def _extend(self, tokens: list[int], more: list[int], n_tokens: int) -> None:
        more = more[: n_tokens - len(tokens)]
        tokens += more
        self._advance(len(more))
