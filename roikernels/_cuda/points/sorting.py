"""Launches points/sort.cu, which sorts each head's points by bucket."""

import ctypes

from roikernels._core.device import DeviceArray, Fields, Runtime
from roikernels._core.types import INT32
from roikernels._cuda.launching import (
    WARP,
    Divisor,
    Plan,
    ceil_div,
    divisor,
    planned,
)
from roikernels._cuda.tuning import points as tuning

_BITS = 8  # of a digit
_DIGITS = 2**_BITS


class SortParams(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("source", "target", "counts", "starts")],
        ("first_block", ctypes.c_int64),
        ("tiles", Divisor),
        *[(name, ctypes.c_int32) for name in ("count", "buckets", "shift")],
    )


@planned
def plan_sort(step: str) -> Plan:
    defines: dict[str, str | int] = {"OWNED": tuning.SORTED_PER_THREAD, "THREADS": _DIGITS}
    return Plan("points/sort.cu", f"points_{step}", defines, SortParams())


def integers(runtime: Runtime, count: int) -> DeviceArray:
    return runtime.empty((count,), INT32, (4,))


class Sort:
    """Holds the arrays that sort `count` entries of each head, and launches the sort.

    The caller fills in `unsorted`, and `counts` for the lowest digit. `buckets` is a multiple of 8
    above every entry's bucket. `spare` has room for the entries, and is free again afterwards.
    """

    def __init__(
        self, runtime: Runtime, heads: int, count: int, buckets: int, spare: DeviceArray
    ) -> None:
        self.runtime, self.heads, self.count, self.buckets = runtime, heads, count, buckets
        self.tiles = ceil_div(count, _DIGITS * tuning.SORTED_PER_THREAD)
        self.passes = int(ceil_div((buckets - 1).bit_length(), _BITS))
        self.counts = integers(runtime, heads * (self.tiles + 1) * _DIGITS)
        self.starts = integers(runtime, heads * buckets)
        self.entries = integers(runtime, 2 * heads * count)
        self._lists = self.entries, spare
        self.unsorted = self._lists[self.passes % 2]

    def launch(self) -> None:
        """Fill in the sorted `entries`, and the `starts` of the buckets."""
        fields: Fields = {"counts": self.counts.pointer, "starts": self.starts.pointer}
        fields.update(tiles=divisor(self.tiles), count=self.count, buckets=self.buckets)

        def launch(step: str, blocks_per_head: int, passes_left: int) -> None:
            source, target = self._lists[:: -1 if passes_left % 2 else 1]
            fields.update(source=source.pointer, target=target.pointer)
            plan_sort(step).launch_each(self.runtime, self.heads * blocks_per_head, fields)

        steps = [("count", self.tiles), ("scan", 1), ("sort", self.tiles)]
        for digit in range(self.passes):
            fields["shift"] = digit * _BITS
            for step, blocks in steps[digit == 0 :]:
                launch(step, blocks, self.passes - digit)
        launch("starts", self.buckets * WARP // _DIGITS, 0)
