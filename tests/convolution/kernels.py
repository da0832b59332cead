"""These calls reach every kernel of deformable convolution, from shapes alone."""

import numpy as np

import roikernels
from roikernels._core.types import mean_type
from tests.convolution.cases import WRT
from tests.cuda.recording import Recorder


def backbone(dtype, channels_last, shape=(1, 256, 50, 84), heads=1):
    recorder, dtype, (images, channels, *sides) = Recorder(), mean_type(np.dtype(dtype)), shape
    given = {
        "x": recorder.array(shape, dtype, channels_last),
        "offsets": recorder.array((images, heads * 18, *sides), dtype),
        "weight": recorder.array((64, channels, 3, 3), dtype),
        "bias": recorder.array((64,), dtype),
        "mask": recorder.array((images, heads * 9, *sides), dtype),
    }
    out = roikernels.deformable_conv2d(**given, padding=1)
    forward, recorder.launches = recorder.launches, []
    roikernels.deformable_conv2d_backward(out, **given, padding=1, wrt=WRT)
    return forward, recorder.launches


def video(dtype, channels_last):
    return backbone(dtype, channels_last, (1, 128, 64, 64), 16)


CALLS = [backbone, video]
