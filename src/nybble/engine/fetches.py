"""Charges the experts that each step reads from a file to the requests in that step."""

from __future__ import annotations

from weakref import proxy

from nybble.backends.base import ExpertCounts, ExpertSource
from nybble.engine.requests import Scheduled

# With a smaller share of the experts in memory, a short step of a prompt mostly waits for the disk.
_DISK_BOUND_SHARE = 0.9


class FetchCounter:
    """`token_slope` is what a drafted token's experts add to a step, as a share of the first's."""

    def __init__(self, experts: ExpertSource, token_slope: float, resident_share: float) -> None:
        self.token_slope = token_slope
        self.is_disk_bound = resident_share < _DISK_BOUND_SHARE
        self.has_missed = False  # whether the last step had to read an expert
        self._experts = proxy(experts)  # Closing the back end frees them.
        self._before = ExpertCounts()

    def record(self, batch: list[Scheduled]) -> None:
        """The requests get even shares, which add up to the step's counts."""
        now = self._experts.counts()
        step = [after - before for after, before in zip(now, self._before, strict=True)]
        self._before, self.has_missed = now, now.n_misses > self._before.n_misses
        if not self._experts.is_bounded:
            return
        for index, item in enumerate(batch):
            pairs = zip(item.request.expert_counts, step, strict=True)
            totals = (total + (count + index) // len(batch) for total, count in pairs)
            item.request.expert_counts = ExpertCounts(*totals)
