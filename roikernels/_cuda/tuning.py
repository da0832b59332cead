"""This file holds the constants that shape the CUDA launches, with one namespace for each engine.

They come from counting bytes and registers and from a model of an H100, not from timing one. Plans
read them when they are made, so tests and the benchmarks' sweep can try other values.
"""


class runtime:
    """These describe the GPU that every plan assumes."""

    # Blocks per launch. Kernels stride over any more work, or are launched again.
    MAX_GRID = 2**20
    # The largest element count that 32-bit offsets serve. Half their range leaves room for an
    # offset to step past the end by a whole grid.
    NARROW_OFFSETS = 2**30
    # An H100's. Plans fix the order of sums, so they do not ask the device.
    MULTIPROCESSORS = 132


class copying:
    """These tune the casts, transpositions and zero fills."""

    THREADS = 256
    # 16 loads in flight for each thread, and whole 128-byte lines of a 16-bit type.
    TILE = 64
    # With a shorter axis most of a tile is idle, and strided reads still share their cache lines.
    LEAST_TILED_AXIS = 8


class boxes:
    """These tune the lists of each tile's boxes, which every RoI backward kernel reads."""

    # Eight lanes for each of 64 tiles, and the usual thousand boxes in two steps.
    LIST_THREADS = 512
    # Each block reads every box.
    LIST_BLOCKS_PER_MULTIPROCESSOR = 1
    # Boxes that a block holds between two passes over its tiles: 24 KiB.
    LIST_QUEUE = 1024
    # The lists have room for this many boxes in all, this many more for each box, and one for this
    # many of the maps' elements. A tile whose list is full still works, but tries other boxes too.
    LIST_ENTRIES = 2**21
    LIST_ENTRIES_PER_BOX = 32
    ELEMENTS_PER_LIST_ENTRY = 32
    # With up to this many boxes, a block that owns a whole map tries them all, which saves a
    # launch.
    BOXES_TRIED_UNLISTED = 1024

    # A shared tile is cut so that each block has about this part of the whole launch's work: a
    # third to a half of what one place on a multiprocessor does.
    SHARING_BLOCKS = 2048
    # The sums of those blocks wait in at most this much memory, and a byte per element of the maps.
    PARTIAL_BYTES = 16 << 20
    # The block that ends last adds them up alone.
    MOST_SHARES = 32

    # A pixel's float32 sum gets extra precision when one box, or one bin of each box, could add
    # this many terms to it, or all boxes could in each share of its tile, or when the average pixel
    # gets this many.
    LONG_SUM = 4096
    LONG_AVERAGE_SUM = 256


class separable:
    """These tune RoIAlign and Precise RoI Pooling."""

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
    # With channels first a block turns its sums in shared memory, which smaller blocks overlap
    # better.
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


class planes:
    """These tune position-sensitive and deformable pooling."""

    # The kernels that read global memory directly. A team is at most a block.
    PLANES_THREADS = 128
    # Four blocks of this many leave each thread 64 registers, and R-FCN's blocks make two whole
    # waves.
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
    # Maps wider than this are cut into columns too, so that a tile is not a sliver that many boxes
    # cut.
    WIDEST_SCATTER_TILE = 128
    # With more bins on a plane than this, its sums are compensated, at twice the shared memory.
    PLAIN_SUM_TERMS = 8192


class warp:
    """These tune the pooling of rotated boxes and quads."""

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
    # Scattered taps touch several times more cache lines with channels first. Turning the map costs
    # two passes over it, which pays from about this many taps a pixel, given a cache line of
    # channels.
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
    # Bytes of sums per thread. More of them share a weight, but a round's gradients must fit in 48
    # KiB.
    BACKWARD_SUM_BYTES = 128
    # Boxes whose samples are listed at once: a power of two, above the few dozen of a usual tile.
    QUEUED_BOXES = 128

    # In batches of samples: what a box costs a tile beyond its own, and the least heavy tile.
    BACKWARD_WEIGHTS = (4, 48)


