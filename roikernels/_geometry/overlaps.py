"""These formulas give the overlap of two boxes, on NumPy's or PyTorch's arrays that broadcast.

A box is a *record* of arrays: x1, y1, x2, y2 if upright, and if rotated the centre, half the width
and height, and the cosine and sine of the clockwise angle. The compiled back ends take these steps
in this order, without fused multiply-add, so that all keep the same boxes. Numba compiles the
gradient's formulas as they are, with its vectors for arrays.
"""

from collections.abc import Sequence
from typing import Any

Record = Sequence[Any]
TINY = 2.0**-60  # This replaces a sine or cosine of 0, so that every edge has a finite slope.


def _clamp(xp: Any, value: Any, low: Any, high: Any) -> Any:
    return xp.minimum(xp.maximum(value, low), high)


def _ratio(xp: Any, shared: Any, first: Any, second: Any, over_first: bool) -> Any:
    whole = first if over_first else first + second - shared
    # The last test fails for areas that overflow. Autograd must meet no division by 0.
    is_sound = (shared > 0) & (whole > 0) & (whole < float("inf"))
    return xp.where(is_sound, shared, 0.0) / xp.where(is_sound, whole, 1.0)


def upright_overlap(xp: Any, a: Record, b: Record, over_first: bool) -> Any:
    width = (xp.minimum(a[2], b[2]) - xp.maximum(a[0], b[0])).clip(0)
    height = (xp.minimum(a[3], b[3]) - xp.maximum(a[1], b[1])).clip(0)
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return _ratio(xp, width * height, areas[0], areas[1], over_first)


def relative_pose(xp: Any, a: Record, b: Record) -> tuple[Any, Any, Any, Any]:
    """Return the centre of `b` and the cosine and sine of its angle, in the frame of `a`."""
    (ax, ay, _, _, a_cos, a_sin), (bx, by, _, _, b_cos, b_sin) = a, b
    dx, dy = bx - ax, by - ay
    x, y = dx * a_cos + dy * a_sin, dy * a_cos - dx * a_sin
    cos, sin = b_cos * a_cos + b_sin * a_sin, b_sin * a_cos - b_cos * a_sin
    return x, y, xp.where(sin == 0, 1.0, cos), sin  # Equal boxes must overlap by exactly 1.


def rotated_overlap(xp: Any, a: Record, b: Record, over_first: bool) -> Any:
    """Work in the frame of `a`, where the outline of `b`, clamped to `a`, encloses their share."""
    (x, y, cos, sin), (aw, ah), (bw, bh) = relative_pose(xp, a, b), a[2:4], b[2:4]
    ux, uy, vx, vy = bw * cos, bw * sin, -(bh * sin), bh * cos  # These reach two sides' middles.

    # Boxes that one of their four axes separates get exactly 0, whatever the sum rounds to.
    meet = (abs(x) < aw + (abs(ux) + abs(vx))) & (abs(y) < ah + (abs(uy) + abs(vy)))
    meet = meet & (abs(x * cos + y * sin) < bw + (abs(aw * cos) + abs(ah * sin)))
    meet = meet & (abs(y * cos - x * sin) < bh + (abs(aw * sin) + abs(ah * cos)))

    cos, sin = xp.where(abs(cos) < TINY, TINY, cos), xp.where(abs(sin) < TINY, TINY, sin)
    run, rise = cos / sin, sin / cos  # These are dx / dy and dy / dx along the first edge.
    shared, px, py = 0.0, x - (ux + vx), y - (uy + vy)
    for _ in range(4):  # Integrate clamp(x) d clamp(y) from corner p to corner q.
        qx, qy = x + (ux - vx), y + (uy - vy)
        y0, y1 = _clamp(xp, py, -ah, ah), _clamp(xp, qy, -ah, ah)
        x0 = _clamp(xp, px + (y0 - py) * run, -aw, aw)
        x1 = _clamp(xp, qx + (y1 - qy) * run, -aw, aw)
        low, high = xp.minimum(y0, y1), xp.maximum(y0, y1)
        enters = _clamp(xp, py + (x0 - px) * rise, low, high)
        leaves = _clamp(xp, qy + (x1 - qx) * rise, low, high)
        middle = (enters + leaves) * 0.5
        shared = shared + (x0 * (middle - y0) + x1 * (y1 - middle))
        px, py, ux, uy, vx, vy, run, rise = qx, qy, vx, vy, -ux, -uy, -rise, -run

    first, second = aw * ah * 4, bw * bh * 4
    shared = xp.where(meet, xp.minimum(shared, xp.minimum(first, second)), 0.0)
    return _ratio(xp, shared, first, second, over_first)


