"""The benchmarked rows of the operators that pool no map, one file per family."""

from tests.benchmarks.rows import attention, crops, overlaps

ARRAY_ROWS = {**attention.ROWS, **overlaps.ROWS, **crops.ROWS}
