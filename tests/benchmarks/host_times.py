"""Prints, as JSON, the host's time for one GPU call of every operator, on the stubbed driver.

    python -m tests.benchmarks.host_times ROUNDS [cupy|torch]

Each figure is the best round, on a row's full shapes and in its slower layout. The library really
allocates, and CuPy really launches. The stub's callbacks count, and a real driver's work does not.
PyTorch's tensors are CPU tensors that pass for a GPU's, and its backward is autograd's.
"""

import json
import sys
import time
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from roikernels._backends.cuda.runtime import cupy_runtime
from roikernels._core.layout import dense_strides
from roikernels._ops.replay import forget_calls
from tests.benchmarks.workloads import LAYOUTS, ROWS, Data, as_list
from tests.cuda import stub_driver

OPERATORS = {
    **{row.operator: row for row in ROWS.values() if row.wrt},
    "psroi_align": replace(ROWS["rfcn"], operator="psroi_align"),
    "roi_pool": replace(ROWS["one_level"], operator="roi_pool"),
    "adaptive_max_pool": replace(ROWS["global"], operator="adaptive_max_pool"),
    "prroi_pool": ROWS["iounet"],
    "prroi_pool_for_boxes": ROWS["tracker"],
}
REPEATED, WITH_OUT = "repeated", "repeated with out"
CHANGING, HOST_BOXES = "changing sizes", "changing sizes, boxes in host memory"
STEPS, EARLIER_STEPS = 20, 40  # those that are timed, and those before, each with its own sizes


def _cupy_array(shape, channels_last):
    import cupy

    memory = cupy.cuda.alloc(4 * int(np.prod(shape)))
    return cupy.ndarray(shape, np.float32, memory, dense_strides(shape, 4, channels_last))


def _tensor(shape, channels_last):
    import torch

    return torch.empty_strided(shape, dense_strides(shape, 1, channels_last))


def _step(row, step, layout, array):
    """A row with sizes of its own, on arrays that are never written, and its boxes on the host."""
    boxes = row.boxes and row.boxes._replace(count=row.boxes.count + step * row.shape[0])
    row = replace(row, shape=(*row.shape[:2], *[n + step for n in row.shape[2:]]), boxes=boxes)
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


def _calls(library):
    """The calls of one round, under their operator, direction and situation."""
    array, call_of = (_tensor, _torch_call) if library == "torch" else (_cupy_array, Data.call)
    for name, row in OPERATORS.items():
        for layout in LAYOUTS:
            steps = [_step(row, step, layout, array) for step in range(STEPS + EARLIER_STEPS)][::-1]
            for direction in "forward", "backward":
                calls = [call_of(data, direction) for data, _ in steps]
                yield (name, direction, CHANGING), calls
                yield (name, direction, REPEATED), [calls[-1]] * len(calls)
                if library == "cupy" and direction == "forward":
                    out = as_list(calls[-1]())[0]
                    yield (name, direction, WITH_OUT), [partial(calls[-1], out=out)] * len(calls)
                if library == "cupy" and row.boxes:
                    hosted = [replace(data, boxes=boxes).call(direction) for data, boxes in steps]
                    yield (name, direction, HOST_BOXES), hosted


def _seconds(key, calls):
    forget_calls()
    for call in calls[:-STEPS]:
        call()
    start = time.perf_counter()
    for call in calls[-STEPS:]:
        call()
    return (time.perf_counter() - start) / STEPS


def _pretend_tensors_are_on_a_gpu():
    import torch

    from roikernels.torch import _memory

    gpu = _memory.TorchRuntime(0)
    gpu.place = torch.device("cpu")
    _memory.runtime_of = lambda tensor: gpu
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
        best = np.min([[_seconds(*pair) for pair in calls] for _ in range(int(rounds))], axis=0)
    slowest = {}
    for (key, _), seconds in zip(calls, best, strict=True):
        slowest[key] = max(seconds, slowest.get(key, 0))
    print(json.dumps([[*key, seconds] for key, seconds in slowest.items()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
