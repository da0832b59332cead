"""These formulas give the overlap of two boxes, on NumPy's or PyTorch's arrays that broadcast.

A box is a *record* of arrays: x1, y1, x2, y2 if upright, and if rotated the centre, half the width
and height, and the cosine and sine of the clockwise angle. The compiled back ends take these steps
in this order, without fused multiply-add, so that all keep the same boxes.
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


def rotated_overlap(xp: Any, a: Record, b: Record, over_first: bool) -> Any:
    """Work in the frame of `a`, where the outline of `b`, clamped to `a`, encloses their share."""
    (ax, ay, aw, ah, a_cos, a_sin), (bx, by, bw, bh, b_cos, b_sin) = a, b
    dx, dy = bx - ax, by - ay
    x, y = dx * a_cos + dy * a_sin, dy * a_cos - dx * a_sin
    cos, sin = b_cos * a_cos + b_sin * a_sin, b_sin * a_cos - b_cos * a_sin
    cos = xp.where(sin == 0, 1.0, cos)  # Equal boxes must give exactly 1.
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
