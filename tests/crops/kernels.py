"""These calls reach the CUDA kernels of `crop`, and this tuning lets tiny crops reach seams."""

import numpy as np

import roikernels
from roikernels._core.types import is_floating
from tests.cuda.recording import Recorder

SMALL = {"crop": {"THREADS": 64, "RUN": 4, "TAPS": 6, "WINDOW": 5, "BUSY_WARPS": 40}}
SHAPES = {"boxes": (10, 4), "quads": (10, 4, 2), "affine": (10, 2, 3), "projective": (10, 3, 3)}


def crop_launches(dtype, channels_last, kind="quads", channels=3):
    recorder, dtype = Recorder(), np.dtype(dtype)
    image = recorder.array((1, channels, 100, 100), dtype, channels_last).transpose((0, 2, 3, 1))
    name = kind if kind in ("boxes", "quads") else "matrices"
    regions = {name: recorder.array(SHAPES[kind], "float32")}
    roikernels.crop(image, 32, **regions, dtype=dtype if is_floating(dtype) else "float32")
    return recorder.launches, []


def box_launches(dtype, channels_last):
    return crop_launches(dtype, channels_last, "boxes")


CALLS = [crop_launches, box_launches]
