"""Tuning constants of the planes engine, from a model of an H100 and not from timing one."""

# The kernels that read global memory directly. A team is at most a block.
PLANES_THREADS = 128
# Four blocks of this many leave each thread 64 registers, and R-FCN's blocks make two whole waves.
PLANES_STAGED_THREADS = 256
PLANES_RESIDENT_BLOCKS = 4
# Where no two planes share a bin, as when offsets move them, a thread needs 72.
UNSHARED_STAGED_THREADS = 224
# Staged planes of a block: four of 38x63 in float32, or of 50x60.
PLANES_STAGE_BYTES = 48 * 1024
# Planes that share one bin's geometry. In float32 one read of shared memory serves them all.
STAGED_DEPTH = 4
# Loads that a thread has in flight while it stages them: all of those 38x63 planes.
STAGING_LOADS = 40
# Eight neighbouring outputs fill a sector. More planes would only make fewer blocks.
MOST_STAGED_PLANES = 8
# A bin read directly costs about three 32-byte sectors, so staging pays from one bin per this
# many bytes of the plane.
STAGED_BYTES_PER_BIN = 128
# Bins of a plane that are worth staging it again for, in another block.
BINS_PER_TURN = 512
# A team grows until there are this many threads per multiprocessor...
TEAM_THREADS_PER_MULTIPROCESSOR = 2048
# ... or until a box that covers the map would leave each member only this many rows.
ROWS_PER_MEMBER = 16
# The derivatives take 96 registers a thread.
PLANES_GEOMETRY_RESIDENT_BLOCKS = 5

# A pixel gathers its gradient if this many planes share each bin's geometry, or if bins stay
# within their box. Otherwise each bin scatters it.
LEAST_GATHERED_PLANES = 4
# (height, width): a warp writes a line of each plane.
GATHER_TILE = (4, 32)
# Bytes of sums in a thread's registers, with which seven blocks fit a multiprocessor.
GATHER_SUM_BYTES = 128
GATHER_BACKWARD_RESIDENT_BLOCKS = 7
# Bins in a round: about as many as a tile of R-FCN has boxes.
GATHER_ENTRIES = 64
# In bins: a lighter tile neither starts early nor is shared.
LEAST_HEAVY_GATHER = 384

# Four warps, so four planes. A multiprocessor's shared memory holds twenty.
SCATTER_THREADS = 128
SCATTER_RESIDENT_BLOCKS = 5
# One warp's sums: a whole 38x63 plane, so that each bin is worked out once.
SCATTER_TILE_BYTES = 10 * 1024
# Maps wider than this are cut into columns too, so that a tile is not a sliver that many boxes cut.
WIDEST_SCATTER_TILE = 128
# With more bins on a plane than this, its sums are compensated, at twice the shared memory.
PLAIN_SUM_TERMS = 8192
