"""These calls reach every kernel of deformable attention, from shapes alone."""

import numpy as np

import roikernels
from roikernels._core.types import mean_type
from tests.attention.cases import WRT
from tests.cuda.recording import Recorder

SMALL = {
    "points": {
        "MANY_QUERIES": (64, 2, 4),
        "FEW_HEADS": 0,
        "GATHER": (64, 2, 4),
        "GATHER_ROUNDS": 1,
        "TILE_FULLNESS": 4,
        "PIECE_ROUNDS": 1,
        "SORTED_PER_THREAD": 1,
    }
}


def attention(
    dtype, channels_last, shapes=((100, 167), (50, 84)), queries=900, channels=32, wrt=WRT
):
    recorder, pixels, dtype = (
        Recorder(),
        np.prod(shapes, 1).sum().item(),
        mean_type(np.dtype(dtype)),
    )
    points = 2, queries, 8, len(shapes), 4
    value = recorder.array((2, pixels, 8, channels), dtype)
    given = (
        value,
        shapes,
        recorder.array((*points, 2), "float32"),
        recorder.array(points, "float32"),
    )
    out = roikernels.deformable_attention(*given)
    forward, recorder.launches = recorder.launches, []
    roikernels.deformable_attention_backward(out, *given, wrt=wrt)
    return forward, recorder.launches


def encoder(dtype, channels_last):
    return attention(dtype, channels_last, ((200, 334), (100, 167)), 83_500)


CALLS = [attention, encoder]
