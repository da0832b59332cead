"""This file holds the constants that shape the CUDA launches, with one namespace for each engine.

They come from counting bytes and registers and from a model of an H100, not from timing one. Plans
read them when they are made, so tests and the benchmarks' sweep can try other values.
"""


class runtime:
    """These describe the GPU that every plan assumes."""

    # A launch has at most this many blocks. Kernels loop over more work, or are launched again.
    MAX_GRID = 2**20
    # 32-bit offsets serve up to this many elements. Half their range leaves room for an offset to
    # step past the end by a whole grid.
    NARROW_OFFSETS = 2**30
    # An H100 has this many. Plans fix the order of sums, so they do not ask the device.
    MULTIPROCESSORS = 132


class copying:
    """These tune the casts, transpositions and zero fills."""

    THREADS = 256
    # This gives each thread 16 loads in flight, and a 16-bit type whole 128-byte lines.
    TILE = 64
    # With a shorter axis most of a tile is idle, and strided reads still share their cache lines.
    LEAST_TILED_AXIS = 8


class boxes:
    """These tune the lists of each tile's boxes, which every RoI backward kernel reads."""

    # This gives eight lanes to each of 64 tiles, and reads the usual thousand boxes in two steps.
    LIST_THREADS = 512
    # Each block reads every box, so more blocks would only repeat that.
    LIST_BLOCKS_PER_MULTIPROCESSOR = 1
    # A block holds this many boxes, in 24 KiB, between two passes over its tiles.
    LIST_QUEUE = 1024
    # The lists have room for this many boxes in all, this many more for each box, and one for this
    # many of the maps' elements. A tile whose list is full still works, but tries other boxes too.
    LIST_ENTRIES = 2**21
    LIST_ENTRIES_PER_BOX = 32
    ELEMENTS_PER_LIST_ENTRY = 32
    # A block that owns a whole map tries up to this many boxes itself, which saves a launch.
    BOXES_TRIED_UNLISTED = 1024

    # A crowded tile is shared among blocks so that each has about this part of the launch's work.
    # That is a third to a half of what the GPU does for each block that it can hold at once.
    SHARING_BLOCKS = 2048
    # The sums of those blocks wait in at most this much memory, and a byte per element of the maps.
    PARTIAL_BYTES = 16 << 20
    # The block that ends last adds up those sums alone, so a tile gets no more shares than this.
    MOST_SHARES = 32

    # A pixel's float32 sum gets extra precision when one box, or one bin of each box, could add
    # this many terms to it, or all boxes could in each share of its tile, or when the average pixel
    # gets this many.
    LONG_SUM = 4096
    LONG_AVERAGE_SUM = 256


