"""These calls reach every entry point, and under this tuning few boxes reach every seam."""

from functools import partial
from itertools import product

import roikernels
from tests.cuda.recording import Recorder

SMALL = {
    "overlap": {
        "TABLE_THREADS": 32,
        "TABLE_BLOCKS": 1,
        "GRADIENT_THREADS": 32,
        "PAIRS_PER_THREAD": 3,
        "SORT_TILE": 32,
        "SORT_THREADS": 32,
        "SHARERS": 2,
        "RANK_THREADS": 96,
        "CLASH_THREADS": (64, 32),
        "CHUNK": 192,
        "STRIP": 384,
    }
}


def launches(is_rotated, dtype, channels_last=False):
    recorder, suffix = Recorder(), "_rotated" * is_rotated
    boxes, scores = recorder.array((100, 4 + is_rotated), dtype), recorder.array((100,), dtype)
    for paired, over in product([False, True], ["union", "first"][: 1 + is_rotated]):
        getattr(roikernels, f"box_iou{suffix}")(boxes, boxes, paired=paired, over=over)
    if is_rotated:
        roikernels.box_iou_rotated_backward(scores, boxes, boxes, paired=True)
    getattr(roikernels, f"nms{suffix}")(boxes, scores, 0.5, size=10)
    return recorder.launches, []


CALLS = [partial(launches, True), partial(launches, False)]
