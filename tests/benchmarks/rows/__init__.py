"""The benchmarked rows of the operators that pool no map, one file per family."""

ARRAY_ROWS = {}
