"""Suppression of a detector's proposals, and the rotated boxes of an aerial picture."""

from functools import partial

import numpy as np

import roikernels as rk
from tests.benchmarks import runtimes
from tests.benchmarks.peer import Peer
from tests.benchmarks.rows.row import ArrayData, ArrayRow

_PICTURE = 1333, 800


def crowd(rng, count, objects, rotated):
    """float32 boxes around some objects, whose sides have a median of 70 pixels."""
    side, stretch = rng.lognormal(np.log(70), 0.6, objects), 3 ** rng.uniform(-0.5, 0.5, objects)
    sides = np.stack([side * stretch, side / stretch], 1)
    centres, angles = rng.uniform(0, _PICTURE, (objects, 2)), rng.uniform(-np.pi, np.pi, objects)
    owner, jitter = rng.integers(objects, size=count), rng.normal(0, 0.1, (count, 5))
    centres = centres[owner] + jitter[:, :2] * sides[owner]
    sides = sides[owner] * np.exp(jitter[:, 2:4])
    if rotated:
        return np.column_stack([centres, sides, angles[owner] + jitter[:, 4]]).astype(np.float32)
    return np.hstack([centres - sides / 2, centres + sides / 2]).astype(np.float32)


def _scores(rng, count):
    return ((1 + rng.permutation(count)) / count).astype(np.float32)


