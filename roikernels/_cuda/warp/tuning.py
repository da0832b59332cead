"""Tuning constants of the warp engine, from a model of an H100 and not from timing one."""

# Small blocks spread the boxes' float64 work over more multiprocessors.
PREPARE_THREADS = 64

# Warp forward.

FORWARD_THREADS = 256
# With one sample and few sums, 64 registers let every load start before the first is needed.
LIGHT_RESIDENT_THREADS = 1024
# Sums per thread. They share one evaluation of the geometry, but with more of them a block
# reads so many cache lines that L1 loses those that its next samples need.
FORWARD_SUMS = 8
# With channels first each sum has loads of its own, and more threads hide them better.
FORWARD_PLANES = 8
# The lanes of a bin read one cache line of each pixel.
LINE_BYTES = 128
# Up to this many channels a thread owns a whole pixel...
FEW_CHANNELS = 4
# ... and this many in a row, which halves the instructions of a page's crops.
RUN = 4
# Each plane takes loads of its own, so a longer run would not have them all in flight.
PLANES_RUN = 2
FEW_CHANNELS_THREADS = 64
# Clipping a row of samples to the map costs about as much as testing this many.
CLIPPED_SAMPLES = 16
# Scattered taps touch several times more cache lines with channels first. Turning the map costs two
# passes over it, which pays from about this many taps a pixel, given a cache line of channels.
TAPS_PER_PIXEL_TO_TRANSPOSE = 8
CHANNELS_TO_TRANSPOSE = 16

# Warp backward.

# (height, width). A batch lies in about two such tiles, and a row of float32 is a whole sector.
BACKWARD_TILE = (8, 8)
BACKWARD_LANES = 2
# As many as shared memory holds of the largest blocks, which leaves each 96 registers.
BACKWARD_RESIDENT_THREADS = 640
# Rotated boxes on half-precision planes spill at that.
BACKWARD_RESIDENT_THREADS_ROOMY = 512
# With few channels a thread owns a whole pixel.
BACKWARD_TILE_FEW_CHANNELS = (8, 16)
# Bytes of sums per thread. More of them share a weight, but a round's gradients must fit in 48 KiB.
BACKWARD_SUM_BYTES = 128
# Boxes whose samples are listed at once: a power of two, above the few dozen of a usual tile.
QUEUED_BOXES = 128

# In batches of samples: what a box costs a tile beyond its own, and the least heavy tile.
BACKWARD_WEIGHTS = (4, 48)

# Crops.

CROP_THREADS = 128
CROP_RESIDENT_THREADS = 1024
# A load for each tap and channel spills at that.
CROP_RESIDENT_THREADS_BY_ELEMENTS = 768
# Rows that a thread owns. They share its frame, but more leave too few blocks for a frame's crops.
CROP_RUN = 2
