"""The benchmarked rows: their seeded data and our call on it. It needs only NumPy.

data = ROWS["fpn_box"].data(layout="nhwc")
data.call("backward")()
"""

import math
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

import roikernels as rk
from tests.benchmarks.boxes import Boxes

LAYOUTS = ("nchw", "nhwc")
_PERIOD = 2**22 - 3  # a prime, so that no two planes are alike


@cache
def _period(dtype, seed):
    """Seed 0 gives features as after an activation: half are zeros, of both signs."""
    rng = np.random.default_rng(seed)
    if dtype == "uint8":
        return rng.integers(256, size=_PERIOD, dtype=dtype)
    values = rng.standard_normal(_PERIOD, np.float32)
    if seed == 0:
        values = np.where(values > 0, values, np.copysign(np.float32(0), values + 0.67))
    return values.astype(dtype)


def noise(shape, dtype, layout="nchw", seed=0):
    """Random values for a channels-first shape. "nhwc" puts the channels innermost in memory."""
    if layout == "nhwc":
        return np.moveaxis(noise((shape[0], *shape[2:], shape[1]), dtype, seed=seed), -1, 1)
    values, period = np.empty(math.prod(shape), dtype), _period(dtype, seed)
    for start in range(0, values.size, _PERIOD):
        values[start : start + _PERIOD] = period[: values.size - start]
    return values.reshape(shape)


