"""One model on a GPU and the CPU together: what goes where, and the back end that runs it."""

from nybble.backends.split.backend import SplitBackend
from nybble.backends.split.placement import Placement, place
from nybble.backends.split.priorities import Wishes
from nybble.backends.split.starting import start_backend

__all__ = ["Placement", "SplitBackend", "Wishes", "place", "start_backend"]