class separable:
    """These tune RoIAlign and Precise RoI Pooling."""

    # These shape the output and the boxes' gradient.

    # A block takes this many bins along one axis at once. The kernels' tables hold 16.
    PATCH_BINS = 16
    # The table holds this many taps of a bin along one axis. A larger bin is swept by a warp, all
    # of whose lanes then have a column.
    MAX_TAPS = 32
    # 7x7 bins of a slab come to six rounds of this many threads, so the last round wastes little.
    GATHER_THREADS = 128
    # This leaves a thread 64 registers, which hold four 16-byte loads in flight.
    GATHER_RESIDENT_BLOCKS = 8
    # This leaves it 72, since 16 bytes of a 16-bit type make eight sums.
    HALF_GATHER_RESIDENT_BLOCKS = 7
    # With few channels a box has little work, so more and smaller blocks hide its latency.
    FEW_CHANNELS_THREADS = 64
    # The staged kernel has more shared memory, which a larger block spreads over more threads.
    STAGED_THREADS = 256
    STAGED_RESIDENT_BLOCKS = 4
    # Shared memory holds this many sums of a channel group: eight groups of 7 rows by 23 columns.
    STAGE_SLOTS = 1344
    # The derivatives take three times the registers of the weights.
    BOX_GRADIENT_RESIDENT_BLOCKS = 5
    # A slab has this many channel groups. All boxes of one slab run together, and a quarter of a
    # 256-channel pyramid fits in L2. Fewer groups would not repay the table.
    SLAB_GROUPS = 16
    # With channels last and more pixels than this, only half such a slab stays in L2.
    PIXELS_IN_L2 = 2**17
    # A slab shrinks down to one 32-byte sector until there are this many blocks per multiprocessor.
    LEAST_SLAB_GROUPS = 2
    BLOCKS_PER_MULTIPROCESSOR = 2
    # A box's gradient is shared among blocks until there are this many per multiprocessor. Beyond
    # that, one block a box saves a launch.
    BOX_GRADIENT_BLOCKS_PER_MULTIPROCESSOR = 12

    # These shape the features' gradient.

    # A thread keeps this many sums in registers: 8 pixels of 4 channels, or 4 of 8.
    STRIP_SUMS = 32
    BACKWARD_THREADS = 256
    # A small tile wastes least on the edge of a box, and lets a warp run along the channels.
    TILE_HEIGHT = 8
    TILE_WIDTH = 8
    # With channels first a block transposes its sums, which smaller blocks overlap better.
    CHANNELS_FIRST_TILE_HEIGHT = 4
    CHANNELS_FIRST_BACKWARD_THREADS = 128
    # These are (height, width, channel groups). Fewer channels leave threads for more pixels.
    FEW_CHANNELS_TILE = (16, 16, 4)
    ONE_CHANNEL_TILE = (16, 32, 1)
    # Maps with fewer elements than this could not give each multiprocessor a larger block.
    SMALL_MAP_TILE = (8, 8, 8)
    SMALL_MAP_ELEMENTS = 2**20
    # This many threads on a multiprocessor have 80 registers each.
    BACKWARD_RESIDENT_THREADS = 768
    # The weights of a batch take this much, which with the totals keeps a block within 48 KiB.
    BATCH_BYTES = 12 * 1024
    # Beside its strip a thread holds this many sums, for two columns of bins. A third would spill.
    BACKWARD_LOADED_SUMS = 8
    # Counted in bins, a box costs a tile the first beyond its own, and a heavy tile the second.
    WEIGHTS = (6, 64)
    # This many chunks of bins are added between compensated steps, so most tiles never take one.
    CHUNKS_PER_TOTAL = 32


class planes:
    """These tune position-sensitive and deformable pooling."""

    # The kernels that read global memory directly have this many. A team is at most a block.
    THREADS = 128
    # Four such blocks leave each thread 64 registers, and R-FCN's blocks make two whole waves.
    STAGED_THREADS = 256
    STAGED_RESIDENT_BLOCKS = 4
    # Where no two planes share a bin, as when offsets move them, a thread needs 72.
    UNSHARED_STAGED_THREADS = 224
    # A block's shared memory holds four float32 planes of 38x63, or of 50x60.
    STAGE_BYTES = 48 * 1024
    # This many planes share a bin's geometry. In float32 one shared-memory read serves them all.
    STAGED_DEPTH = 4
    # With this many loads in flight for each thread, those 38x63 planes arrive at once.
    STAGING_LOADS = 40
    # Eight neighbouring outputs fill a sector. More planes would only make fewer blocks.
    MOST_STAGED_PLANES = 8
    # A bin read directly costs about three 32-byte sectors, so staging pays from one bin per this
    # many bytes of the plane.
    STAGED_BYTES_PER_BIN = 128
    # This many bins of a plane are worth staging it again, in another block.
    BINS_PER_TURN = 512
    # The team of threads that shares a bin grows until a multiprocessor has this many threads.
    TEAM_THREADS_PER_MULTIPROCESSOR = 2048
    # It also stops where a box that covers the map would leave each thread only this many rows.
    ROWS_PER_MEMBER = 16
    # The derivatives take 96 registers a thread.
    GEOMETRY_RESIDENT_BLOCKS = 5

    # A pixel gathers its gradient if this many planes share each bin's geometry, or if bins stay
    # within their box. Otherwise each bin scatters it.
    LEAST_GATHERED_PLANES = 4
    # With this (height, width) a warp writes one cache line of each plane.
    GATHER_TILE = (4, 32)
    # With this many bytes of sums in a thread's registers, seven blocks fit a multiprocessor.
    GATHER_SUM_BYTES = 128
    GATHER_BACKWARD_RESIDENT_BLOCKS = 7
    # A round takes this many bins, which is about as many as a tile of R-FCN has boxes.
    GATHER_ENTRIES = 64
    # A tile with fewer bins neither starts early nor is shared among blocks.
    LEAST_HEAVY_GATHER = 384

    # Each of the four warps takes a plane. A multiprocessor's shared memory holds twenty.
    SCATTER_THREADS = 128
    SCATTER_RESIDENT_BLOCKS = 5
    # One warp's sums hold a whole 38x63 plane, so that each bin is worked out once.
    SCATTER_TILE_BYTES = 10 * 1024
    # Wider maps are cut into columns too, so that a tile is not a sliver that many boxes cross.
    WIDEST_SCATTER_TILE = 128
    # With more bins on a plane than this, its sums are compensated, at twice the shared memory.
    UNCOMPENSATED_TERMS = 8192


