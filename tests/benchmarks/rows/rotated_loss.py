"""The IoU loss of a rotated detector, beside mmcv's."""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from tests.benchmarks.peer import Peer
from tests.benchmarks.rows.overlaps import crowd
from tests.benchmarks.rows.row import ArrayData, ArrayRow


def _pairs(dtype, piled, small):
    """Return aerial boxes, each beside a target that is off by about a tenth of its sides."""
    rng, count = np.random.default_rng(0), 200 if small else 3000
    boxes, jitter = crowd(rng, count, count * 3 // 20, True), rng.normal(0, 0.1, (count, 5))
    jitter[:, :4] *= np.tile(boxes[:, 2:4], 2)
    arrays = {"boxes": boxes, "others": (boxes + jitter).astype(np.float32)}
    options, grad = {"paired": True, "clockwise": True}, rng.random(count, np.float32)
    return ArrayData("box_iou_rotated", arrays, options, grad, ("boxes", "others"))


def _sort_vertices(vertices, mask, counts):
    """Return each polygon's vertices by angle, then its first again, then a vertex that is 0."""
    import torch

    angles = torch.atan2(vertices[..., 1], vertices[..., 0]).masked_fill(~mask, torch.inf)
    order, places = angles.topk(9, largest=False).indices, torch.arange(9)
    order = torch.where(places == counts[..., None], order[..., :1], order)
    unused = 8 + mask[..., 8:].byte().argmin(-1, keepdim=True)
    return torch.where((places > counts[..., None]) | (counts[..., None] < 3), unused, order)


def mmcv_loss(data):
    """Load mmcv's own file, with a sort in PyTorch for the one that it has only on CUDA."""
    utils = pytest.importorskip("mmcv.utils.ext_loader")
    folder = find_spec("mmcv.ops").submodule_search_locations
    spec = PathFinder.find_spec("mmcv.ops.diff_iou_rotated", folder)
    extension = SimpleNamespace(diff_iou_rotated_sort_vertices_forward=_sort_vertices)
    with patch.object(utils, "load_ext", return_value=extension):
        spec.loader.exec_module(module := module_from_spec(spec))
    return lambda: module.diff_iou_rotated_2d(*[a[None] for a in data.arrays.values()])[0]


class _LossRow(ArrayRow):
    variants = ("forward", "backward")  # Pairs share no memory, so piling them changes nothing.


ROWS = {
    "rotated_loss": _LossRow(
        "Rotated loss",
        "box_iou_rotated",
        _pairs,
        # It sums products of whole coordinates in float32, which is off by 8e-4 for small boxes.
        (Peer("mmcv", "rows.rotated_loss.mmcv_loss", ("cpu",), tolerance=2e-3),),
        cpu_targets=(20, 20),
        wrt=("boxes", "others"),
        dtype="float32",
    )
}
