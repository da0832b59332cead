"""A small, seeded, awkward call of every operator and of each of its variants."""

import math

import numpy as np
import pytest

from roikernels._geometry.boxes import QUAD, ROTATED
from roikernels._ops.operators import OPERATORS as RECORDS

from .arrays import LAYOUTS, each
from .calls import Call

# A name is an operator, or an operator and the variant that its options select.
OPTIONS = {
    "psroi_pool": {},
    "psroi_pool-torchvision": {"convention": "torchvision"},
    "deformable_psroi_pool": {"sample_per_part": 2, "trans_std": 0.2},
    "deformable_psroi_pool-grouped": {"group_size": (1, 2), "sample_per_part": 3},
    "deformable_psroi_pool-rigid": {"group_size": 1, "offsets": None},
    "deformable_psroi_pool-mmcv": {"convention": "mmcv", "group_size": 1, "sample_per_part": 0},
    "deformable_psroi_pool-mmcv_fixed": {"convention": "mmcv", "sample_per_part": 3},
    "prroi_pool": {},
    "prroi_pool-sensitive": {"position_sensitive": True},
    "roi_perspective_transform": {"output_size": (4, 9)},
    "roi_perspective_transform-stretched": {"output_size": (9, 10), "keep_aspect": False},
    "roi_align": {},
    "roi_align-legacy": {"sampling_ratio": 2, "aligned": False},
    "psroi_align": {},
    "psroi_align-fixed": {"sampling_ratio": 3},
    "roi_pool": {},
    "roi_align_rotated": {},
    "roi_align_rotated-legacy": {"sampling_ratio": 2, "aligned": False, "clockwise": True},
    "multiscale_roi_align": {"canonical_size": 28},
    "multiscale_roi_align-legacy": {
        "canonical_size": 7,
        "canonical_level": 2,
        "sampling_ratio": 2,
        "aligned": False,
    },
    "max_pool": {"kernel_size": 3, "stride": 2, "padding": 1},
    "max_pool-dilated": {"kernel_size": (2, 3), "stride": (3, 1), "dilation": 2, "padding": "same"},
    "avg_pool": {"kernel_size": 3, "stride": 1, "padding": 1},
    "avg_pool-inclusive": {
        "kernel_size": (4, 2),
        "stride": (3, 2),
        "padding": ((2, 1), (0, 0)),
        "ceil_mode": True,
        "count_include_pad": True,
    },
    "avg_pool-divided": {"kernel_size": 3, "stride": 2, "padding": 1, "divisor_override": -5},
    "adaptive_max_pool": {"output_size": (3, 5)},
    "adaptive_max_pool-global": {"output_size": 1},
    "adaptive_avg_pool": {"output_size": (4, 3)},
    "adaptive_avg_pool-global": {"output_size": 1},
}
VARIANTS = list(OPTIONS)
OPERATORS = list(RECORDS)
WINDOW_OPERATORS = [name for name in OPERATORS if not RECORDS[name].boxes]
ROI_OPERATORS = [name for name in OPERATORS if RECORDS[name].boxes]
# One operator for each kind of loop, where trying them all would only cost compile time.
ENGINES = [
    "roi_align",
    "psroi_pool",
    "deformable_psroi_pool",
    "roi_perspective_transform",
    "roi_pool",
    "max_pool",
    "avg_pool",
]
SCALE = 0.5


def for_each(names):
    return pytest.mark.parametrize("name", names)