class crop:
    """These tune `crop`."""

    PREPARE_THREADS = warp.PREPARE_THREADS
    THREADS = 128
    RESIDENT_THREADS = 1024
    # A load for each tap and channel spills at that.
    RESIDENT_THREADS_BY_ELEMENTS = 768
    # Rows that a thread owns. They share its frame, but more leave too few blocks for a frame's
    # crops.
    RUN = 2


class bin_max:
    """These tune roi_pool."""

    THREADS = 128
    # Channels that share one bin's geometry; with their argmax they fill a sector.
    CHANNELS = 4
    # A warp owns a (height, width, channels) tile of the gradient, with 1024 cells in either order.
    CHANNELS_FIRST_TILE = (32, 32, 1)
    CHANNELS_LAST_TILE = (8, 16, 8)
    # In bins: what a box costs a tile beyond its bins, and the least heavy tile.
    WEIGHTS = (16, 256)


class window:
    """These tune max and average pooling."""

    # The patch kernel.

    # Small blocks even out a launch that is only one or two waves long.
    PATCH_THREADS = 128
    # Allows 128 registers. Left alone, the compiler saves registers by starting its loads late.
    PATCH_RESIDENT_THREADS = 512
    # Results that a thread holds at once. More of them share more rows, but cost registers.
    PATCH_RESULTS = 32
    # A maximum with its index takes two registers.
    PATCH_RESULTS_WITH_INDICES = 16
    # Windows down a patch when they overlap. Eight rows of 3/1 windows read ten rows, not 24.
    PATCH_OVERLAPPING_ROWS = 8
    # Loads per thread. Past this the unrolled code only grows.
    PATCH_LOADS = 48
    # Windows down a patch when they share nothing: enough for four loads in flight.
    PATCH_DISJOINT_ROWS = 2
    # Elements per access beside int64 indices, which then take 32 bytes, a whole sector, per
    # thread.
    WIDTH_WITH_INDICES = 4
    # Elements per access otherwise. Sixteen bytes would each take a register of their own.
    WIDTH = 8

    # The tile kernel.

    TILE_THREADS = 256
    # These allow 64 registers, or 80 where a run's results take more than LIGHT_RUN_BYTES.
    TILE_RESIDENT_THREADS = (1024, 768)
    LIGHT_RUN_BYTES = 64
    # Shared memory for a block's partial results. With its largest tables, that fills a Turing
    # card.
    TILE_BYTES = 42 * 1024
    # The lines that share a thread's geometry: 16 bytes of them, or fewer where results take more.
    LIGHT_LINES, LINES, HEAVY_LINES = 8, 4, 2
    # With fewer channels, a warp that read a part of them would waste most of each cache line.
    LEAST_SPLIT_CHANNELS = 32
    # Neighbouring windows at stride 1 that share their taps. Each then reads (kernel + run - 1) /
    # run.
    RUN, LONG_RUN = 4, 8
    # Without indices and with them, which take twice the registers.
    LEAST_KERNEL_FOR_LONG_RUNS = (12, 24)
    # Up to this many taps along an axis are all loaded at once, with no loop and none to spare.
    MOST_UNROLLED_TAPS = 6
    # Where a band has one source row, a thread loads this many cells of several bands together.
    LOADS_AT_ONCE = 16
    # A tile is this many times as wide as its windows' overlap, which both neighbours must read.
    OVERLAPS_PER_TILE = 3
    # A float32 sum of more taps along one axis is kept in float64.
    SHORT_AXIS = 512
    # One thread goes down a column. Longer ones are split if a multiprocessor would have fewer.
    LONG_COLUMN, LEAST_COLUMNS = 64, 512
    # One thread goes across a window too. It is split if it and its stride are longer, for each
    # row.
    LONG_ROW = 48

    # The kernel that splits large windows among threads and blocks.

    ANY_THREADS = 256
    # Those of a block that share one window.
    MOST_LANES = 256
    # Loads in flight per thread.
    ANY_UNROLL = 4
    # Along a long row of single elements it takes more of them to cover the latency.
    ANY_SCALAR_UNROLL = 8
    # Threads per multiprocessor below which a window's taps are shared out among more of them.
    BUSY_THREADS = 1024
    # A worker with fewer taps than this spends more on merging than on reading.
    LEAST_TAPS_PER_WORKER = 8
    # A window's taps go to several blocks, and a second launch, only if each thread keeps this
    # many.
    LEAST_TAPS_PER_SPLIT_WORKER = 32
    # Blocks that share one window.
    MOST_SPLITS = 2**12
    # Channel vectors that neighbouring threads read before the next lane starts: one 128-byte line.
    LEAST_CHANNEL_RUN = 8
    # A float32 total of more terms than this is kept in float64.
    SHORT_SUM = 128

    # The kernels for whole planes, and for long windows on a signal.

    GLOBAL_THREADS = 256
    # Vectors in flight per thread.
    GLOBAL_UNROLL = 4
    # One warp reads a plane of this size in a few steps, however few planes there are.
    SMALL_PLANE = 2048
    # Up to this size a warp's float32 sums stay short; such planes must be enough to fill the GPU.
    LARGEST_PLANE = 2**16


