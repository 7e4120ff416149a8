"""One model on a GPU and the CPU together: what goes where, and the back end that runs it."""

from nybble.backends.split.backend import SplitBackend, start_backend
from nybble.backends.split.placement import Placement, place

__all__ = ["Placement", "SplitBackend", "place", "start_backend"]
