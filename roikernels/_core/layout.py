"""These functions work out strides and memory order. Shapes have the axes (N, C, *spatial)."""

from roikernels._core.device import Shape


def channels_to_front(rank: int) -> Shape:
    """Return the axes that transpose (N, *spatial, C) to (N, C, *spatial)."""
    return (0, rank - 1, *range(1, rank - 1))


def channels_to_back(rank: int) -> Shape:
    """Return the axes that transpose (N, C, *spatial) to (N, *spatial, C)."""
    return (0, *range(2, rank), 1)


def as_given(shape: Shape, channel_axis: int) -> Shape:
    """Put a shape or strides in the caller's order of axes."""
    return (shape[0], *shape[2:], shape[1]) if channel_axis == -1 else shape


def has_channels_last(shape: Shape, strides: Shape) -> bool:
    """Say whether the channels are innermost in memory."""
    step = abs(strides[1])
    if shape[1] <= 1 or step == 0:
        return False
    for axis in range(2, len(shape)):
        if abs(strides[axis]) <= step and shape[axis] > 1:
            return False
    return True


def dense_strides(shape: Shape, itemsize: int, channels_last: bool) -> Shape:
    """Return the strides, in bytes, of an array without gaps in the given memory order."""
    # Nearly every array has four axes, and this takes a third of the loop's time.
    if len(shape) == 4:
        _, channels, height, width = shape if 0 not in shape else [n or 1 for n in shape]
        pixel = channels * itemsize if channels_last else itemsize
        plane = height * width * itemsize
        return channels * plane, itemsize if channels_last else plane, width * pixel, pixel
    strides = [0] * len(shape)
    for axis in reversed(channels_to_back(len(shape)) if channels_last else range(len(shape))):
        strides[axis] = itemsize
        itemsize *= shape[axis] or 1
    return tuple(strides)


def is_dense(shape: Shape, strides: Shape, itemsize: int, channels_last: bool) -> bool:
    wanted = dense_strides(shape, itemsize, channels_last)
    return strides == wanted or all(
        n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True)
    )


def is_dense_in_some_order(shape: Shape, strides: Shape, itemsize: int) -> bool:
    for step, n in sorted(zip(strides, shape, strict=True)):
        if n > 1 and step != itemsize:
            return 0 in shape
        itemsize *= n
    return True


def byte_range(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Return the range of bytes that a view spans, relative to its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + itemsize