class points:
    """These tune deformable attention."""

    # Eight lanes of 16 bytes read a whole cache line, and leave registers for their points' dots.
    MOST_LANES = 8

    # Each triple is a block's threads, the points whose loads are in flight together, and the
    # blocks that must fit on a multiprocessor.
    MANY_QUERIES = (256, 2, 4)
    # Small blocks reach every multiprocessor, and with registers to spare each waits less often.
    FEW_QUERIES = (64, 4, 8)
    # Queries are few up to this many of their heads for each multiprocessor.
    FEW_HEADS = 160

    # Up to this many points on one level of a head, it is quicker for every tile to try them all
    # than to sort them. points/tile.cuh needs fewer than 2^15.
    FEW_POINTS = 8192
    GATHER = (256, 2, 4)
    # The points that a thread lists in one batch. With more, their taps would spill.
    GATHER_ROUNDS = 2
    # The part of a batch that a tile is expected to fill, so that most tiles need only one.
    TILE_FULLNESS = 0.68
    # A tile's bounds. Large ones spread a block's set-up over more of a sparse level's zeros.
    PIXELS_PER_THREAD, LEAST_PIXELS = 4, 16
    # The locations that a thread has in flight while it looks for a tile's points.
    AHEAD = 4

    # The sort's entries for each thread: few, for more blocks on a multiprocessor.
    SORTED_PER_THREAD = 8
    # The points of a piece that a thread sorts. Long pieces have more even cells, and fewer sums.
    PIECE_ROUNDS = 8
    # Points in flight, and blocks on a multiprocessor. With four blocks the 36 sums would spill.
    PIECES = (4, 3)
    # The pixels that a group merges, which spreads a block's set-up.
    MERGED_PER_GROUP = 2


class overlap:
    """These tune IoU and NMS."""

    TABLE_THREADS = 256
    # The most pairs that a thread computes, once there are blocks for every multiprocessor.
    PAIRS_PER_THREAD = 32
    TABLE_BLOCKS = 1056

    # Boxes are sorted in tiles by counting, whose cost grows with the tile, and then merged by a
    # search of every other tile.
    SORT_TILE = 512
    SORT_THREADS = 256
    SHARERS = 8
    RANK_THREADS = 576  # 17 warps search, so up to 9216 boxes take one search each

    # Upright, then rotated. A rotated overlap is long, so its threads get fewer pairs.
    CLASH_THREADS = (128, 32)
    CHUNK = 1024  # the largest block
    STRIP = 16 * CHUNK  # whose lists of clashes take 36 MB
