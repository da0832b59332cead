"""Each row in each direction, layout and type, with its target and the bytes that it must move."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

import roikernels as rk
from tests.benchmarks.rows import ARRAY_ROWS
from tests.benchmarks.workloads import LAYOUTS, ROWS, as_list


class Target(NamedTuple):
    """`kind` is "ratio" (at least), "forwards" (at most), "host" (seconds) or "bandwidth"."""

    kind: str
    value: float


ENOUGH_BANDWIDTH = 0.8  # of a device-to-device copy
HOST_TIME = Target("host", 30e-6)
_WINDOW = Target("bandwidth", ENOUGH_BANDWIDTH)


def _both(*targets):
    return dict.fromkeys(LAYOUTS, targets)


# For each layout, forward and backward. A number is the fastest peer's time over ours.
CPU_TARGETS = {
    "rfcn": {"nchw": (18, 12)},
    "deformable": {"nchw": (15, Target("forwards", 3))},
    "iounet": {"nchw": (10, 50)},
    "tracker": {"nchw": (3, Target("forwards", 2))},
    "ocr": {"nhwc": (2.5,)},
    "spotting": {"nchw": (5, 10)},
    "fpn_box": {"nchw": (20, 45), "nhwc": (40, 55)},
    "fpn_mask": {"nchw": (12, 25), "nhwc": (30, 40)},
    "one_level": {"nchw": (15, 70)},
    "rotated": {"nchw": (20, 35)},
    "stem": {"nchw": (1.5, 4), "nhwc": (1.5, 3.5)},
    "transition": _both(1, 6),
    "inception": {"nchw": (1.5, 10), "nhwc": (1.5, 3)},
    "video": {"nchw": (1.2, 3.5), "nhwc": (1.2, 3)},
    "global": _both(1, 4),
}
# In the order of running, so that a short turn on a GPU measures the FPN rows.
GPU_TARGETS = {
    "fpn_box": {"nchw": (4, 6), "nhwc": (6, 8)},
    "fpn_mask": {"nchw": (3, 3), "nhwc": (5, 5)},
    "rfcn": _both(1.6, 3),
    "deformable": _both(3, 4),
    "iounet": _both(4, 5),
    "tracker": _both(HOST_TIME, HOST_TIME),
    "ocr": {"nhwc": (3,)},
    "spotting": _both(2, 2),
    "one_level": {"nchw": (4, 8), "nhwc": (6, 12)},
    "rotated": _both(3, 7),
    **{name: _both(_WINDOW, _WINDOW) for name, row in ROWS.items() if not row.boxes},
}
_ANY = "-"  # the layout of a row that has only one
CPU_TARGETS |= {name: {_ANY: r.cpu_targets} for name, r in ARRAY_ROWS.items() if r.cpu_targets}
GPU_TARGETS |= {name: {_ANY: r.gpu_targets} for name, r in ARRAY_ROWS.items() if r.gpu_targets}
_NUMPY_MATCHES_PEERS = ("iounet", "fpn_box", "fpn_mask", "one_level")


class Case(NamedTuple):
    name: str
    variant: str  # "forward", "backward" or "backward_piled"
    layout: str
    dtype: str = "float32"

    def __str__(self):
        return "-".join(part for part in self if part != _ANY)

    @property
    def row(self):
        return ROWS.get(self.name) or ARRAY_ROWS[self.name]

    @property
    def waits(self):
        return self.name in ARRAY_ROWS and self.row.waits

    @property
    def direction(self):
        return self.variant.removesuffix("_piled")

    @lru_cache(maxsize=1)  # noqa: B019 - the contenders of a case run one after another
    def data(self, shrunk=False, thin=False):
        row = self.row.shrunk() if shrunk else self.row
        row = row.thinned() if thin else row
        return row.data(self.layout, self.dtype, piled=self.variant.endswith("piled"))

    def target(self, targets):
        target = targets[self.name][self.layout][self.direction == "backward"]
        return target if isinstance(target, Target) else Target("ratio", target)

    @property
    def numpy_target(self):
        return Target("ratio", 1 if self.name in _NUMPY_MATCHES_PEERS else 1 / 5)

    def least_bytes(self):
        """Each input read once and each output written once. Only sampled pixels are read."""
        if self.name in ARRAY_ROWS:
            return self.row.bytes_moved(self.variant, self.dtype)
        row, size = self.row, np.dtype(self.dtype).itemsize
        if not row.boxes:
            return row.window_bytes(self.direction, self.dtype)
        maps = [math.prod(shape) * (1 if row.dtype else size) for shape in row.shapes]
        sampled = np.dot(maps, _sampled_shares(self.name, self.variant.endswith("piled")))
        outputs = math.prod(row.output_shape)
        offsets = 4 * math.prod(row.offsets_shape or [0])
        if self.direction == "forward":
            return int(sampled + offsets + outputs * size)
        moved = {"x": sum(maps), "boxes": sampled, "offsets": sampled + 2 * offsets}
        return int(outputs * size + sum(moved[name] for name in as_list(row.wrt)))

    def scratch_bound(self):
        """Twice input plus output in float32, 32 MB, and 300 bytes a box."""
        row = self.row
        if self.name in ARRAY_ROWS:
            return row.scratch_bound()
        elements = sum(map(math.prod, [*row.shapes, row.output_shape]))
        return 8 * elements + 32_000_000 + 300 * (row.boxes.count if row.boxes else 0)


@cache
def _sampled_shares(name, piled):
    """For each level, the share of its pixels that any output depends on."""
    data = ROWS[name].with_channels(1).data(piled=piled)
    with rk.cpu_backend("numpy"):
        ones = np.ones_like(arrays_of(data.call("forward")())[0])
        backward = getattr(rk, f"{data.operator}_backward")
        weights = backward(ones, *data.arguments, **data.options)
    return [np.count_nonzero(level) / level.size for level in as_list(weights)]


def arrays_of(result):
    """The arrays of a result that peers also give."""
    return [result.output] if hasattr(result, "output") else as_list(result)


def _cases(targets, dtypes):
    for name, layouts in targets.items():
        row = ROWS.get(name) or ARRAY_ROWS[name]
        for dtype in dtypes[: 1 if row.dtype else None]:
            for layout in layouts:
                for variant in row.variants:
                    yield Case(name, variant, layout, dtype)


CPU_CASES = list(_cases(CPU_TARGETS, ["float32"]))
GPU_CASES = list(_cases(GPU_TARGETS, ["float32", "float16"]))