class warp:
    """These tune the pooling of rotated boxes and quads."""

    # Small blocks spread the boxes' float64 work over more multiprocessors.
    PREPARE_THREADS = 64

    # These shape the forward kernel.

    FORWARD_THREADS = 256
    # With one sample and few sums, 64 registers let every load start before the first is needed.
    LIGHT_RESIDENT_THREADS = 1024
    # A thread's sums share one evaluation of the geometry. With more than this, a block reads so
    # many cache lines that L1 loses those that its next samples need.
    FORWARD_SUMS = 8
    # With channels first each sum has loads of its own, and more threads hide them better.
    FORWARD_PLANES = 8
    # The lanes of a bin read one cache line of each pixel.
    LINE_BYTES = 128
    # Up to this many channels, a thread owns a whole pixel.
    FEW_CHANNELS = 4
    # It then owns this many in a row, which halves the instructions of a page's crops.
    RUN = 4
    # Each plane takes loads of its own, so a longer run would not have them all in flight.
    PLANES_RUN = 2
    FEW_CHANNELS_THREADS = 64
    # Clipping a row of samples to the map costs about as much as testing this many.
    CLIPPED_SAMPLES = 16
    # Scattered taps touch several times more cache lines with channels first. Transposing takes two
    # passes over the map, which pays from this many taps a pixel and a line of channels.
    TAPS_PER_PIXEL_TO_TRANSPOSE = 8
    CHANNELS_TO_TRANSPOSE = 16

    # These shape the backward kernel.

    # A batch lies in about two tiles of this (height, width), and a float32 row fills a sector.
    BACKWARD_TILE = (8, 8)
    BACKWARD_LANES = 2
    # Shared memory holds this many threads of the largest blocks, which leaves each 96 registers.
    BACKWARD_RESIDENT_THREADS = 640
    # Rotated boxes on half-precision planes spill at that.
    BACKWARD_RESIDENT_THREADS_ROOMY = 512
    # With few channels a thread owns a whole pixel.
    BACKWARD_TILE_FEW_CHANNELS = (8, 16)
    # More sums in a thread would share each weight, but a round's gradients must fit in 48 KiB.
    BACKWARD_SUM_BYTES = 128
    # This many boxes' samples are listed at once. It is a power of two, above a usual tile's.
    QUEUED_BOXES = 128

    # Counted in batches, a box costs a tile the first beyond its own, and a heavy tile the second.
    BACKWARD_WEIGHTS = (4, 48)