def clip_to_strip(xp: Any, piece: Record, offset: Any, slope: Any, half: Any) -> Any:
    """Cut a piece of an edge down to the t for which |offset + slope * t| <= half.

    A piece is its least t, its greatest t and a weight, which is halved on the strip's border.
    """
    low, high, weight = piece
    is_parallel = xp.abs(slope) < TINY
    step = -1.0 / xp.where(is_parallel, 1.0, slope)
    middle, reach, gap = offset * step, half * xp.abs(step), xp.abs(offset) - half
    if_parallel = xp.where(gap < 0, weight, xp.where(gap == 0, weight * 0.5, 0.0))
    return (
        xp.where(is_parallel, low, xp.maximum(low, middle - reach)),
        xp.where(is_parallel, high, xp.minimum(high, middle + reach)),
        xp.where(is_parallel, if_parallel, weight),
    )


def edge_inside(xp: Any, half: Any, b: Record, u: Any, du: Any, v: Any, dv: Any) -> tuple[Any, Any]:
    """Return the length of an edge's part inside `b`, and that times the t of the part's middle.

    In the frame of `b` the edge is (u + du * t, v + dv * t), for t from -half to half.
    """
    piece = clip_to_strip(xp, (0.0 - half, half, half * 0.0 + 1.0), u, du, b[2])
    low, high, weight = clip_to_strip(xp, piece, v, dv, b[3])
    length = xp.where(high > low, (high - low) * weight, 0.0)
    return length, length * ((low + high) * 0.5)


def rotated_gradient(
    xp: Any, a: Record, b: Record, overlap: Any, over_first: bool, is_first: bool
) -> tuple[Any, Any, Any, Any, Any]:
    """Return the derivatives of `overlap` in the centre, sides and clockwise angle of `a`.

    `is_first` says whether `a` is the first box of the pair. The shared area grows by as much as
    the edges of `a` sweep outwards inside `b`.
    """
    (x, y, cos, sin), (_, _, aw, ah, a_cos, a_sin) = relative_pose(xp, a, b), a
    u, v = 0.0 - (x * cos + y * sin), x * sin - y * cos  # This is `a` in the frame of `b`.
    right, right_moment = edge_inside(xp, ah, b, u + aw * cos, sin, v - aw * sin, cos)
    left, left_moment = edge_inside(xp, ah, b, u - aw * cos, sin, v + aw * sin, cos)
    bottom, bottom_moment = edge_inside(xp, aw, b, u + ah * sin, cos, v + ah * cos, 0.0 - sin)
    top, top_moment = edge_inside(xp, aw, b, u - ah * sin, cos, v - ah * cos, 0.0 - sin)

    # The overlap changes by (gain * d shared - loss * d area) / whole.
    area, other_area = aw * ah * 4.0, b[2] * b[3] * 4.0
    if over_first:
        gain, loss = overlap * 0.0 + 1.0, overlap * (1.0 if is_first else 0.0)
        whole = area if is_first else other_area
    else:
        gain, loss = overlap + 1.0, overlap
        whole = (area + other_area) / gain
    along, across, meet = (right - left) * gain, (bottom - top) * gain, overlap > 0
    turning = (left_moment - right_moment) + (bottom_moment - top_moment)
    scale = 1.0 / xp.where(meet, whole, 1.0)
    return (
        xp.where(meet, (along * a_cos - across * a_sin) * scale, 0.0),
        xp.where(meet, (along * a_sin + across * a_cos) * scale, 0.0),
        xp.where(meet, ((right + left) * 0.5 * gain - ah * 2.0 * loss) * scale, 0.0),
        xp.where(meet, ((bottom + top) * 0.5 * gain - aw * 2.0 * loss) * scale, 0.0),
        xp.where(meet, turning * gain * scale, 0.0),
    )
