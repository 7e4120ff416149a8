"""Running a float model a layer at a time, to see what each matrix is given."""

from nybble.quantize.calibrating.reference import reference_logits

__all__ = ["reference_logits"]
