"""Prints, as JSON, the host's time for one GPU call of every operator, on the stubbed driver.

    python -m tests.benchmarks.host_times ROUNDS [cupy|torch]

Each figure is the best round, on a row's full shapes and in its slower layout. A round starts with
nothing traced and warms up on other sizes, so the changing sizes that it times are all new to it.
The library really allocates, and CuPy really launches. The stub's callbacks count, and a real
driver's work does not.
PyTorch's tensors are CPU tensors that pass for a GPU's, and its backward is autograd's.
"""

import ctypes
import json
import sys
import time
from dataclasses import replace
from functools import partial
from operator import add
from unittest.mock import patch

import numpy as np

import roikernels as rk
from roikernels._core.layout import dense_strides
from roikernels._cuda import cupy_runtime
from roikernels._cuda.replay import forget_calls
from tests.benchmarks.workloads import LAYOUTS, ROWS, Data, as_list
from tests.cuda import stub_driver

OPERATORS = {
    **{row.operator: row for row in ROWS.values() if row.wrt},
    "psroi_align": replace(ROWS["rfcn"], operator="psroi_align"),
    "roi_pool": replace(ROWS["one_level"], operator="roi_pool"),
    "adaptive_max_pool": replace(ROWS["global"], operator="adaptive_max_pool"),
    "max_pool_5": replace(ROWS["stem"], options={"kernel_size": 5, "stride": 1, "padding": 2}),
    "adaptive_avg_pool_7": replace(
        ROWS["global"], shape=(8, 64, 40, 50), options={"output_size": 7}
    ),
    "prroi_pool": ROWS["iounet"],
    "prroi_pool_for_boxes": ROWS["tracker"],
    "multiscale_roi_align_of_1024": ROWS["fpn_box"],
}
REPEATED, WITH_OUT = "repeated", "repeated with out"
CHANGING, HOST_BOXES = "changing sizes", "changing sizes, boxes in host memory"
WARM_UP = "all of the warm-up"
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # glibc's
STEPS = 20
# How much the height, the width and each image's boxes grow: in the warm-up, and then when timed.
GROWTHS = [(n % STEPS, (7 * n + n // STEPS) % STEPS, (3 * n + 1) % STEPS) for n in range(3 * STEPS)]
GROWTHS += [(n, n, n) for n in range(STEPS)]


def _cupy_array(shape, channels_last):
    import cupy

    memory = cupy.cuda.alloc(4 * int(np.prod(shape)))
    return cupy.ndarray(shape, np.float32, memory, dense_strides(shape, 4, channels_last))


def _tensor(shape, channels_last):
    import torch

    return torch.empty_strided(shape, dense_strides(shape, 1, channels_last))


def _step(row, growth, layout, array):
    """Return a row with other sizes, on arrays that are never written, and its host boxes."""
    boxes = row.boxes and row.boxes._replace(count=row.boxes.count + growth[2] * row.shape[0])
    row = replace(row, shape=(*row.shape[:2], *map(add, row.shape[2:], growth)), boxes=boxes)
    extent = np.array(row.shape[:1:-1]) / row.scales[0]
    on_host = boxes and boxes.draw(row.shape[0], extent, False)
    maps = [array(shape, layout == "nhwc") for shape in row.shapes]
    data = Data(
        row.operator,
        maps if len(maps) > 1 else maps[0],
        array(row.output_shape, layout == "nhwc"),
        row.options,
        row.wrt,
        boxes and array(on_host.shape, False),
        row.offsets_shape and array(row.offsets_shape, False),
    )
    return data, on_host


def _torch_call(data, direction):
    import torch

    import roikernels.torch

    if direction == "forward":
        return data.call(direction, roikernels.torch)
    data = data.map(
        lambda array: torch.as_tensor(array).detach().requires_grad_(), as_list(data.wrt)
    )
    leaves = [leaf for name in as_list(data.wrt) for leaf in as_list(getattr(data, name))]
    output = as_list(data.call("forward", roikernels.torch)())[0]
    return partial(torch.autograd.grad, output, leaves, data.grad, retain_graph=True)


def _other_calls(growth, array):
    """Return the calls of the operators that pool nothing: a DETR, proposals and an OCR page."""
    down, across, more = growth
    shapes = [((100 + down) >> level, (167 + across) >> level) for level in range(4)]
    pixels = sum(height * width for height, width in shapes)
    points = 2, pixels, 8, 4, 4
    given = array((2, pixels, 8, 32)), shapes, array((*points, 2)), array(points)
    wrt, grad = ("value", "locations", "weights"), array((2, pixels, 256))
    few = 2, 300 + more, 8, 4, 4
    decoder = array((*few[:2], 256)), *given[:2], array((*few, 2)), array(few)
    boxes, page = array((4800 + more, 4)), array((2000 + down, 1500 + across, 3))
    return {
        ("deformable_attention", "forward"): partial(rk.deformable_attention, *given),
        ("deformable_attention", "backward"): partial(
            rk.deformable_attention_backward, grad, *given, wrt=wrt
        ),
        ("deformable_attention_in_a_decoder", "backward"): partial(
            rk.deformable_attention_backward, *decoder, wrt=wrt
        ),
        ("box_iou", "forward"): partial(rk.box_iou, boxes, array((20 + more, 4))),
        ("nms", "forward"): partial(rk.nms, boxes, array((4800 + more,)), 0.7, size=1000),
        ("crop", "forward"): partial(rk.crop, page, (48, 320), quads=array((200 + more, 8))),
    }


def _calls(library):
    """Return the calls of one round, under their operator, direction and situation."""
    array, call_of = (_tensor, _torch_call) if library == "torch" else (_cupy_array, Data.call)
    for name, row in OPERATORS.items():
        for layout in LAYOUTS:
            steps = [_step(row, growth, layout, array) for growth in GROWTHS]
            for direction in "forward", "backward":
                calls = [call_of(data, direction) for data, _ in steps]
                yield (name, direction, CHANGING), calls
                yield (name, direction, REPEATED), [calls[-STEPS]] * len(calls)
                if library == "cupy" and direction == "forward":
                    out = as_list(calls[-STEPS]())[0]
                    yield (
                        (name, direction, WITH_OUT),
                        [partial(calls[-STEPS], out=out)] * len(calls),
                    )
                if library == "cupy" and row.boxes:
                    hosted = [replace(data, boxes=boxes).call(direction) for data, boxes in steps]
                    yield (name, direction, HOST_BOXES), hosted
    if library == "cupy":
        steps = [_other_calls(growth, partial(array, channels_last=False)) for growth in GROWTHS]
        for key in steps[0]:
            yield (*key, CHANGING), [step[key] for step in steps]
            yield (*key, REPEATED), [steps[-STEPS][key]] * len(steps)


def _seconds(calls):
    """Return the time of the whole warm-up, and of one call after it."""
    forget_calls()
    warm_up, timed = (_seconds_of_all(part) for part in (calls[:-STEPS], calls[-STEPS:]))
    return warm_up, timed / STEPS


def _seconds_of_all(calls):
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def _pretend_tensors_are_on_a_gpu():
    import torch

    from roikernels.torch._ops import memory

    # PyTorch keeps a GPU's freed blocks. Without this each large one would be mapped anew.
    for option, value in (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1):
        ctypes.CDLL(None).mallopt(option, value)
    gpu = memory.TorchRuntime(0)
    gpu.place = torch.device("cpu")
    memory.runtime_of = lambda tensor: gpu
    torch._C._cuda_getCurrentRawStream = lambda device: 0


def main(rounds, library="cupy"):
    stub_driver.install(drop_launches=True)
    import cupy

    if library == "torch":
        _pretend_tensors_are_on_a_gpu()
    # A launch costs the host the same whatever the kernel does, so none is compiled but this.
    nothing = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    with patch.object(cupy_runtime, "load_function", lambda kernel: nothing):
        calls = list(_calls(library))
        # In turns, so that a busy moment of the machine spoils no call's every round.
        best = np.min([[_seconds(each) for _, each in calls] for _ in range(int(rounds))], axis=0)
    slowest = {}
    for (key, _), (warm_up, seconds) in zip(calls, best, strict=True):
        slowest[key] = max(seconds, slowest.get(key, 0))
        if key[2] == CHANGING:
            slowest[key[0], key[1], WARM_UP] = max(warm_up, slowest.get((*key[:2], WARM_UP), 0))
    print(json.dumps([[*key, seconds] for key, seconds in slowest.items()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