def _proposals(dtype, piled, small):
    rng, count = np.random.default_rng(0), 300 if small else 8800
    arrays = {"boxes": crowd(rng, count, count * 300 // 8800, False), "scores": _scores(rng, count)}
    return ArrayData(
        "nms", {**arrays, "groups": rng.integers(5, size=count)}, {"iou_threshold": 0.7}
    )


def _rotated_candidates(rng, count, objects, threshold):
    """OpenCV takes nested boxes to overlap by 1, so any two that we would keep are made equal."""
    boxes, scores = crowd(rng, count, objects, True), _scores(rng, count)
    data = ArrayData(
        "nms_rotated", {"boxes": boxes, "scores": scores}, {"iou_threshold": threshold}
    )
    with rk.cpu_backend("numpy"):
        while True:
            kept = data.call("forward")()
            is_inside = rk.box_iou_rotated(boxes[kept], boxes[kept], over="first") > 0.999
            better, worse = np.triu(is_inside | is_inside.T, 1).nonzero()
            if not len(worse):
                return data
            boxes[kept[worse]] = boxes[kept[better]]


def _aerial(dtype, piled, small):
    count = 200 if small else 2000
    return _rotated_candidates(np.random.default_rng(0), count, count * 3 // 20, 0.1)


def _aerial_pairs(dtype, piled, small):
    count = 200 if small else 2000
    boxes = crowd(np.random.default_rng(0), count + 100, count * 3 // 20, True)
    return ArrayData("box_iou_rotated", {"boxes": boxes[:count], "others": boxes[count:]})


def batched_nms(data):
    from torchvision import ops

    suppress = ops.batched_nms if "groups" in data.arrays else ops.nms
    return partial(suppress, *data.arrays.values(), data.options["iou_threshold"])


def non_max_suppression(graph, data):
    """Each group is a padded batch of its own, which is the runtimes' quickest way, and untimed."""
    boxes, scores = data.arrays["boxes"], data.arrays["scores"]
    groups = data.arrays.get("groups", np.zeros(len(boxes)))
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    most = max(map(len, members))
    rows = np.array([np.pad(own, (0, most - len(own)), constant_values=-1) for own in members])
    limits = np.int64([most]), np.float32([data.options["iou_threshold"]]), np.float32([0])
    inputs = boxes[rows], np.where(rows < 0, -1, scores[rows])[:, None]
    graph.add("NonMaxSuppression", *map(graph.input, inputs), *map(graph.constant, limits))

    def by_falling_score(selected):
        kept = rows[selected[:, 0], selected[:, 2]]
        return kept[np.argsort(-scores[kept])]

    return by_falling_score


def _in_degrees(boxes):
    return np.column_stack([boxes[:, :4], -np.degrees(boxes[:, 4].astype(float))])


def _powerboxes_nms(name, data):
    import powerboxes

    boxes, scores = _in_degrees(data.arrays["boxes"]), data.arrays["scores"].astype(float)
    suppress = partial(getattr(powerboxes, name), boxes, scores, data.options["iou_threshold"], 0)
    return lambda: suppress().view(np.int64)


def _powerboxes_iou(data):
    import powerboxes

    pair = list(map(_in_degrees, data.arrays.values()))
    return lambda: 1 - powerboxes.parallel_rotated_iou_distance(*pair)


def _opencv(data):
    import cv2

    rectangles = [
        ((x, y), (w, h), -np.degrees(a)) for x, y, w, h, a in data.arrays["boxes"].tolist()
    ]
    scores, threshold = data.arrays["scores"].tolist(), data.options["iou_threshold"]
    return partial(cv2.dnn.NMSBoxesRotated, rectangles, scores, 0, threshold)


def _shapely(data):
    import shapely

    def polygons(boxes):
        corners = (
            np.array([-1, 1, 1, -1]) * boxes[:, 2:3] + np.array([-1j, -1j, 1j, 1j]) * boxes[:, 3:4]
        )
        corners = corners / 2 * np.exp(-1j * boxes[:, 4:].astype(float))
        return shapely.polygons(np.stack([corners.real, corners.imag], -1) + boxes[:, None, :2])

    boxes, others = map(polygons, data.arrays.values())

    def overlaps():
        rows, columns = shapely.STRtree(others).query(boxes, "intersects")
        shared = shapely.area(shapely.intersection(boxes[rows], others[columns]))
        table = np.zeros((len(boxes), len(others)), np.float32)
        areas = shapely.area(boxes)[rows] + shapely.area(others)[columns]
        table[rows, columns] = shared / (areas - shared)
        return table

    return overlaps


def torchvision_rotated(data):
    import torch
    from torchvision import ops

    pair = [torch.cat([a[:, :4], a[:, 4:].rad2deg()], 1) for a in data.arrays.values()]
    return partial(ops.box_iou, *pair, "cxcywhr")


_UPRIGHT_NMS = (
    Peer("torchvision", "rows.overlaps.batched_nms"),
    *runtimes.peers(non_max_suppression),
)
_ROTATED_NMS = (
    Peer("OpenCV", _opencv, ("cpu",)),
    Peer("powerboxes", partial(_powerboxes_nms, "rotated_nms"), ("cpu",)),
    Peer("powerboxes_rtree", partial(_powerboxes_nms, "rtree_rotated_nms"), ("cpu",)),
)
ROWS = {
    "proposals": ArrayRow(
        "Proposals",
        "nms",
        _proposals,
        _UPRIGHT_NMS,
        cpu_targets=(2,),
        gpu_targets=(2,),
        dtype="float32",
        waits=True,
    ),
    "aerial": ArrayRow(
        "Aerial",
        "nms_rotated",
        _aerial,
        _ROTATED_NMS,
        cpu_targets=(15,),
        dtype="float32",
    ),
    "aerial_pairs": ArrayRow(
        "Aerial overlaps",
        "box_iou_rotated",
        _aerial_pairs,
        (
            Peer("Shapely", _shapely, ("cpu",)),
            Peer("torchvision", "rows.overlaps.torchvision_rotated", ("cpu",)),
            Peer("powerboxes", _powerboxes_iou, ("cpu",)),
        ),
        cpu_targets=(5,),
        dtype="float32",
    ),
}


def _beside(peers, data):
    import torch

    tensors = data.map(torch.from_numpy)
    calls = {p.name: p.call(tensors if p.uses_torch else data, "forward") for p in peers}
    return data.call("forward"), calls


def odd_calls(rng):
    """Yield varied ordinary calls, each as its title, ours and the peers'."""
    import torch
    from torchvision import ops

    for count in 10, 30, 100, 300, 1000, 4000, 20000:
        objects = max(count // rng.integers(2, 30), 1)
        threshold = rng.choice([0.3, 0.5, 0.7]).item()
        boxes = crowd(rng, count, objects, False)
        arrays, title = {"boxes": boxes, "scores": _scores(rng, count)}, f"nms of {count}"
        groups = {"groups": rng.integers(rng.choice([3, 80]), size=count)}
        for more, name in ({}, ""), (groups, " in groups"):
            data = ArrayData("nms", arrays | more, {"iou_threshold": threshold})
            yield f"{title} at {threshold}{name}", *_beside(_UPRIGHT_NMS, data)

        others = crowd(rng, rng.choice([1, 7, 40, 300]), objects, False)
        ours = partial(rk.box_iou, boxes, others)
        theirs = partial(ops.box_iou, torch.from_numpy(boxes), torch.from_numpy(others))
        yield f"box_iou of {count} by {len(others)}", ours, {"torchvision": theirs}
        if count > 1000:
            continue
        data = _rotated_candidates(rng, count, objects, threshold)
        yield f"nms_rotated of {count} at {threshold}", *_beside(_ROTATED_NMS, data)
        boxes, others = data.arrays["boxes"], crowd(rng, len(others), objects, True)
        data = ArrayData("box_iou_rotated", {"boxes": boxes, "others": others})
        title = f"box_iou_rotated of {count} by {len(others)}"
        yield title, *_beside(ROWS["aerial_pairs"].peers, data)
