"""Each operator is exported at a real size, and timed beside its peer's export if it has one.

A call's peak memory counts its result but not its inputs, and fails the run past 1.5 GB.
"""

import gc
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision import ops

import roikernels
import roikernels.torch as rkt
from tests.benchmarks.boxes import Boxes
from tests.benchmarks.rows import attention, attention_peers
from tests.benchmarks.timing import measure, seconds_of
from tests.pytorch.cases import leaves
from tests.shipping import runtimes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
MOST_BYTES = 1.5e9
ON_MAP = {"output_size": 7, "spatial_scale": 0.25}
SCALES = 1 / 4, 1 / 8, 1 / 16, 1 / 32


def features(small, channels=256, step=1):
    sides = (20, 32) if small else (200, 336)
    return torch.randn(1, channels, *[side // step for side in sides])


def with_boxes(small, kind="upright", channels=256, offsets=False):
    """Return a map at stride 4 and 1000 boxes, whose sides have a median of 90 pixels."""
    x, count = features(small, channels), 8 if small else 1000
    boxes = Boxes(count, 90, kind=kind).draw(1, 4 * np.array(x.shape[:1:-1]), False)
    return x, torch.from_numpy(boxes), *[torch.randn(count, 2, 7, 7)] * offsets


def pyramid(small):
    return *with_boxes(small)[::-1], *[features(small, step=step) for step in (2, 4, 8)]


def encoder(small):
    data = attention.draw(attention.ENCODER_LEVELS, 1, 0, 2.5, "float32", False, small)
    return tuple(map(torch.from_numpy, data.arrays.values()))


def attend(function):
    def call(value, *points):
        is_small = value.shape[1] < 1000
        shapes = [(h // 12, w // 12) if is_small else (h, w) for h, w in attention.ENCODER_LEVELS]
        return function(value, shapes, *points)

    return call


def convolution(small):
    x = features(small, 8 if small else 256, step=2)
    return x, torch.randn(1, 18, *x.shape[2:]), torch.randn(x.shape[1], x.shape[1], 3, 3) / 48


def people(small):
    picture = torch.randint(256, (108, 192, 3) if small else (1080, 1920, 3), dtype=torch.uint8)
    boxes = Boxes(20, 300, 0.4, aspect=(1 / 3, 1 / 2)).draw(
        1, np.array(picture.shape[1::-1]), False
    )
    return picture, torch.from_numpy(boxes[:, 1:])


def candidates(small, kind="upright"):
    boxes = with_boxes(small, kind, 1)[1][:, 1:]
    return boxes, torch.rand(len(boxes))


def on_boxes(function, peer=None, inputs=with_boxes, **options):
    return inputs, partial(function, **ON_MAP | options), peer and partial(peer, **ON_MAP | options)


def on_map(function, peer, *options, **named):
    calls = [f and (lambda x, f=f: f(x, *options, **named)) for f in (function, peer)]
    return lambda small: (features(small),), *calls


def on_pairs(function, peer=None, kind="upright"):
    calls = [f and (lambda boxes, _, f=f: f(boxes, boxes)) for f in (function, peer)]
    return partial(candidates, kind=kind), *calls


sensitive, moved = partial(with_boxes, channels=5 * 49), partial(with_boxes, offsets=True)
mmcv = partial(on_boxes, rkt.deformable_psroi_pool, None, moved, convention="mmcv", group_size=1)
# Each row has a function that makes the inputs, our call, and the peer's.
ROWS = {
    "roi_align": on_boxes(rkt.roi_align, ops.roi_align, aligned=True),
    "roi_align-2": on_boxes(rkt.roi_align, ops.roi_align, aligned=True, sampling_ratio=2),
    "multiscale_roi_align-2": (
        pyramid,
        lambda b, *x: rkt.multiscale_roi_align(x, b, 7, spatial_scales=SCALES, sampling_ratio=2),
        None,
    ),
    "roi_pool": on_boxes(rkt.roi_pool, ops.roi_pool),
    "prroi_pool": on_boxes(rkt.prroi_pool),
    "psroi_pool": on_boxes(
        partial(rkt.psroi_pool, convention="torchvision"), ops.ps_roi_pool, sensitive
    ),
    "psroi_align": on_boxes(rkt.psroi_align, ops.ps_roi_align, sensitive),
    "deformable_psroi_pool-4": on_boxes(
        rkt.deformable_psroi_pool, None, partial(moved, channels=5 * 49), sample_per_part=4
    ),
    "deformable_psroi_pool-mmcv": mmcv(sample_per_part=0),
    "deformable_psroi_pool-mmcv-2": mmcv(sample_per_part=2),
    "roi_align_rotated-2": on_boxes(
        rkt.roi_align_rotated, None, partial(with_boxes, kind="rotated"), sampling_ratio=2
    ),
    "roi_perspective_transform": on_boxes(
        rkt.roi_perspective_transform, None, partial(with_boxes, kind="quad"), output_size=(8, 16)
    ),
    "max_pool": on_map(rkt.max_pool, functional.max_pool2d, 3, 2, 1),
    "max_pool-indices": on_map(rkt.max_pool, functional.max_pool2d, 3, 2, 1, return_indices=True),
    "avg_pool": on_map(rkt.avg_pool, functional.avg_pool2d, 3, 2, 1, count_include_pad=False),
    "avg_pool-dilated": on_map(rkt.avg_pool, None, 13, 1, 12, dilation=2),
    "adaptive_max_pool": on_map(rkt.adaptive_max_pool, functional.adaptive_max_pool2d, 4),
    "adaptive_max_pool-uneven": on_map(rkt.adaptive_max_pool, None, 7),
    "adaptive_avg_pool": on_map(rkt.adaptive_avg_pool, functional.adaptive_avg_pool2d, 4),
    "adaptive_avg_pool-uneven": on_map(rkt.adaptive_avg_pool, None, 7),
    "deformable_attention": (
        encoder,
        *map(attend, (rkt.deformable_attention, attention_peers.attend)),
    ),
    "deformable_conv2d": (
        convolution,
        *[partial(f, padding=1) for f in (rkt.deformable_conv2d, ops.deform_conv2d)],
    ),
    "crop": (people, lambda picture, boxes: rkt.crop(picture, (256, 192), boxes=boxes), None),
    "box_iou": on_pairs(rkt.box_iou, ops.box_iou),
    "box_iou_rotated": on_pairs(rkt.box_iou_rotated, kind="rotated"),
    "nms": (candidates, *[partial(nms, iou_threshold=0.5) for nms in (rkt.nms, ops.nms)]),
}
_NO_ONNX_PEER = "psroi_pool", "psroi_align"  # torchvision cannot export them.
_TRACED_PEERS = ("roi_pool",)  # It exports only with dynamo=False.


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(leaves(self.function(*inputs)))


def exported(function, inputs, target, path, dynamo=True):
    if target == "decomposed":
        program = torch.export.export(Model(function), inputs)
        return program.run_decompositions(rkt.decompositions()).module()
    names = runtimes.input_names(len(inputs))
    torch.onnx.export(
        Model(function).eval(), inputs, path, input_names=names, verbose=False, dynamo=dynamo
    )
    return getattr(runtimes, target)(path)


def with_peak(call):
    """Return a call's result, and the most that it added to the memory of this process."""

    def resident(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, result = resident("VmRSS"), call()
    return result, resident("VmHWM") - before


def pytest_generate_tests(metafunc):
    cases = [(name, t) for name in ROWS for t in ("decomposed", "onnxruntime", "openvino")]
    if (
        metafunc.config.option.benchmark_disable
    ):  # Exporting is slow, and the tests export them all.
        cases = [("max_pool", target) for _, target in cases[:3]] + [(n, None) for n in ROWS]
    metafunc.parametrize(("name", "target"), [c for c in cases if c != ("nms", "decomposed")])


@pytest.mark.benchmark(group="exports")
def test_export(benchmark, name, target, tmp_path):
    """Without a target, this only checks that the row's calls run."""
    torch.manual_seed(0)
    torch.set_num_threads(roikernels.get_num_threads())
    make, ours, peer = ROWS[name]
    inputs, title = make(benchmark.disabled), f"Exported `{name}`, {target}"
    with roikernels.cpu_backend("numpy" if benchmark.disabled else "numba"):
        want = Model(ours)(*inputs)[0]
    if target is None:
        assert peer is None or Model(peer)(*inputs)[0].shape == want.shape
        return

    call = partial(exported(ours, inputs, target, tmp_path / "ours.onnx"), *inputs)
    results, peak = with_peak(call)
    np.testing.assert_allclose(results[0], want, atol=1e-3 * want.abs().max().item())
    measure(benchmark, call, seconds_of(call))
    if benchmark.disabled:
        return
    figures = [
        (title, benchmark.stats["min"], None, "s"),
        (f"{title}, peak", peak, MOST_BYTES, "bytes"),
    ]
    if peer and (target == "decomposed" or name not in _NO_ONNX_PEER):
        given = target, tmp_path / "peer.onnx", name not in _TRACED_PEERS
        call = partial(exported(peer, inputs, *given), *inputs)
        figures.append((f"{title}, peer", min(seconds_of(call) for _ in range(3)), None, "s"))
    benchmark.extra_info.update(table="costs", figures=figures)
