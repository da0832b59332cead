"""Tuning constants of roi_pool, from counting for an H100 and not from timing one."""

THREADS = 128
# Channels that share one bin's geometry; with their argmax they fill a sector.
CHANNELS = 4
# By the channels that a warp owns: (height, width). Either way it has 1024 cells.
TILES = {1: (32, 32), 8: (8, 16)}
# In bins: what a box costs a tile beyond its bins, and the least heavy tile.
WEIGHTS = (16, 256)
