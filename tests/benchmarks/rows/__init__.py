"""The benchmarked rows of the operators that pool no map, one file per family."""

from tests.benchmarks.rows import attention, convolution, crops, overlaps, rotated_loss

ARRAY_ROWS = {
    **attention.ROWS,
    **convolution.ROWS,
    **overlaps.ROWS,
    **rotated_loss.ROWS,
    **crops.ROWS,
}