class crop:
    """These tune `crop`."""

    # Small blocks spread the regions' float64 work over more multiprocessors.
    PREPARE_THREADS = 64
    THREADS = 128
    # A multiprocessor holds this many threads of a kernel that does neither, one or both of the
    # things that take registers: antialiasing, and loading each tap and channel singly.
    RESIDENT_THREADS = 1024, 768, 512
    # A thread's rows share its frame, but more would leave too few blocks for one picture's crops.
    RUN = 2

    # The rest shape the kernel for antialiased boxes.
    # A warp's window covers 32 columns that shrink almost five times, in 4 KB of shared memory.
    WINDOW = 160
    # A warp lists this many taps of each row at a time, one in each lane.
    TAPS = 12
    # This many taps of each row are loaded before any is added. Elements take more registers.
    BATCH, BATCH_BY_ELEMENTS = 6, 2
    # Fewer warps than this leave a large GPU waiting for memory, so they take narrower tiles.
    BUSY_WARPS = 3000


class bin_max:
    """These tune roi_pool."""

    THREADS = 128
    # This many channels share one bin's geometry, and with their argmax they fill a sector.
    CHANNELS = 4
    # A warp owns a (height, width, channels) tile of the gradient, with 1024 cells in either order.
    CHANNELS_FIRST_TILE = (32, 32, 1)
    CHANNELS_LAST_TILE = (8, 16, 8)
    # Counted in bins, a box costs a tile the first beyond its own, and a heavy tile the second.
    WEIGHTS = (16, 256)


class window:
    """These tune max and average pooling."""

    # These shape the patch kernel.

    # Small blocks even out a launch that is only one or two waves long.
    PATCH_THREADS = 128
    # This allows 128 registers. Left alone, the compiler saves them by starting its loads late.
    PATCH_RESIDENT_THREADS = 512
    # A thread holds this many results at once. More would share more rows, but cost registers.
    PATCH_RESULTS = 32
    # A maximum with its index takes two registers.
    PATCH_RESULTS_WITH_INDICES = 16
    # A patch has this many rows of overlapping windows. At size 3 they read ten rows, not 24.
    PATCH_OVERLAPPING_ROWS = 8
    # Past this many loads in a thread, the unrolled code only grows.
    PATCH_LOADS = 48
    # This many rows of windows that do not overlap are enough for four loads in flight.
    PATCH_DISJOINT_ROWS = 2
    # An access has this many elements beside int64 indices, which then fill a 32-byte sector.
    WIDTH_WITH_INDICES = 4
    # Otherwise it has this many. Sixteen single bytes would each take a register of their own.
    WIDTH = 8

    # These shape the tile kernel.

    TILE_THREADS = 256
    # These allow 64 registers, or 80 where a run's results take more than LIGHT_RUN_BYTES.
    TILE_RESIDENT_THREADS = (1024, 768)
    LIGHT_RUN_BYTES = 64
    # A block's partial results take this much, which with its tables fills a Turing card.
    TILE_BYTES = 42 * 1024
    # This many lines share a thread's geometry: 16 bytes of them, or fewer for larger results.
    LIGHT_LINES, LINES, HEAVY_LINES = 8, 4, 2
    # With fewer channels, a warp that read a part of them would waste most of each cache line.
    LEAST_SPLIT_CHANNELS = 32
    # This many neighbours at stride 1 share their taps, so each reads (kernel + run - 1) / run.
    RUN, LONG_RUN = 4, 8
    # The second applies with indices, which take twice the registers.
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
    # One thread crosses a window too. It is split if its width and stride pass this for each row.
    LONG_ROW = 48

    # These shape the kernel that splits large windows among threads and blocks.

    ANY_THREADS = 256
    # At most this many threads of a block share one window.
    MOST_LANES = 256
    # A thread has this many loads in flight.
    ANY_UNROLL = 4
    # Along a long row of single elements it takes more of them to cover the latency.
    ANY_SCALAR_UNROLL = 8
    # With fewer threads on a multiprocessor, a window's taps are shared among more of them.
    BUSY_THREADS = 1024
    # A worker with fewer taps than this spends more on merging than on reading.
    LEAST_TAPS_PER_WORKER = 8
    # A window takes several blocks, and a second launch, only if each thread keeps this many taps.
    LEAST_TAPS_PER_SPLIT_WORKER = 32
    # At most this many blocks share one window.
    MOST_SPLITS = 2**12
    # Neighbouring threads read this many vectors of channels, which fill a 128-byte line.
    LEAST_CHANNEL_RUN = 8
    # A float32 total of more terms than this is kept in float64.
    SHORT_SUM = 128

    # These shape the kernels for whole planes, and for long windows on a signal.

    GLOBAL_THREADS = 256
    # A thread has this many vectors in flight.
    GLOBAL_UNROLL = 4
    # One warp reads a plane of this size in a few steps, however few planes there are.
    SMALL_PLANE = 2048
    # Up to this size a warp's float32 sums stay short; such planes must be enough to fill the GPU.
    LARGEST_PLANE = 2**16


