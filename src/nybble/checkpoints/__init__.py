"""From a model's name or path to its config and tensors."""

from nybble.checkpoints.checkpoint import Checkpoint, open_checkpoint
from nybble.checkpoints.tensor import Tensor

__all__ = ["Checkpoint", "Tensor", "open_checkpoint"]
