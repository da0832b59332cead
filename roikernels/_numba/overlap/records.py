"""These helpers store boxes in tables, and measure a vector of overlaps at a time.

A table holds runs of LANES boxes, each run as FIELDS vectors. An upright box's fields are x1, y1,
x2, y2 and its area. `turn` is None for upright boxes, which compiles the rotated code away.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types

from roikernels._core.device import HostArray
from roikernels._geometry.overlaps import TINY
from roikernels._numba.jit import inline
from roikernels._numba.simd.memory import assign, get, load
from roikernels._numba.simd.vectors import (
    Vector,
    at_least,
    at_most,
    cast,
    magnitude,
    primitive,
    where,
)

LANES, FIELDS = 16, 6
RUN = LANES * FIELDS
Vectors = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


@primitive
def bits_of(mask: Any) -> Any:
    """Return a mask's lanes as the bits of an integer."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(value, ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64, emit


@inline
def address_of(position: int) -> int:
    """Return where the first field of a box is in a table."""
    return (position >> 4) * RUN + (position & 15)


@inline
def write_record(table: HostArray, at: int, boxes: HostArray, box: int, turn: Any) -> None:
    """Write one box's fields into a table."""
    if turn is None:
        for field in range(4):
            assign(table, at + field * LANES, get(boxes, 4 * box + field))
        width = get(boxes, 4 * box + 2) - get(boxes, 4 * box)
        assign(table, at + 4 * LANES, width * (get(boxes, 4 * box + 3) - get(boxes, 4 * box + 1)))
    else:
        for axis in range(2):
            side = get(boxes, 5 * box + 2 + axis)
            assign(table, at + axis * LANES, get(boxes, 5 * box + axis))
            assign(table, at + (2 + axis) * LANES, side * 0.5 if side > 0 else 0.0)
        angle = get(boxes, 5 * box + 4) * turn
        assign(table, at + 4 * LANES, math.cos(angle))
        assign(table, at + 5 * LANES, math.sin(angle))


@inline
def run_at(table: HostArray, at: int, like: Vector) -> Vectors:
    """Load the fields of a run of boxes."""
    return (
        load(table, at, like),
        load(table, at + LANES, like),
        load(table, at + 2 * LANES, like),
        load(table, at + 3 * LANES, like),
        load(table, at + 4 * LANES, like),
        load(table, at + 5 * LANES, like),
    )


@inline
def repeated(table: HostArray, at: int, like: Vector) -> Vectors:
    """Load the fields of one box into every lane."""
    return (
        cast(get(table, at), like),
        cast(get(table, at + LANES), like),
        cast(get(table, at + 2 * LANES), like),
        cast(get(table, at + 3 * LANES), like),
        cast(get(table, at + 4 * LANES), like),
        cast(get(table, at + 5 * LANES), like),
    )


@inline
def _clamp(value: Vector, low: Vector, high: Vector) -> Vector:
    return at_most(at_least(value, low), high)


@inline
def _rotated_shared(a: Vectors, b: Vectors, zero: Vector) -> Vector:
    """Return the areas that rotated boxes share, by the method of `_geometry/overlaps.py`."""
    (ax, ay, aw, ah, a_cos, a_sin), (bx, by, bw, bh, b_cos, b_sin) = a, b
    dx, dy = bx - ax, by - ay
    x, y = dx * a_cos + dy * a_sin, dy * a_cos - dx * a_sin
    cos, sin = b_cos * a_cos + b_sin * a_sin, b_sin * a_cos - b_cos * a_sin
    cos = where(sin == zero, 1.0, cos)
    abs_cos, abs_sin = magnitude(cos), magnitude(sin)
    meet = (
        (magnitude(x) < aw + (bw * abs_cos + bh * abs_sin))
        & (magnitude(y) < ah + (bw * abs_sin + bh * abs_cos))
        & (magnitude(x * cos + y * sin) < bw + (aw * abs_cos + ah * abs_sin))
        & (magnitude(y * cos - x * sin) < bh + (aw * abs_sin + ah * abs_cos))
    )
    if not bits_of(meet):
        return zero
    ux, uy, vx, vy = bw * cos, bw * sin, zero - bh * sin, bh * cos
    cos, sin = where(abs_cos < TINY, TINY, cos), where(abs_sin < TINY, TINY, sin)
    run, rise, left, top = cos / sin, sin / cos, zero - aw, zero - ah
    shared, px, py = zero, x - (ux + vx), y - (uy + vy)
    for _ in range(4):
        qx, qy = x + (ux - vx), y + (uy - vy)
        y0, y1 = _clamp(py, top, ah), _clamp(qy, top, ah)
        x0, x1 = _clamp(px + (y0 - py) * run, left, aw), _clamp(qx + (y1 - qy) * run, left, aw)
        low, high = at_most(y0, y1), at_least(y0, y1)
        enters = _clamp(py + (x0 - px) * rise, low, high)
        middle = (enters + _clamp(qy + (x1 - qx) * rise, low, high)) * 0.5
        shared = shared + (x0 * (middle - y0) + x1 * (y1 - middle))
        px, py, ux, uy, vx, vy = qx, qy, vx, vy, zero - ux, zero - uy
        run, rise = zero - rise, zero - run
    return where(meet, shared, zero)


@inline
def overlap(a: Vectors, b: Vectors, turn: Any, over_first: bool, zero: Vector) -> Vector:
    if turn is None:
        width = at_least(at_most(a[2], b[2]) - at_least(a[0], b[0]), zero)
        shared = width * at_least(at_most(a[3], b[3]) - at_least(a[1], b[1]), zero)
        first, second = a[4], b[4]
    else:
        first, second = a[2] * a[3] * 4.0, b[2] * b[3] * 4.0
        shared = at_most(_rotated_shared(a, b, zero), at_most(first, second))
    return at_least(shared / (first if over_first else first + second - shared), zero)
