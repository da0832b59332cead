"""Overlaps by clipping one polygon with the other's edges, and suppression by its definition."""

import numpy as np


def _polygon(box, clockwise):
    """Corners as complex numbers in positive order, or none for a box without area."""
    if clockwise is None:
        x1, y1, x2, y2 = box
        corners = [complex(x1, y1), complex(x2, y1), complex(x2, y2), complex(x1, y2)]
        return corners if x2 > x1 and y2 > y1 else []
    x, y, width, height, angle = box
    turn = complex(np.exp(1j * (angle if clockwise else -angle)))
    signs = [(-1, -1), (1, -1), (1, 1), (-1, 1)] if width > 0 and height > 0 else []
    return [complex(x, y) + complex(u * width, v * height) / 2 * turn for u, v in signs]


def _edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def _cross(a, b):
    return a.real * b.imag - a.imag * b.real


def _area(polygon):
    return sum(_cross(p - polygon[0], q - polygon[0]) for p, q in _edges(polygon)) / 2


def _clipped(polygon, window):
    for start, end in _edges(window):
        inside = []
        for p, q in _edges(polygon):
            here, there = _cross(end - start, p - start), _cross(end - start, q - start)
            if here >= 0:
                inside.append(p)
            if here * there < 0:
                inside.append(p + (q - p) * here / (here - there))
        polygon = inside
    return polygon


def _overlap(first, second, over="union"):
    if not first or not second:
        return 0.0
    reach = abs(first[2] - first[0]) + abs(second[2] - second[0])
    if abs(first[0] + first[2] - second[0] - second[2]) > reach:
        return 0.0
    shared = _area(_clipped(second, first))
    return shared / (_area(first) if over == "first" else _area(first) + _area(second) - shared)


def _polygons(boxes, clockwise):
    return [_polygon(box, clockwise) for box in np.asarray(boxes, float).tolist()]


def box_iou_rotated(boxes, others, *, paired=False, over="union", clockwise=False):
    a, b = _polygons(boxes, clockwise), _polygons(others, clockwise)
    if paired:
        return np.array([_overlap(p, q, over) for p, q in zip(a, b, strict=True)])
    return np.array([[_overlap(p, q, over) for q in b] for p in a]).reshape(len(a), len(b))


def nms_rotated(boxes, scores, iou_threshold, *, groups=None, size=None, clockwise=False):
    polygons, scores, kept = _polygons(boxes, clockwise), np.asarray(scores).tolist(), []
    groups = [0] * len(scores) if groups is None else np.asarray(groups).tolist()
    for box in sorted(range(len(scores)), key=lambda box: -scores[box]):
        rivals = (polygons[other] for other in kept if groups[other] == groups[box])
        if all(_overlap(rival, polygons[box]) <= iou_threshold for rival in rivals):
            kept.append(box)
    return np.array(kept if size is None else (kept + [-1] * size)[:size], np.int64)


def box_iou(boxes, others, **options):
    return box_iou_rotated(boxes, others, clockwise=None, **options)


def nms(boxes, scores, iou_threshold, **options):
    return nms_rotated(boxes, scores, iou_threshold, clockwise=None, **options)


def differences(boxes, others, step, **options):
    """Return the (2, K, 5) slopes of paired overlaps from a step in each number of each box."""
    both = np.array([boxes, others], float)
    both[..., :2] -= both[:1, :, :2].copy()  # Near the origin, a small step is not lost.
    start = box_iou_rotated(*both, **options)
    moves = step * np.eye(10).reshape(10, 2, 1, 5)
    slopes = [(box_iou_rotated(*(both + move), **options) - start) / step for move in moves]
    return np.reshape(slopes, (2, 5, -1)).transpose(0, 2, 1)


def box_iou_rotated_backward(grad_output, boxes, others, *, wrt="boxes", **options):
    slopes = sum(differences(boxes, others, step, **options) for step in (1e-6, -1e-6)) / 2
    return slopes[["boxes", "others"].index(wrt)] * np.asarray(grad_output, float)[:, None]
