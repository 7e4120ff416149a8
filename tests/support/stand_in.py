"""A second CPU back end in the GPU's place, so that splits can be run without shaders."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

from nybble.backends.base import NO_STATE
from nybble.backends.cpu import CpuBackend
from nybble.backends.cpu.experts import routed_experts
from nybble.backends.split import SplitBackend
from support.splits import never, new_pages, on_cpu


class StandIn:
    """It works only when waited for, and only on what it was given."""

    max_logit_rows = 16
    n_pages = 8
    is_encoder = False

    def __init__(self, inner, exported, calls):
        self.inner, self.exported, self.calls = inner, exported, calls
        self.allocate_state, self.states, self.queue = count(5).__next__, {}, []
        if inner.groups:
            new_pages(inner, self.n_pages)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def begin(self, chunks, logits):
        assert sum(chunk.n_outputs for chunk in chunks) <= self.max_logit_rows
        self.calls.append("begin")
        self.queue.clear()
        is_hidden = logits.shape[1] != self.n_vocab
        self.inner.begin(list(map(self.with_own_states, chunks)), None if is_hidden else logits)

    def with_own_states(self, chunk):
        """A GPU can update a state in place, which takes the core a new one."""
        if not self.state_bytes:
            return chunk
        state = self.states.get(chunk.state, NO_STATE)
        self.states[chunk.next_state] = self.inner.allocate_state()
        return replace(chunk, state=state, next_state=self.states[chunk.next_state])

    def submit(self, start, stop, inputs, outputs):
        assert set(outputs) <= {*self.exported, self.hidden}
        self.calls.append("submit")
        self.queue.append((start, stop, inputs))
        return SimpleNamespace(wait=lambda should_stop: self.wait(outputs))

    def wait(self, outputs):
        self.calls.append("wait")
        while self.queue:
            start, stop, inputs = self.queue.pop(0)
            for buffer, rows in inputs.items():
                self.inner.rows(buffer)[:] = rows
            self.inner.run(start, stop, never)
        return {buffer: self.inner.rows(buffer).copy() for buffer in outputs}


def start(split, calls=None, quant="none", activations="float"):
    """Its hot experts never move."""
    calls = [] if calls is None else calls
    gpu = on_cpu(split.gpu.plan, quant, activations, split.gpu.storages)
    options = {"quant": quant, "activations": activations, "storages": split.cpu.storages}
    cpu = CpuBackend(split.cpu.plan, **options, lazy_experts=True)
    for group in range(len(cpu.groups)):
        cpu.allocate_page(group)  # so that a page's two numbers differ
    run = cpu.run
    cpu.run = lambda *arguments: calls.append("cpu") or run(*arguments)
    stored = routed_experts(split.cpu.plan.operations)
    backend = SplitBackend(StandIn(gpu, split.exported, calls), cpu, split.stages, stored)
    if backend.mixtures:
        backend.mixtures.hot_set.review = lambda: None
    return backend
