"""The engines in plain NumPy: whole-array operations on pieces of bounded size."""

# Elements in the largest temporary of one piece of work: it fits a core's L2 cache, and is still
# large enough to hide the cost of a NumPy call.
PIECE = 2**17
