"""One prompt of a request, and the library calls that give its choices."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, NamedTuple

from nybble.engine.asynchronous import AsyncStream, complete
from nybble.engine.reply import Reply
from nybble.engine.results import Completion, Piece, TokenLogprob
from nybble.llm import LLM
from nybble.protocol.orders import Order

# Odd, so that no two choices share a seed, and large, so that nearby seeds share no choice.
_SEED_STRIDE = 0xD1342543DE82EF95


class _Call(NamedTuple):
    """Two ways to read one result. The second does not wake the loop for every token."""

    stream: AsyncStream
    reply: Reply


class Prompt:
    """With several choices, a call that generates nothing first puts the prompt in the cache."""

    def __init__(self, llm: LLM, order: Order, source: Any) -> None:
        self.source = source  # text, token ids or messages
        self.tokens: list[int] = []  # once checked
        self._llm = llm
        self._order = order
        self._calls: list[_Call] = []
        self._reading = asyncio.Lock()
        self._read: Completion | None = None

    @property
    def logprobs(self) -> list[TokenLogprob]:
        """Those of `tokens[1:]`, once a choice that echoes them has yielded anything."""
        return self._calls[0].reply.request.prompt_logprobs or []

    async def check(self) -> None:
        """Raise what the library would, and start no work."""
        order = self._order
        changes: dict[str, Any] = {"max_tokens": 0} if order.n > 1 else {}
        if order.echo and "logprobs" in order.options:
            changes["_prompt_logprobs"] = order.options["logprobs"]
        self.tokens = (await self._open(changes)).reply.request.tokens.copy()

    async def choice(self, index: int) -> AsyncIterator[Piece | Completion]:
        """The Pieces of a streamed choice, and last its Completion."""
        call = self._calls[0] if self._order.n == 1 else await self._open_sibling(index)
        if self._order.is_stream:
            async for piece in call.stream:
                yield piece
            completion = call.stream._completion
            assert completion is not None
        else:
            completion = await complete(self._llm._open().engine, call.reply)
        if self._read is not None and index == 0:  # this one answers for the work on the prompt
            before, own = self._read.timings, completion.timings
            timings = replace(
                before,
                first_token_seconds=before.first_token_seconds + own.first_token_seconds,
                decode_tokens_per_second=own.decode_tokens_per_second,
                drafted_tokens=own.drafted_tokens,
                accepted_tokens=own.accepted_tokens,
            )
            completion = replace(completion, timings=timings)
        yield completion

    def close(self) -> None:
        for call in self._calls:
            call.stream.close()

    async def _open_sibling(self, index: int) -> _Call:
        async with self._reading:
            if self._read is None:
                self._read = await complete(self._llm._open().engine, self._calls[0].reply)
        seed = self._order.options.get("seed")
        changes = {} if seed is None else {"seed": (seed + index * _SEED_STRIDE) % 2**64}
        return await self._open(changes)

    async def _open(self, changes: dict[str, Any]) -> _Call:
        options = self._order.options | changes

        def start() -> AsyncStream:
            if self._order.is_chat:
                return self._llm.achat(self.source, stream=True, **options)
            return self._llm.astream(self.tokens or self.source, **options)

        # The call itself compiles a grammar, which can take seconds.
        stream = await asyncio.to_thread(start) if self._order.is_structured else start()
        call = _Call(stream, await stream._prepare())
        self._calls.append(call)
        return call