def as_list(value):
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class Data:
    """The arguments of one row's forward and backward calls."""

    operator: str
    x: Any
    grad: Any
    options: dict
    wrt: Any = "x"
    boxes: Any = None
    offsets: Any = None

    @property
    def arguments(self):
        return [a for a in (self.x, self.boxes, self.offsets) if a is not None]

    def call(self, direction, library=rk):
        """The public call, ready to run. A maximum's backward gets saved indices."""
        forward = partial(getattr(library, self.operator), *self.arguments, **self.options)
        if direction == "forward":
            return forward
        options = {**self.options, "wrt": self.wrt}
        if self.operator.endswith("max_pool"):
            options["indices"] = forward(return_indices=True)[1]
        backward = getattr(library, f"{self.operator}_backward")
        return partial(backward, self.grad, *self.arguments, **options)

    def map(self, function, names=("x", "grad", "boxes", "offsets")):
        """The same call on converted arrays."""

        def convert(value):
            return [function(a) for a in value] if isinstance(value, list) else function(value)

        present = [name for name in names if getattr(self, name) is not None]
        return replace(self, **{name: convert(getattr(self, name)) for name in present})

    def with_inputs(self, function):
        """The same call with the maps converted, and those maps."""
        data = self.map(function, ["x"])
        return data, as_list(data.x)

    def some_boxes(self, count):
        """The same call on `count` evenly spaced boxes."""
        step = max(len(self.boxes) // count, 1)
        return self.map(lambda a: a[::step].copy(order="K"), ("grad", "boxes", "offsets"))


@dataclass(frozen=True, eq=False)
class Row:
    """A workload. `shape` is channels-first, and the finest level of a pyramid."""

    title: str
    operator: str
    shape: tuple
    options: dict = field(default_factory=dict)
    boxes: Boxes | None = None
    wrt: Any = "x"  # None if the row has no backward
    dtype: str | None = None  # if it is fixed

    @property
    def scales(self):
        return self.options.get("spatial_scales", [self.options.get("spatial_scale", 1)])

    @property
    def shapes(self):
        sides = self.shape[2:]
        return [(*self.shape[:2], *[n >> i for n in sides]) for i in range(len(self.scales))]

    @property
    def groups(self):
        """Input channels for each output channel."""
        return self.options["output_size"] ** 2 if "psroi" in self.operator else 1

    @property
    def output_shape(self):
        images, channels, *sides = self.shape
        if "kernel_size" in self.options:
            kernel, stride, padding = self.options.values()
            return (images, channels, *[(n + 2 * padding - kernel) // stride + 1 for n in sides])
        size = np.broadcast_to(self.options["output_size"], len(sides)).tolist()
        return (self.boxes.count if self.boxes else images, channels // self.groups, *size)

    @property
    def offsets_shape(self):
        count, classes, *size = self.output_shape
        return (count, 2 * classes, *size) if "deformable" in self.operator else None

    def window_bytes(self, direction, dtype):
        """Each input read once and each output written once, with a maximum's saved indices."""
        outputs, has_indices = math.prod(self.output_shape), "max" in self.operator
        indices = 8 * outputs * (has_indices and direction == "backward")
        return (math.prod(self.shape) + outputs) * np.dtype(dtype).itemsize + indices

    def data(self, layout="nchw", dtype="float32", piled=False):
        maps = [noise(shape, self.dtype or dtype, layout) for shape in self.shapes]
        grad = noise(self.output_shape, dtype, layout, seed=1) if self.wrt else None
        extent = np.array(self.shape[:1:-1]) / self.scales[0]
        boxes = self.boxes and self.boxes.draw(self.shape[0], extent, piled)
        offsets = self.offsets_shape and noise(self.offsets_shape, "float32", seed=2)
        x = maps if len(maps) > 1 else maps[0]
        data = Data(self.operator, x, grad, self.options, self.wrt, boxes, offsets)
        if self.options.get("channel_axis") == -1:
            return data.map(lambda array: np.moveaxis(array, 1, -1), ("x", "grad"))
        return data

    def with_channels(self, count):
        """The row with `count` output channels."""
        return replace(self, shape=(self.shape[0], count * self.groups, *self.shape[2:]))

    def with_more_boxes(self, factor):
        return replace(self, boxes=self.boxes._replace(count=self.boxes.count * factor))

    def with_more_pixels(self, factor):
        """The row on larger maps, with the boxes enlarged in proportion."""
        stretch = factor ** (1 / len(self.shape[2:]))
        shape = (*self.shape[:2], *[round(n * stretch) for n in self.shape[2:]])
        boxes = self.boxes and self.boxes._replace(median=self.boxes.median * stretch)
        return replace(self, shape=shape, boxes=boxes)

    def thinned(self):
        """The same maps and boxes, with at most 16 output channels."""
        return self.with_channels(min(self.output_shape[1], 16))

    @property
    def variants(self):
        backward = ["backward", "backward_piled"] if self.boxes else ["backward"]
        return ["forward", *backward] if self.wrt else ["forward"]

    def shrunk(self):
        """The same call, small enough for the emulator."""
        images, sides = min(self.shape[0], 2), [min(n, 32) for n in self.shape[2:]]
        boxes = self.boxes and self.boxes._replace(count=4 * images)
        small = replace(self, shape=(images, self.shape[1], *sides), boxes=boxes)
        return small.with_channels(min(self.output_shape[1], 4))


def _pyramid(title, count, size):
    # torchvision's MultiScaleRoIAlign cannot align.
    options = {"output_size": size, "sampling_ratio": 2, "aligned": False}
    options["spatial_scales"] = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
    return Row(title, "multiscale_roi_align", (2, 256, 200, 336), options, Boxes(count, 90))


def _window(title, operator, shape, kernel, stride, padding):
    options = {"kernel_size": kernel, "stride": stride, "padding": padding}
    return Row(title, operator, shape, options)


def _pooled(size, scale, **options):
    return {"output_size": size, "spatial_scale": scale, **options}


_SCORE_MAPS, _LEVEL = (1, 3969, 38, 63), (2, 256, 100, 168)

ROWS = {
    "rfcn": Row("R-FCN", "psroi_pool", _SCORE_MAPS, _pooled(7, 1 / 16), Boxes(300, 70)),
    "deformable": Row(
        "Deformable R-FCN",
        "deformable_psroi_pool",
        _SCORE_MAPS,
        _pooled(7, 1 / 16, sample_per_part=4, trans_std=0.1),
        Boxes(300, 70),
        wrt=("x", "offsets"),
    ),
    "iounet": Row(
        "IoU-Net training", "prroi_pool", (64, 256, 36, 36), _pooled(5, 1 / 8), Boxes(1024, 58, 0.2)
    ),
    "tracker": Row(
        "Tracker step",
        "prroi_pool",
        (1, 256, 36, 36),
        _pooled(5, 1 / 8),
        Boxes(10, 58, 0.2),
        wrt="boxes",
    ),
    "ocr": Row(
        "OCR page",
        "roi_perspective_transform",
        (1, 3, 2000, 1500),
        _pooled((48, 320), 1, keep_aspect=False, channel_axis=-1),
        Boxes(200, 100, 0.3, "quad", aspect=(4, 12)),
        wrt=None,
        dtype="uint8",
    ),
    "spotting": Row(
        "Text spotting",
        "roi_perspective_transform",
        (8, 32, 160, 160),
        _pooled((8, 64), 1 / 4, keep_aspect=False),
        Boxes(256, 64, 0.4, "quad", aspect=(4, 12)),
    ),
    "fpn_box": _pyramid("FPN box head", 1024, 7),
    "fpn_mask": _pyramid("FPN mask head", 256, 14),
    "one_level": Row("One level", "roi_align", _LEVEL, _pooled(7, 1 / 8), Boxes(1024, 110, 0.4)),
    "rotated": Row(
        "Rotated",
        "roi_align_rotated",
        _LEVEL,
        _pooled(7, 1 / 8, sampling_ratio=2),
        Boxes(1024, 110, 0.4, "rotated"),
    ),
    "stem": _window("ResNet stem", "max_pool", (32, 64, 112, 112), 3, 2, 1),
    "transition": _window("Transition", "avg_pool", (32, 256, 56, 56), 2, 2, 0),
    "inception": _window("Inception", "avg_pool", (32, 288, 35, 35), 3, 1, 1),
    "video": _window("Video", "max_pool", (4, 64, 16, 56, 56), 3, 2, 1),
    "global": Row("Global", "adaptive_avg_pool", (256, 2048, 7, 7), {"output_size": 1}),
}
