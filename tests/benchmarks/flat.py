"""Launches flat*.cu on data that holds CuPy arrays, or NumPy's inside `emulate_cuda()`.

As the peers do, it transposes channels-last arrays first. It sums gradients in float32.
"""

import ctypes
import math
from functools import partial
from pathlib import Path

import numpy as np

from roikernels._core.device import Kernel, Launch
from roikernels._cuda import copying
from roikernels._cuda.launching import c_type, ceil_div
from roikernels._inputs import arrays
from tests.benchmarks.workloads import as_list

ENTRIES = {
    "deformable_psroi_pool": "deformable",
    "prroi_pool": "precise",
    "roi_align_rotated": "rotated",
    "deformable_attention": "flat_attention",
}
_SOURCE = str(Path(__file__).with_name("flat.cu"))
_THREADS = 256
_FLOAT32 = np.dtype(np.float32)
_POINTERS = ("x", "boxes", "offsets", "grad", "out", "grad_x", "grad_geometry")
_SIZES = ("count", "channels", "height", "width", "bins", "samples")


class FlatParams(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_void_p) for name in _POINTERS],
        *[(name, ctypes.c_int32) for name in _SIZES],
        *[(name, ctypes.c_float) for name in ("scale", "trans_std")],
    )


class FlatAttentionParams(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("value", "locations", "weights", "grad", "out")],
        *[(f"grad_{name}", ctypes.c_void_p) for name in ("value", "locations", "weights")],
        *[(name, ctypes.c_int32) for name in ("count", "pixels", "heads", "channels")],
        *[(name, ctypes.c_int32) for name in ("queries", "levels", "points")],
        ("sizes", ctypes.c_int32 * 8),
    )


def kernel_of(operator, dtype, wrt):
    if operator == "deformable_attention":
        defines = ("T", c_type(np.dtype(dtype))), ("BACKWARD", int(bool(wrt)))
        return Kernel(_SOURCE.replace("flat.cu", "flat_attention.cu"), ENTRIES[operator], defines)
    flags = (("GRAD_X", int("x" in wrt)), ("GRAD_GEOMETRY", int(bool(set(wrt) - {"x"}))))
    return Kernel(_SOURCE, ENTRIES[operator], (("T", c_type(np.dtype(dtype))), *flags))


def _strides(shape, dtype):
    return tuple([math.prod(shape[i + 1 :]) * dtype.itemsize for i in range(len(shape))])


def _empty_like(array, dtype):
    return array.runtime.empty(array.shape, dtype, _strides(array.shape, dtype))


def _nchw(array, dtype):
    if array.dtype == dtype and array.strides == _strides(array.shape, dtype):
        return array
    dense = _empty_like(array, dtype)
    copying.copy(array.runtime, array, dense)
    return dense


def _run(data, wrt):
    data = data.map(lambda array: arrays.read_data(array, "an array"))
    x, options, dtype = data.x, data.options, data.x.dtype
    held = {"boxes": data.boxes, "offsets": data.offsets}
    if wrt != ["x"]:
        held["x"] = _nchw(x, dtype)
    if wrt:
        held["grad"] = _nchw(data.grad, dtype)
    else:
        held["out"] = _empty_like(data.grad, dtype)
    sums = {name: _empty_like(getattr(data, name), _FLOAT32) for name in wrt}
    for name, total in sums.items():
        copying.zero(x.runtime, total)
        held["grad_x" if name == "x" else "grad_geometry"] = total

    params = FlatParams(
        **{name: array.pointer for name, array in held.items() if array is not None},
        count=math.prod(data.grad.shape),
        channels=data.grad.shape[1],
        height=x.shape[2],
        width=x.shape[3],
        bins=options["output_size"],
        samples=options.get("sample_per_part", options.get("sampling_ratio", 0)),
        scale=options["spatial_scale"],
        trans_std=options.get("trans_std", 0),
    )
    grid = (ceil_div(params.count, _THREADS), 1, 1)
    x.runtime.launch(Launch(kernel_of(data.operator, dtype, wrt), grid, (_THREADS, 1, 1)), params)
    results = [_nchw(sums[name], getattr(data, name).dtype) for name in wrt] or [held["out"]]
    return [array.owner for array in results]


def _attend(data, wrt):
    data = data.map(lambda array: arrays.read_data(array, "an array"))
    value, weights = data.arrays["value"], data.arrays["weights"]
    results = {f"grad_{name}": _empty_like(data.arrays[name], _FLOAT32) for name in wrt}
    results = results or {"out": _empty_like(data.grad, value.dtype)}
    if wrt:
        copying.zero(value.runtime, results["grad_value"])
    held = {**data.arrays, "grad": data.grad, **results}
    params = FlatAttentionParams(**{name: array.pointer for name, array in held.items()})
    params.count, params.sizes = math.prod(data.grad.shape), sum(data.options["shapes"], ())
    _, params.pixels, params.heads, params.channels = value.shape
    _, params.queries, _, params.levels, params.points = weights.shape
    kernel, grid = kernel_of(data.operator, value.dtype, wrt), ceil_div(params.count, _THREADS)
    value.runtime.launch(Launch(kernel, (grid, 1, 1), (_THREADS, 1, 1)), params)
    first, *others = results.values()
    return [array.owner for array in (_nchw(first, value.dtype), *others)]


def call_of(data, direction):
    run = _attend if data.operator == "deformable_attention" else _run
    return partial(run, data, as_list(data.wrt) if direction == "backward" else [])
