"""A model's MTP layer in the core. It reads the model's hidden states, embedding and head."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from nybble.backends.base import Chunk
from nybble.backends.cpu.backend import CpuBackend
from nybble.models.mtp import MtpPlan
from nybble.models.operations import Buffer

ModelRows = Callable[[Buffer], NDArray[np.float32]]  # a buffer, as the model's last step left it


class CpuMtpLayer:
    """Implements MtpLayer. `backend` has loaded `plan.plan`."""

    def __init__(self, plan: MtpPlan, backend: CpuBackend, model_rows: ModelRows) -> None:
        self.backend = backend
        self._model_rows = model_rows
        # The Plan itself would keep the checkpoint's files mapped.
        self._embedded, self._joined, self._hidden = plan.embedded, plan.joined, plan.hidden
        self._n_operations = len(plan.plan.operations)

    def model_hidden(self) -> NDArray[np.float32]:
        return self._model_rows(self._hidden)

    def step(
        self,
        chunks: Sequence[Chunk],
        hidden: NDArray[np.float32],
        logits: NDArray[np.float32],
        should_stop: Callable[[], bool],
    ) -> NDArray[np.float32] | None:
        backend, width = self.backend, self._embedded.width
        backend.begin(chunks, logits)
        if not backend.run(0, 1, should_stop):
            return None
        joined = backend.rows(self._joined).reshape(len(hidden), -1, 2, width)
        joined[:, :, 0] = backend.rows(self._embedded)[:, None]
        joined[:, :, 1] = hidden.reshape(len(hidden), -1, width)
        if not backend.run(1, self._n_operations, should_stop):
            return None
        return backend.rows(self._hidden).copy()
