"""These engines use whole-array NumPy operations, on pieces of bounded size."""

# The largest temporary of one piece of work has this many elements. It fits a core's L2 cache, and
# is still large enough to hide the cost of a NumPy call.
PIECE = 2**17
