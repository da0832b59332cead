"""Tuning constants of the separable engine, from a model of an H100 and not from timing one."""

# The output and the boxes' gradient.

# Bins along one axis that a block takes at once. The kernels' tables hold 16.
PATCH_BINS = 16
# The taps of a bin along one axis that the table holds. With more, a warp sweeps the bin, and
# from here on all its lanes have a column.
MAX_TAPS = 32
# 7x7 bins of a slab come to six rounds of this many threads, so the last round wastes little.
GATHER_THREADS = 128
# 64 registers a thread, which hold four 16-byte loads in flight.
GATHER_RESIDENT_BLOCKS = 8
# 72 registers, since 16 bytes of a 16-bit type make eight sums.
HALF_GATHER_RESIDENT_BLOCKS = 7
# With few channels a box has little work, so more and smaller blocks hide its latency.
FEW_CHANNELS_THREADS = 64
# The staged kernel has more shared memory, which a larger block spreads over more threads.
STAGED_THREADS = 256
STAGED_RESIDENT_BLOCKS = 4
# Sums of one channel group that the stage holds: eight groups of 7 rows by 23 columns.
STAGE_SLOTS = 1344
# The derivatives take three times the registers of the weights.
BOX_GRADIENT_RESIDENT_BLOCKS = 5
# Channel groups in a slab. All boxes of one slab run together, and a quarter of a 256-channel
# pyramid fits in L2. Fewer groups would not repay the table.
SLAB_GROUPS = 16
# With channels last and more pixels than this, only half such a slab stays in L2.
PIXELS_IN_L2 = 2**17
# A slab shrinks down to one 32-byte sector until there are this many blocks per multiprocessor.
LEAST_SLAB_GROUPS = 2
BLOCKS_PER_MULTIPROCESSOR = 2
# A box's gradient is shared among blocks until there are this many per multiprocessor. Beyond
# that, one block a box saves a launch.
BOX_GRADIENT_BLOCKS_PER_MULTIPROCESSOR = 12

# The features' gradient.

# Sums in a thread's registers: 8 pixels of 4 channels, or 4 of 8.
STRIP_SUMS = 32
BACKWARD_THREADS = 256
# A small tile wastes least on the edge of a box, and lets a warp run along the channels.
TILE_HEIGHT = 8
TILE_WIDTH = 8
# With channels first a block turns its sums in shared memory, which smaller blocks overlap better.
PLANES_TILE_HEIGHT = 4
PLANES_BACKWARD_THREADS = 128
# As (height, width, channel groups): fewer channels leave threads for more pixels.
FEW_CHANNELS_TILE = (16, 16, 4)
ONE_CHANNEL_TILE = (16, 32, 1)
# For maps too small to give each multiprocessor a larger block.
SMALL_MAP_TILE = (8, 8, 8)
SMALL_MAP_ELEMENTS = 2**20
# Threads per multiprocessor: 80 registers each.
BACKWARD_RESIDENT_THREADS = 768
# The weights of a batch. With the totals this keeps a block within 48 KiB.
BATCH_BYTES = 12 * 1024
# Sums over bin rows that a thread holds beside its strip: two columns of bins. A third spills.
BACKWARD_LOADED_SUMS = 8
# In bins: what a box costs a tile beyond its bins, and the least heavy tile.
SEPARABLE_WEIGHTS = (6, 64)
# Chunks of bins added in registers before a compensated step. Most tiles never take one.
CHUNKS_PER_TOTAL = 32
