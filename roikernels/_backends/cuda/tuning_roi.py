"""The tuning constants of the separable and planes engines. They change results only by rounding.

The values come from counting bytes, instructions and registers for an H100, not from timing. Plans
are cached, so a sweep clears the cache of each `plan_*` function after changing one.
"""

# A block tests this many boxes in one step. With more, each image's first and last box are noted,
# so that the search of a large batch does not grow with the square of its size.
BOXES_SEARCHED_WHOLE = 1024

# Separable engine: the output and the boxes' gradient.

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
# A slab shrinks down to one 32-byte sector until there are this many blocks per multiprocessor.
LEAST_SLAB_GROUPS = 2
BLOCKS_PER_MULTIPROCESSOR = 2
# A box's gradient is shared among blocks until there are this many per multiprocessor. Beyond
# that, one block a box saves a launch.
BOX_GRADIENT_BLOCKS_PER_MULTIPROCESSOR = 12

# Separable engine: the features' gradient.

# Sums in a thread's registers: 8 pixels of 4 channels, or 4 of 8.
STRIP_SUMS = 32
BACKWARD_THREADS = 256
# A small tile wastes least on the edge of a box, and lets a warp run along the channels.
TILE_HEIGHT = 8
CHANNELS_LAST_TILE_WIDTH = 8
# Rows of 16 pixels fill whole sectors, in half precision too.
CHANNELS_FIRST_TILE_WIDTH = 16
# As (height, width, channel groups): fewer channels leave threads for more pixels.
FEW_CHANNELS_TILE = (16, 16, 4)
ONE_CHANNEL_TILE = (16, 32, 1)
# For maps too small to give each multiprocessor a larger block.
SMALL_MAP_TILE = (8, 8, 8)
# Threads per multiprocessor: 80 registers each.
BACKWARD_RESIDENT_THREADS = 768
# The weights of a batch. With the totals this keeps a block within 48 KiB.
BATCH_BYTES = 12 * 1024
# Bins that a thread loads at once: the most that a strip of a typical box meets.
BACKWARD_LOADS = 4
# With more, the kernel of Precise RoI Pooling spills.
PRECISE_BACKWARD_LOADS = 2
# A tile seldom meets more boxes than this, and then only searches again.
BACKWARD_QUEUE = 128
# Chunks of bins added in registers before a compensated step. Most tiles never take one.
CHUNKS_PER_TOTAL = 32

# Planes engine.

# The kernels that read global memory directly. A team is at most a block.
PLANES_THREADS = 256
# Five blocks of this many leave each thread 64 registers.
PLANES_STAGED_THREADS = 192
# Staged planes of a block: four of 38x63 in float32, with five blocks to a multiprocessor.
PLANES_STAGE_BYTES = 40 * 1024
PLANES_RESIDENT_BLOCKS = 5
# Eight neighbouring outputs fill a sector. More planes would only make fewer blocks.
MOST_STAGED_PLANES = 8
# A bin read directly costs about three 32-byte sectors, so staging pays from one bin per this
# many bytes of the plane.
STAGED_BYTES_PER_BIN = 128
# An image's usual 300 to 512 boxes take one search.
PLANES_QUEUE = 512
# Bins of a plane that are worth staging it again for, in another block.
BINS_PER_RANGE = 512
# A team grows until there are this many threads per multiprocessor...
TEAM_THREADS_PER_MULTIPROCESSOR = 2048
# ... or until a box that covers the map would leave each member only this many rows.
ROWS_PER_MEMBER = 16
# The derivatives take about 100 registers a thread.
PLANES_GEOMETRY_RESIDENT_BLOCKS = 2
# Four warps, so four planes. A multiprocessor's shared memory holds twenty.
PLANES_BACKWARD_THREADS = 128
PLANES_BACKWARD_RESIDENT_BLOCKS = 5
# One warp's sums: a whole 38x63 plane, so that each bin is worked out once.
PLANES_TILE_BYTES = 10 * 1024
# Maps wider than this are cut into columns too, so that a tile is not a sliver that many boxes cut.
WIDEST_PLANES_TILE = 128
# With more bins on a plane than this, its sums are compensated, at twice the shared memory.
PLAIN_SUM_TERMS = 8192
