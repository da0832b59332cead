"""Strides and memory order. Shapes here have the axes (N, C, *spatial)."""

from functools import lru_cache

from roikernels._device import Shape


def channels_to_front(rank: int) -> Shape:
    """The transposition from (N, *spatial, C)."""
    return (0, rank - 1, *range(1, rank - 1))


def channels_to_back(rank: int) -> Shape:
    """The transposition to (N, *spatial, C)."""
    return (0, *range(2, rank), 1)


@lru_cache(maxsize=1024)
def has_channels_last(shape: Shape, strides: Shape) -> bool:
    spatial = [abs(step) for n, step in zip(shape[2:], strides[2:], strict=True) if n > 1]
    return shape[1] > 1 and strides[1] != 0 and all(abs(strides[1]) < step for step in spatial)


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape, itemsize: int, channels_last: bool) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(channels_to_back(len(shape)) if channels_last else range(len(shape))):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


@lru_cache(maxsize=1024)
def is_dense(shape: Shape, strides: Shape, itemsize: int, channels_last: bool) -> bool:
    wanted = dense_strides(shape, itemsize, channels_last)
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True))


def is_dense_in_some_order(shape: Shape, strides: Shape, itemsize: int) -> bool:
    for step, n in sorted(zip(strides, shape, strict=True)):
        if n > 1 and step != itemsize:
            return 0 in shape
        itemsize *= n
    return True


def byte_range(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The bytes that a view spans, relative to its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + itemsize
