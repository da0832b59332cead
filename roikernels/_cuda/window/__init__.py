"""This engine runs max and average pooling, by choosing among four kinds of kernel."""

from roikernels._core.device import DeviceArray, Runtime
from roikernels._core.geometry import Window, WindowAxis
from roikernels._cuda.launching import VECTOR_BYTES
from roikernels._cuda.replay.symbols import largest
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.window import general, patch, tile, whole
from roikernels._cuda.window.job import ABSENT, WindowJob, WindowProblem
from roikernels._cuda.window.tile import variant_of
from roikernels._cuda.window.whole import is_global


def simplified(given: tuple[WindowAxis, ...]) -> tuple[WindowAxis, ...]:
    """Return the same windows without idle strides, and with neighbouring global axes joined."""
    axes: list[WindowAxis] = []
    for axis in given:
        if axis.outputs == 1:
            if axes and is_global(axis) and is_global(axes[-1]):
                cells = axes.pop().length * axis.length
                axis = WindowAxis(cells, 1, cells)
            else:
                axis = WindowAxis(*axis[:3], 1, *axis[4:])
        axes.append(axis)
    return tuple(axes)


def pool(
    runtime: Runtime,
    window: Window,
    source: DeviceArray,
    target: DeviceArray,
    indices: DeviceArray | None,
    channels_last: bool,
    backward: bool,
) -> None:
    """Pool `source` into `target`, or if `backward`, gather the gradient `target` from it."""
    images, channels = source.shape[:2]
    index = 0 if indices is None else indices.pointer
    cells = outputs = images * channels
    for axis in window.axes:
        cells, outputs = cells * axis.length, outputs * axis.outputs
    problem = WindowProblem(
        channels if channels_last else 1,
        source.dtype,
        target.dtype,
        window.maximum,
        window.divisor != 0,
        backward,
        indices is not None,
        (source.pointer | target.pointer | index) % VECTOR_BYTES == 0,
    )
    job = WindowJob(
        runtime,
        problem,
        (
            source.pointer,
            target.pointer,
            *((index, 0) if backward else (0, index)),
            1 / (window.divisor or 1),
        ),
        # An axis of one cell would only take the place of one that threads can spread along.
        tuple([axis for axis in window.axes if axis.length > 1 or not is_global(axis)])
        or (ABSENT,),
        images if channels_last else images * channels,
        window.count_padding,
        largest(cells, outputs) > gpu.NARROW_OFFSETS,
    )
    joined = job._replace(axes=simplified(job.axes))
    if whole.suits(joined):
        whole.launch(joined)
    elif patch.suits(job):
        patch.launch(job)
    elif tile.suits(job) and (variant := variant_of(job)):
        tile.launch(job, variant)
    else:
        general.launch(joined)