class points:
    """These tune deformable attention and convolution."""

    # Eight lanes of 16 bytes read a whole cache line, and leave registers for their points' dots.
    MOST_LANES = 8

    # Each triple is a block's threads, the points whose loads are in flight together, and the
    # blocks that must fit on a multiprocessor.
    MANY_QUERIES = (256, 2, 4)
    # Small blocks reach every multiprocessor, and with registers to spare each waits less often.
    FEW_QUERIES = (64, 4, 8)
    # Queries are few up to this many of their heads for each multiprocessor.
    FEW_HEADS = 160
    # This is the same triple for a convolution's samples. Their blocks are short, and small
    # ones leave fewer places idle.
    SAMPLES = (128, 2, 8)

    # Up to this many points on one level of a head, it is quicker for every tile to try them all
    # than to sort them. points/tile.cuh needs fewer than 2^15.
    FEW_POINTS = 8192
    GATHER = (256, 2, 4)
    # A thread lists this many points in one batch. With more, their taps would spill.
    GATHER_ROUNDS = 2
    # A tile is expected to fill this part of a batch, so that most tiles need only one.
    TILE_FULLNESS = 0.68
    # These bound a tile. Large ones spread a block's set-up over more of a sparse level's zeros.
    PIXELS_PER_THREAD, LEAST_PIXELS = 4, 16
    # A thread has this many locations in flight while it looks for a tile's points.
    AHEAD = 4

    # A thread sorts few entries, so that more blocks fit on a multiprocessor.
    SORTED_PER_THREAD = 8
    # A thread sorts this many points of a piece. Long pieces have more even cells and fewer sums.
    PIECE_ROUNDS = 8
    # These are the points in flight and the resident blocks. With four, the 36 sums would spill.
    PIECES = (4, 3)
    # A group of lanes merges this many pixels, which spreads a block's set-up.
    MERGED_PER_GROUP = 2


class overlap:
    """These tune IoU and NMS."""

    TABLE_THREADS = 256
    # A thread computes up to this many pairs, once there are blocks for every multiprocessor.
    PAIRS_PER_THREAD = 32
    TABLE_BLOCKS = 1056
    # A loss has a few thousand pairs. Small blocks spread their float64 arithmetic over the GPU.
    GRADIENT_THREADS = 64

    # Boxes are sorted in tiles by counting, whose cost grows with the tile, and then merged by a
    # search of every other tile.
    SORT_TILE = 512
    SORT_THREADS = 256
    SHARERS = 8
    # Seventeen of these warps search, so up to 9216 boxes take one search each.
    RANK_THREADS = 576

    # The second is for rotated boxes, whose overlap takes long, so their threads get fewer pairs.
    CLASH_THREADS = (128, 32)
    # The sweep has a thread for each box of a chunk, and this is the largest block.
    CHUNK = 1024
    # A launch sweeps this many boxes, whose lists of clashes take 36 MB.
    STRIP = 16 * CHUNK
