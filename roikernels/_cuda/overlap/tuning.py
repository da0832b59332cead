"""Tuning constants of overlaps and suppression, from modelling an H100 and not from timing one."""

TABLE_THREADS = 256
# The most pairs that a thread computes, once there are blocks for every multiprocessor.
PAIRS_PER_THREAD = 32
TABLE_BLOCKS = 1056

# Boxes are sorted in tiles by counting, whose cost grows with the tile, and then merged by a search
# of every other tile.
SORT_TILE = 512
SORT_THREADS = 256
SHARERS = 8
RANK_THREADS = 576  # 17 warps search, so up to 9216 boxes take one search each

# Upright, then rotated. A rotated overlap is long, so its threads get fewer pairs.
CLASH_THREADS = (128, 32)
CHUNK = 1024  # the largest block
STRIP = 16 * CHUNK  # whose lists of clashes take 36 MB
