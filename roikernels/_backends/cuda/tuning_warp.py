"""Tuning constants of the warp and roi_pool kernels, chosen by counting for an H100, not by timing.

Plans are cached: after changing one, call `cache_clear()` on the plans of warp_plans and bin_max.
"""

# Small blocks spread the boxes' float64 work over more multiprocessors.
PREPARE_THREADS = 64

# Warp forward.

FORWARD_THREADS = 256
# With one sample and few sums, 64 registers let every load start before the first is needed.
LIGHT_RESIDENT_THREADS = 1024
# Sums per thread. They share one evaluation of the geometry, which costs about as much as 8 do.
FORWARD_SUMS = 16
# With channels first each sum has loads of its own, and more threads hide them better.
FORWARD_PLANES = 8
# The lanes of a bin read one cache line of each pixel.
LINE_BYTES = 128
# Up to this many channels a thread owns a whole pixel.
FEW_CHANNELS = 4
# Clipping a row of samples to the map costs about as much as testing this many.
CLIPPED_SAMPLES = 16
# Scattered taps touch several times more cache lines with channels first. Turning the map costs two
# passes over it, which pays from about this many taps a pixel, given a cache line of channels.
TAPS_PER_PIXEL_TO_TRANSPOSE = 8
CHANNELS_TO_TRANSPOSE = 16

# Warp backward.

# (width, height). A batch lies in about two such tiles, and a row of float32 is a whole sector.
BACKWARD_TILE = (8, 8)
BACKWARD_LANES = 2
# As many as shared memory holds of the largest blocks, which leaves each 96 registers.
BACKWARD_RESIDENT_THREADS = 640
# Rotated boxes on half-precision planes spill at that.
BACKWARD_RESIDENT_THREADS_ROOMY = 512
# With few channels a thread owns a whole pixel.
BACKWARD_TILE_FEW_CHANNELS = (16, 8)
# Bytes of sums per thread. More of them share a weight, but a round's gradients must fit in 48 KiB.
BACKWARD_SUM_BYTES = 128
# Boxes between two searches: a power of two, above the few dozen that reach a usual tile.
QUEUED_BOXES = 128

# A pixel's float32 sum gets extra precision when one box, or one bin of each box, could add this
# many terms to it, or the average pixel gets this many.
LONG_SUM = 4096
LONG_AVERAGE_SUM = 256

# roi_pool.

BIN_MAX_THREADS = 128
# Channels that share one bin's geometry; with their places they fill a sector.
BIN_MAX_CHANNELS = 4
# By the channels that a warp owns: (width, height). Either way it has 1024 cells.
BIN_MAX_TILES = {1: (32, 32), 8: (16, 8)}
