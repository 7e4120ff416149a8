"""One model that answers requests, in this process or in a Ray actor."""

from __future__ import annotations

from contextlib import closing

from nybble.batch.records import Record, Request, refusal, success
from nybble.batch.setup import Setup
from nybble.errors import ResourceError
from nybble.llm import LLM
from nybble.protocol import ApiError, Service


class ModelWorker:
    def __init__(self, setup: Setup) -> None:
        self.llm = LLM(setup.model, **setup.load_options)
        self._service = Service(self.llm, self.llm._open().name, setup.defaults)

    async def answer(self, request: Request) -> Record:
        try:
            with closing(await self._service.open(*request.parse())) as answer:
                return success(request, await answer.whole())
        except ApiError as error:
            if fault := self.llm._gpu_fault():  # no fault of the request's, so it must run again
                raise ResourceError(f"{fault}\nThe replies so far are saved.") from None
            return refusal(request, error)
