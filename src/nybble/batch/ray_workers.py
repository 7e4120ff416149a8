"""Workers that are Ray actors. Importing this imports Ray, so the session must be set up first."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nybble.batch.dispatch import Post, WorkerLost
from nybble.batch.ray_session import last_line
from nybble.batch.records import Record, Request
from nybble.batch.setup import Setup
from nybble.batch.worker import ModelWorker
from nybble.errors import CheckpointError, NybbleError, OptionError, ResourceError
from nybble.reporting import say_once

_ATTEMPTS_TO_LOAD = 3
_SLOW_START_S = 60


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._said.append(self.format(record).removeprefix("nybble: "))

    def take(self) -> list[str]:
        said, self._said = self._said, []
        return said


class ModelActor:
    """Runs on a node. Each method returns, last, the notices for the user since the one before."""

    async def load(self, setup: Setup, fingerprint: str) -> tuple[str, list[str]]:
        """Returns the name of its kernel set."""
        self._notices = _Notices()
        logging.getLogger("nybble").addHandler(self._notices)
        if setup.fingerprint() != fingerprint:
            raise CheckpointError(f"Its {setup.model} differs from the one here. Copy it again.")
        self._worker = ModelWorker(setup)
        return self._worker.llm._settings.isa, self._notices.take()

    async def answer(self, request: Request) -> tuple[Record, list[str]]:
        return await self._worker.answer(request), self._notices.take()


class _Remote:
    """One place on a node, and the actor that holds it at present."""

    def __init__(
        self, node: dict[str, Any], setup: Setup, fingerprint: str, isas: set[str]
    ) -> None:
        self._node_id = node["NodeID"]
        self._name = f"node {node['NodeManagerAddress']}"
        self._setup, self._fingerprint, self._isas = setup, fingerprint, isas
        self._actor: Any = None

    async def start(self) -> _Remote | None:
        if self._actor is not None:
            say_once(f"a worker on {self._name} died. Its requests will run again.")
        waiting = f"still waiting for a worker on {self._name}. Other jobs may hold its CPUs."
        timer = asyncio.get_running_loop().call_later(_SLOW_START_S, say_once, waiting)
        try:
            for _ in range(_ATTEMPTS_TO_LOAD):
                try:
                    await self._load()
                    return self
                except ActorUnschedulableError:
                    say_once(f"{self._name} has left the cluster.")
                    return None
                except RayTaskError as error:
                    problem = _describe(error.cause)
                    break
                except RayError as error:
                    problem = f"It died. Check its memory and its nybble. {last_line(error)}"
        finally:
            timer.cancel()
        raise ResourceError(f"The worker on {self._name} cannot load the model: {problem}")

    async def answer(self, request: Request) -> Record:
        try:
            record: Record = await _heed(self._actor.answer.remote(request))
        except RayTaskError as error:
            raise ResourceError(
                f"The worker on {self._name} failed: {_describe(error.cause)}"
            ) from None
        except RayError:
            raise WorkerLost from None
        return record

    async def _load(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)  # it may be only out of reach, and still hold the CPUs
        actors: Any = ray.remote(ModelActor)
        self._actor = actors.options(
            num_cpus=self._setup.load_options["threads"],
            scheduling_strategy=NodeAffinitySchedulingStrategy(self._node_id, soft=False),
        ).remote()
        self._isas.add(await _heed(self._actor.load.remote(self._setup, self._fingerprint)))
        if len(self._isas) > 1:
            say_once(
                f"the nodes use different kernels ({', '.join(sorted(self._isas))}), so a text may "
                "depend on the node. Set NYBBLE_ISA alike on all of them to prevent that."
            )


def find_posts(setup: Setup, fingerprint: str) -> list[Post]:
    """One worker on each node with all its CPUs, or as many as fit with the threads asked for."""
    posts: list[Post] = []
    isas: set[str] = set()
    asked = setup.load_options.get("threads")
    for node in ray.nodes():
        if node["Alive"] and (n_cpus := int(node["Resources"].get("CPU", 0))):
            threads = asked or n_cpus
            placed = setup.for_worker(threads)
            n_workers = n_cpus // threads
            if n_workers > 1 and setup.uses_gpu:
                say_once("each node gets one worker, because more would share its GPU's budget.")
                n_workers = 1
            posts += [_Remote(node, placed, fingerprint, isas).start for _ in range(n_workers)]
    if not posts:
        fix = f"Use fewer threads than {asked}" if asked else "Add a node that has CPUs"
        raise OptionError(f"No node of the Ray cluster has enough CPUs for a worker. {fix}.")
    return posts


async def _heed(call: Any) -> Any:
    result, notices = await call
    for notice in notices:
        say_once(notice)
    return result


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, NybbleError) else f"{type(error).__name__}: {error}"
