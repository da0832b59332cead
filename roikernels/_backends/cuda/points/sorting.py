"""Launches points/sort.cu, which sorts each head's points by cell."""

import ctypes

from roikernels._backends.cuda.copying import engine as copying
from roikernels._backends.cuda.points import tuning
from roikernels._backends.cuda.runtime.launching import Divisor, Plan, ceil_div, divisor, planned
from roikernels._core.device import DeviceArray, Fields, Runtime
from roikernels._core.types import INT32

_BITS = 8  # of a digit
_DIGITS = 2**_BITS


class SortParams(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("source", "target", "counts", "ranges")],
        ("first_block", ctypes.c_int64),
        ("tiles", Divisor),
        *[(name, ctypes.c_int32) for name in ("count", "cells", "shift")],
    )


@planned
def plan_sort(step: str, owned: int) -> Plan:
    defines: dict[str, str | int] = {"OWNED": owned, "THREADS": _DIGITS}
    return Plan("points/sort.cu", f"points_{step}", defines, SortParams())


def pairs(runtime: Runtime, heads: int, count: int) -> DeviceArray:
    """Room for `count` entries or ranges of each head."""
    return runtime.empty((heads, count, 2), INT32, (8 * count, 8, 4))


def sort_by_cell(
    runtime: Runtime, entries: DeviceArray, cells: int
) -> tuple[DeviceArray, DeviceArray]:
    """The sorted entries, and each cell's range of them. `entries` is overwritten."""
    heads, count, _ = entries.shape
    owned = tuning.SORTED_PER_THREAD_AT_ONCE
    owned = owned if count <= _DIGITS * owned else tuning.SORTED_PER_THREAD
    tiles = ceil_div(count, _DIGITS * owned)
    spare, ranges = pairs(runtime, heads, count), pairs(runtime, heads, cells)
    fields: Fields = {"ranges": ranges.pointer, "tiles": divisor(tiles)}
    fields.update(count=count, cells=cells)
    steps = {"sort": tiles}
    if tiles > 1:
        counts = runtime.empty((heads * (tiles + 1) * _DIGITS,), INT32, (4,))
        fields["counts"], steps = counts.pointer, {"count": tiles, "scan": 1, **steps}

    def launch(step: str, blocks_per_head: int) -> None:
        fields.update(source=entries.pointer, target=spare.pointer)
        plan_sort(step, owned).launch_each(runtime, heads * blocks_per_head, fields)

    for digit in range(ceil_div(cells.bit_length(), _BITS)):
        fields["shift"] = digit * _BITS
        for step, blocks in steps.items():
            launch(step, blocks)
        entries, spare = spare, entries
    copying.zero(runtime, ranges)
    launch("ranges", tiles)
    return entries, ranges
