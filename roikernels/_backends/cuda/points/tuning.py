"""The constants of deformable attention's kernels."""

THREADS = 256
# Eight lanes of 16 bytes read a whole cache line, and leave registers for their points' dots.
MOST_LANES = 8
# The points or entries whose loads are in flight together, and the blocks that must fit on an SM.
FORWARD = (2, 4)
POINT_GRADIENTS = (2, 4)
CHUNKS = (1, 4)
GATHER = (4, 5)
# Where pixels have few points, as under a decoder, a group takes this many to spread its set-up.
SPARSE_ROUNDS = 8
CELLS_PER_THREAD = 4
# The sort's entries for each thread: few, for more blocks on an SM, unless a head's whole list can
# be one tile, as a decoder's can. That spares four launches.
SORTED_PER_THREAD = 8
SORTED_PER_THREAD_AT_ONCE = 16
# A cell with this many points is summed apart, which reads each gradient once and not four times.
LEAST_CHUNK = 16
