"""This module finds the launches of the benchmarked rows."""

from functools import partial

from tests.benchmarks.workloads import ROWS
from tests.cuda.recording import launches_of

_COLUMNS = {"roi_align_rotated": 6, "roi_perspective_transform": 9}


def launches_of_row(row, dtype, channels_last):
    """Return the launches of forward and those of backward."""
    arguments = {name: value for name, value in row.options.items() if name != "channel_axis"}
    if row.boxes:
        arguments["boxes"] = (row.boxes.count, _COLUMNS.get(row.operator, 5))
    if row.offsets_shape:
        arguments["offsets"] = row.offsets_shape
    x = row.shapes if len(row.shapes) > 1 else row.shape
    record = partial(launches_of, row.operator, x, dtype, channels_last, **arguments)
    if row.operator == "max_pool":  # backward is given saved indices
        with_indices, backward = record(return_indices=True)
        return record(wrt=())[0] + with_indices, backward
    return record(wrt=row.wrt)


WORKLOADS = {row.title: partial(launches_of_row, row) for row in ROWS.values()}
