"""The constants of deformable attention's kernels."""

# Eight lanes of 16 bytes read a whole cache line, and leave registers for their points' dots.
MOST_LANES = 8

# Each triple is a block's threads, the points whose loads are in flight together, and the blocks
# that must fit on a multiprocessor.
MANY_QUERIES = (256, 2, 4)
# Small blocks reach every multiprocessor, and with registers to spare each waits less often.
FEW_QUERIES = (64, 4, 8)
# Queries are few up to this many of their heads for each multiprocessor.
FEW_HEADS = 160

# Up to this many points on one level of a head, it is quicker for every tile to try them all than
# to sort them. points/tile.cuh needs fewer than 2^15.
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
