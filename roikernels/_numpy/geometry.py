"""NumPy's geometry is that of `_geometry` itself, and it has no quicker way for small calls."""

from roikernels._geometry.batches import tap_batches as tap_batches
from roikernels._geometry.batches import warp_batches as warp_batches
