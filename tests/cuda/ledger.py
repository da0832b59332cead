"""This module records a call's launches to the byte, and draws calls with changing sizes."""

import random
import zlib
from functools import partial
from math import prod

import numpy as np

import roikernels as rk
from roikernels._core.device import DeviceArray, Runtime
from roikernels._core.layout import dense_strides
from roikernels._ops.operators import OPERATORS as RECORDS
from tests.operators.examples import OPTIONS, VARIANTS, as_kind, channel_groups

WORKSPACE = 1 << 60


class Block(tuple):
    """This stands for a framework's array, by its shape, type, strides and any slice of rows."""

    def __getitem__(self, rows):
        return Block((*self, rows.start, rows.stop))

    def item(self):
        return 1


class Ledger(Runtime):
    """Addresses follow from what is stored there, so they do not depend on the order of asking.

    A compiled call joins its scratch arrays. Those numbered in `joined` are laid out likewise.
    """

    device = 0

    def __init__(self):
        self.start()

    def start(self, joined=()):
        self.launches, self.blocks, self.joined, self.workspace_bytes = [], [], joined, 0

    def empty(self, shape, dtype, strides):
        block = Block((shape, dtype, strides))
        pointer = zlib.crc32(repr(block).encode()) << 24
        if len(self.blocks) in self.joined:
            pointer = WORKSPACE + self.workspace_bytes
            self.workspace_bytes += -(-max(prod(shape) * dtype.itemsize, 1) // 256) * 256
        self.blocks.append(block)
        return DeviceArray(pointer, shape, strides, dtype, self, block)

    def allocate(self, size, shape, dtype, strides):
        assert size == prod(shape) * dtype.itemsize
        return super().allocate(size, shape, dtype, strides)

    def reserve(self, size):
        self.workspace_bytes += size
        return None, WORKSPACE

    def upload(self, host):
        assert host.flags.c_contiguous
        pointer = zlib.crc32(host.tobytes()) << 24
        return DeviceArray(pointer, host.shape, host.strides, host.dtype, self, None)

    def launch(self, launch, parameters):
        self.launches.append((launch, bytes(parameters)))


class Run:
    """Draws calls with the same options and types. A `calm` run is a detector's: only sizes change.

    Another also has empty axes, any strides and addresses, bad boxes, and shapes that do not fit.
    """

    def __init__(self, ledger, name, seed, calm=False):
        self.ledger, self.name, self.seed, self.calm = ledger, name, seed, calm
        self.random = random.Random(seed)

    def next(self):
        self.choose = random.Random(self.seed).choice  # gives each step the same choices
        self.dtype = self.choose(["float32", "float32", "float16", "float64", "uint8"])
        self.channels_last = self.choose([False, True])
        self.images, self.channels = self.size(2, 0), self.size(self.choose([1, 3, 8, 64]), 0)
        family = FAMILIES.get(self.name) or (roi if RECORDS[self.operator].boxes else window)
        return family(self)

    @property
    def operator(self):
        return self.name.partition("-")[0]

    def rarely(self, chance=0.03):
        return not self.calm and self.random.random() < chance

    def size(self, usual, spread=0.25):
        if self.rarely():
            return self.random.choice([0, 1, 2, 3, 8 * usual, 100 * usual])
        return round(usual * self.random.uniform(1 - spread, 1 + spread))

    def array(self, shape, dtype="float32", channels_last=False):
        dtype, shape = np.dtype(dtype), [n + self.rarely(0.002) for n in shape]
        order = len(shape) > 2 and channels_last != self.rarely()
        strides = [*dense_strides(tuple(shape), dtype.itemsize, order)]
        if self.rarely():
            strides[self.random.randrange(len(shape))] *= self.random.choice([0, -1, 2])
        pointer = (self.random.randrange(1, 9 if self.rarely() else 2**16) << 40) + (
            self.rarely() * dtype.itemsize
        )
        return DeviceArray(pointer, tuple(shape), tuple(strides), dtype, self.ledger, Block())

    def maps(self, shape, axis, dtype=None):
        array = self.array(shape, dtype or self.dtype, self.channels_last)
        return array.transpose((0, *range(2, len(shape)), 1)) if axis == -1 else array

    def regions(self, key, draw, count, can_have_column=True):
        """Return boxes in one of their forms, on the GPU or the host."""
        rng, images = np.random.default_rng(self.random.getrandbits(32)), self.images
        image = np.sort(rng.integers(0, max(images, 1), count))
        counts, rows = np.bincount(image, minlength=images), draw(rng, count)
        if count and self.rarely():
            rows[-1] = self.random.choice([np.nan, 1e30, 0, rows[-1][::-1]])

        def placed(array):
            return array if self.choose([False, True]) else self.array(array.shape, array.dtype)

        form = self.choose(["column"] * 3 * can_have_column + ["list", "index", "counts", "listed"])
        if form == "column" and count < 50 and self.choose([False, True]):
            return {key: np.column_stack([image, rows]).tolist()}
        if form == "column":
            return {key: placed(np.column_stack([image + self.rarely(), rows]).astype("f4"))}
        if form == "list":
            is_hosted = self.choose([False, True])
            parts = np.split(rows, np.cumsum(counts)[:-1])
            return {key: parts if is_hosted else [self.array(part.shape) for part in parts]}
        if form == "index":
            return {key: placed(rows), "image_index": placed(image)}
        counts = placed(counts) if form == "counts" else counts.tolist()
        return {key: placed(rows), "boxes_per_image": counts}

    def either_way(self, x, shapes, output_shape, options, wrts):
        """Return the forward call, perhaps with `out`, or the backward, perhaps from shapes."""
        axis, is_maximum = options["channel_axis"], RECORDS[self.operator].maximum
        mean = "float32" if self.dtype == "uint8" else self.dtype
        if self.choose([False, True]):
            if self.choose([False, False, True]):
                options["out"] = self.maps(output_shape, axis, self.dtype if is_maximum else mean)
            return partial(getattr(rk, self.operator), x, **options)
        grad = self.maps(output_shape, axis, self.choose([mean, mean, "float32"]))
        wrt = self.choose(wrts)
        x = shapes if wrt == "x" and not is_maximum and self.choose([False, True]) else x
        return partial(getattr(rk, f"{self.operator}_backward"), grad, x, **options, wrt=wrt)


def upright(rng, count):
    corners = rng.uniform(1, 30, (count, 2))
    return np.hstack([corners, corners + rng.uniform(2, 40, (count, 2))])


def roi(run):
    record, axis = RECORDS[run.operator], run.choose([1, 1, -1])
    options = {"output_size": (7, 6), "channel_axis": axis} | OPTIONS[run.name]
    count, height, width = run.size(run.choose([20, 700])), run.size(60), run.size(90)
    shape = run.images, run.channels * int(channel_groups(run.name, options)), height, width
    options |= run.regions("boxes", lambda *given: as_kind(run.name, upright(*given)), count)
    if "offsets" in record.inputs and "offsets" not in options:
        options["offsets"] = run.array((count, 2, 2, 2))
    if record.pyramid:
        steps = range(run.choose([2, 4, 9]))
        x = [run.maps((*shape[:2], (height >> n) + 1, (width >> n) + 1), axis) for n in steps]
        options["spatial_scales"], shapes = [0.5**n for n in steps], [level.shape for level in x]
        if run.choose([False, False, True]):
            options["levels"] = run.choose([np.zeros(count, int), run.array((count,), "int64")])
    else:
        shapes = (x := run.maps(shape, axis)).shape
    wrts = ["x", record.gradients] if options.get("offsets", True) else ["x"]
    return run.either_way(x, shapes, (count, run.channels, *options["output_size"]), options, wrts)


def window(run):
    axis, options = run.choose([1, 1, -1]), dict(OPTIONS[run.name])
    is_plane = any(isinstance(value, tuple) for value in options.values())
    sides = [run.size(n) for n in run.choose([(60, 90)] + [(500,), (9, 20, 30)] * (not is_plane))]
    record, shape = RECORDS[run.operator], (run.images, run.channels, *sides)
    outputs = sides
    try:
        probe = Ledger().empty((1, 1, *sides), np.dtype("f4"), (0,) * (2 + len(sides)))
        shape_of_result, *_ = getattr(rk, run.operator).__wrapped__(probe, **options)
        outputs = shape_of_result[2:]
    except ValueError:
        assert not run.calm
    options["channel_axis"], x = axis, run.maps(shape, axis)
    return run.either_way(x, x.shape, (*shape[:2], *outputs), options, [record.gradients[0]])


def attention(run):
    shapes = [(run.size(40 >> level), run.size(60 >> level)) for level in range(3)]
    pixels, queries = sum(map(prod, shapes)), run.size(run.choose([30, 3000]))
    value = run.array((run.images, pixels, 4, run.channels), run.dtype)
    points = run.images, queries, 4, 3, 4
    shapes = run.choose([shapes, run.array((3, 2), "int64")])
    given = shapes, run.array((*points, 2)), run.array(points)
    wrt = run.choose([None, "value", ("value", "locations", "weights")])
    if wrt is None:
        return partial(rk.deformable_attention, value, *given)
    grad = run.array((run.images, queries, 4 * run.channels), run.dtype)
    value = run.choose([value, value.shape]) if wrt == "value" else value
    return partial(rk.deformable_attention_backward, grad, value, *given, wrt=wrt)


def overlaps(run):
    count, numbers = run.size(run.choose([50, 3000, 20000])), 4 + ("rotated" in run.name)
    function, boxes = getattr(rk, run.name), run.array((count, numbers))
    if "iou" in run.name:
        paired = run.choose([False, True])
        others = run.array((count if paired else run.size(100), numbers))
        return partial(function, boxes, others, paired=paired)
    groups, size = run.choose([None, run.array((count,), "int64")]), run.choose([None, 100])
    return partial(function, boxes, run.array((count,)), 0.5, groups=groups, size=size)


def crop(run):
    picture = run.array((run.images, run.size(600), run.size(900), 3), run.dtype)
    key, draw = run.choose(
        [
            ("boxes", upright),
            ("quads", lambda *given: as_kind("roi_perspective_transform", upright(*given))),
            ("matrices", lambda rng, count: np.eye(2, 3) + rng.random((count, 2, 3)) / 4),
        ]
    )
    regions = run.regions(key, draw, run.size(30), key != "matrices")
    mean = np.array([1, 2, 3.5 + run.rarely()])
    return partial(rk.crop, picture, (16, 40), **regions, channels=(2, 1, 0), mean=mean)


FAMILIES = {
    "deformable_attention": attention,
    **dict.fromkeys(["box_iou", "box_iou_rotated", "nms", "nms_rotated"], overlaps),
    "crop": crop,
}
NAMES = [*VARIANTS, *FAMILIES]
