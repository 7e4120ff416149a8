"""One model on a GPU and the CPU together: what goes where, and the back end that runs it."""

from nybble.backends.split.backend import SplitBackend, start_backend
from nybble.backends.split.placement import Placement, place
from nybble.backends.split.priorities import Wishes

__all__ = ["Placement", "SplitBackend", "Wishes", "place", "start_backend"]
