"""The operations that read matrices, as dispatches."""

from nybble.backends.gpu.products.embedding import embed
from nybble.backends.gpu.products.mixture import experts
from nybble.backends.gpu.products.projections import linear

__all__ = ["embed", "experts", "linear"]
