"""Tuning constants of the window kernels, chosen for an H100 and not yet timed on one."""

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
# Elements per access beside int64 indices, which then take 32 bytes, a whole sector, per thread.
WIDTH_WITH_INDICES = 4
# Elements per access otherwise. Sixteen bytes would each take a register of their own.
WIDTH = 8

# The tile kernel.

TILE_THREADS = 256
# These allow 64 registers, or 80 where a run's results take more than LIGHT_RUN_BYTES.
TILE_RESIDENT_THREADS = (1024, 768)
LIGHT_RUN_BYTES = 64
# Shared memory for a block's partial results. With its largest tables, that fills a Turing card.
TILE_BYTES = 42 * 1024
# The lines that share a thread's geometry: 16 bytes of them, or fewer where results take more.
LIGHT_LINES, LINES, HEAVY_LINES = 8, 4, 2
# With fewer channels, a warp that read a part of them would waste most of each cache line.
LEAST_SPLIT_CHANNELS = 32
# Neighbouring windows at stride 1 that share their taps. Each then reads (kernel + run - 1) / run.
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
# One thread goes across a window too. It is split if it and its stride are longer, for each row.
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
# A window's taps go to several blocks, and a second launch, only if each thread keeps this many.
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
