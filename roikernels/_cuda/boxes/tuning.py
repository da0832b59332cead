"""Tuning constants of the tiles' lists of boxes, which every backward kernel reads."""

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
# With up to this many boxes, a block that owns a whole map tries them all, which saves a launch.
BOXES_TRIED_UNLISTED = 1024

# A shared tile is cut so that each block has about this part of the whole launch's work: a third
# to a half of what one place on a multiprocessor does.
SHARING_BLOCKS = 2048
# The sums of those blocks wait in at most this much memory, and a byte per element of the maps.
PARTIAL_BYTES = 16 << 20
# The block that ends last adds them up alone.
MOST_SHARES = 32

# A pixel's float32 sum gets extra precision when one box, or one bin of each box, could add this
# many terms to it, or all boxes could in each share of its tile, or when the average pixel
# gets this many.
LONG_SUM = 4096
LONG_AVERAGE_SUM = 256