def features(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    if dtype.kind in "iu":
        return (rng.integers(0, 256, shape) - 128 * (dtype.kind == "i")).astype(dtype)
    return rng.uniform(-1, 1, shape).astype(dtype)


def upright_boxes(rng, count, height, width):
    """In map pixels: whole, half, tiny, all of the map and beyond it, then some across borders."""
    extent = np.array([width, height])
    start = rng.uniform(-0.2, 0.8, (max(count, 5), 2)) * extent
    boxes = np.hstack([start, start + rng.uniform(0.1, 0.7, start.shape) * extent])
    boxes[0] = [1, 2, 7, 6]
    boxes[1] = [-0.75, 1.25, 5.25, 8.75]
    boxes[2, 2:] = boxes[2, :2] + 0.3
    boxes[3] = [-1.3, -1.7, width + 1.1, height + 0.6]
    boxes[4] += 2 * np.tile(extent, 2)
    return boxes[:count]


def as_kind(name, upright, angles=0.0, jitter=0.0):
    """Turn upright boxes into the kind that the operator takes."""
    centre, size = (upright[:, :2] + upright[:, 2:]) / 2, upright[:, 2:] - upright[:, :2]
    angles = np.broadcast_to(angles, len(upright))
    kind = RECORDS[name.partition("-")[0]].boxes
    if kind is ROTATED:
        return np.column_stack([centre, size, angles])
    if kind is QUAD:
        local = size[:, None] / 2 * (np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) + jitter)
        turned = (local @ [1, 1j]) * np.exp(1j * angles)[:, None]
        return (np.stack([turned.real, turned.imag], -1) + centre[:, None]).reshape(-1, 8)
    return upright


def channel_groups(name, options):
    """How many input channels each output channel has."""
    if "psroi" not in name and not options.get("position_sensitive"):
        return 1
    return math.prod(np.broadcast_to(options.get("group_size") or options["output_size"], 2))


def example(
    name, dtype="float32", *, images=2, channels=4, size=(11, 13), count=9, upright=None, **changes
):
    """`channels` counts output channels. `upright` rows are an image and a box in map pixels."""
    rng, operator = np.random.default_rng(0), name.partition("-")[0]
    if operator in WINDOW_OPERATORS:
        x = features(rng, (images, channels, *size), dtype)
        return Call(operator, x, OPTIONS[name] | changes)

    options = {"output_size": (2, 3)} | OPTIONS[name] | changes
    x = features(rng, (images, channels * channel_groups(name, options), *size), dtype)
    if upright is None:
        image = (np.arange(count) * 3 // 2 + 1) % max(images, 1)
        angles, jitter = rng.uniform(-3.5, 3.5, count), rng.uniform(-0.2, 0.2, (count, 4, 2))
        boxes = as_kind(name, upright_boxes(rng, count, *size) / SCALE, angles, jitter)
    else:
        upright = np.array(upright, float)
        image, boxes = upright[:, 0], as_kind(name, upright[:, 1:] / SCALE)
    real = np.float64 if x.dtype == np.float64 else np.float32
    arguments = {"boxes": np.column_stack([image, boxes]).astype(real), "spatial_scale": SCALE}
    if "offsets" in RECORDS[operator].inputs:
        classes = 2 if channels in (2, 4, 8) else 1
        arguments["offsets"] = rng.uniform(-1, 1, (len(boxes), 2 * classes, 2, 2)).astype(real)
    if RECORDS[operator].pyramid:
        steps = [1, 2, 4]
        x = each(lambda step: features(rng, x[..., ::step, ::step].shape, dtype), steps)
        arguments["spatial_scales"] = [arguments["spatial_scale"] / step for step in steps]
        del arguments["spatial_scale"]
    return Call(operator, x, arguments | options)


def scattered_example(name, count=150, size=(70, 90), channels=4):
    """Many small boxes on a large map, so that no box hides a tile or band that misses another."""
    rng = np.random.default_rng(3)
    corners = rng.uniform(-2, size[::-1], (count, 2))
    sides = np.exp(rng.uniform(-1.5, 2.2, (count, 2)))
    upright = np.column_stack([rng.integers(0, 2, count), corners, corners + sides])
    return example(name, size=size, channels=channels, upright=upright)


def busy_example(name, images=2):
    """Enough work to be shared among threads, with boxes piled on each other."""
    if name in ROI_OPERATORS:
        bins = (16, 48) if "perspective" in name else 3 if "psroi" in name else 7
        return example(name, images=images, channels=32, size=(48, 56), count=400, output_size=bins)
    return example(name, images=images, channels=32, size=(200, 180))


def prepared(backend, call, layout):
    """The call in that layout and a `grad_output` for it, found without the slow reference."""
    call = call.map_x(LAYOUTS[layout])
    output = call.output(backend)
    return call, np.random.default_rng(1).normal(size=output.shape).astype(output.dtype)
