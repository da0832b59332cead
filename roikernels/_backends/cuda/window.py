"""The window engine: chooses among its three kernels and launches them."""

from functools import lru_cache

from roikernels._backends.cuda import limits, window_any, window_global, window_patch
from roikernels._backends.cuda.launching import VECTOR_BYTES
from roikernels._backends.cuda.limits import Limits
from roikernels._backends.cuda.window_job import WindowJob, WindowPlan
from roikernels._device import DeviceArray, DType, Runtime
from roikernels._operators import Window, WindowAxis
from roikernels._types import UINT8


def simplified(window: Window) -> tuple[WindowAxis, ...]:
    """The same windows without options that have no effect, and with global neighbours joined."""
    axes: list[WindowAxis] = []
    for axis in window.axes:
        if axis.kernel == 1:
            axis = axis._replace(dilation=1)
        if axis.outputs == 1:
            axis = axis._replace(stride=1)
        if axes and window_global.is_global(axes[-1]) and window_global.is_global(axis):
            cells = axes.pop().length * axis.length
            axis = WindowAxis(cells, 1, cells)
        axes.append(axis)
    return tuple(axes)


@lru_cache(maxsize=1024)
def plan_window(
    window: Window,
    images_and_channels: tuple[int, ...],
    channels_last: bool,
    source: DType,
    target: DType,
    backward: bool,
    has_indices: bool,
    is_aligned: bool,
    limits: Limits,
) -> WindowPlan:
    images, channels = images_and_channels
    job = WindowJob(
        simplified(window),
        outer=images if channels_last else images * channels,
        inner=channels if channels_last else 1,
        source=source,
        target=target,
        maximum=window.maximum,
        count_padding=window.count_padding,
        backward=backward,
        has_indices=has_indices,
        is_aligned=is_aligned,
        limits=limits,
    )
    if window_global.suits(job):
        return window_global.plan(job)
    return window_patch.plan(job) if window_patch.suits(job) else window_any.plan(job)


def pool(
    runtime: Runtime,
    window: Window,
    source: DeviceArray,
    target: DeviceArray,
    indices: DeviceArray | None,
    channels_last: bool,
    backward: bool,
) -> None:
    """Pool `source` into `target`; or backward, gather the gradient `target` from `source`."""
    indices_pointer = 0 if indices is None else indices.pointer
    steps, scratch_bytes = plan_window(
        window,
        source.shape[:2],
        channels_last,
        source.dtype,
        target.dtype,
        backward,
        indices is not None,
        (source.pointer | target.pointer | indices_pointer) % VECTOR_BYTES == 0,
        limits.current,
    )
    scratch = runtime.empty((scratch_bytes,), UINT8, (1,)) if scratch_bytes else None
    for launch, template in steps:
        params = type(template).from_buffer_copy(template)
        arrays = params.arrays
        arrays.source, arrays.target = source.pointer, target.pointer
        if backward:
            arrays.source_indices = indices_pointer
        else:
            arrays.target_indices = indices_pointer
        if scratch is not None:
            params.partials = scratch.pointer
        runtime.launch(launch, params)
