"""Calls that reach every kernel of deformable attention, from shapes alone."""

import numpy as np

import roikernels
from roikernels._core.types import mean_type
from tests.attention.cases import WRT
from tests.cuda.recording import Recorder

SMALL = {
    "points": {
        "THREADS": 64,
        "SORTED_PER_THREAD": 1,
        "SORTED_PER_THREAD_AT_ONCE": 1,
        "CELLS_PER_THREAD": 1,
        "LEAST_CHUNK": 2,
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


def value_alone(dtype, channels_last):
    return attention(dtype, channels_last, wrt="value")


CALLS = [attention, value_alone]
