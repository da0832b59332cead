"""What every plan assumes of the GPU."""

# Blocks per launch. Kernels stride over any more work, or are launched again.
MAX_GRID = 2**20
# The largest element count that 32-bit offsets serve. Half their range leaves room for an offset
# to step past the end by a whole grid.
NARROW_OFFSETS = 2**30
# An H100's. Plans fix the order of sums, so they do not ask the device.
MULTIPROCESSORS = 132
