"""Tuning constants of the copies."""

THREADS = 256
# 16 loads in flight for each thread, and whole 128-byte lines of a 16-bit type.
TILE = 64
# With a shorter axis most of a tile is idle, and strided reads still share their cache lines.
LEAST_TILED_AXIS = 8
