"""The CUDA kernels of `crop`: compiled, cramped and replayed."""

import mmap
from unittest.mock import patch

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import roikernels as rk
from roikernels._ops.call import Call
from tests.backends import require_emulator
from tests.crops.cases import KINDS, NORMALISED, assert_matches_reference, noise, regions
from tests.crops.kernels import SMALL, crop_launches
from tests.cuda.nvrtc import compile_kernel
from tests.cuda.seams import emulated
from tests.emulator import assuming, emulate_cuda
from tests.operators.arrays import assert_same_bits
from tests.operators.calls import on_gpu

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("arch", [75, 90])
@pytest.mark.parametrize(
    ("dtype", "channels_last", "kind", "channels"),
    [
        ("uint8", True, "affine", 3),
        ("uint8", False, "quads", 3),
        ("uint8", True, "boxes", 3),
        ("float32", False, "boxes", 4),
        ("float64", True, "boxes", 4),
        ("float16", True, "quads", 4),
        ("float64", True, "projective", 4),
    ],
)
def test_compiles_without_a_warning_or_a_spill(dtype, channels_last, kind, channels, arch):
    pytest.importorskip("cupy")
    prepare, sample = crop_launches(dtype, channels_last, kind, channels)[0]
    defines = dict(sample.kernel.defines)
    if kind == "boxes":
        assert defines["PIXEL_BYTES"] == 3 * (dtype == "uint8" and channels_last)
    else:
        assert defines["BYTE_PIXELS"] == (dtype == "uint8" and channels_last)
    for launch in prepare, sample:
        compiled = compile_kernel(launch.kernel, arch)
        assert (compiled.warnings, compiled.spills) == ([], 0)


@pytest.mark.parametrize("kind", KINDS)
def test_cramped(kind):
    require_emulator()
    options = regions(kind, size=(7, 35)) | NORMALISED | {"image_index": [0, 1, 1, 0, 1, 0, 1]}
    with emulated("cramped") as kernels, assuming(SMALL):
        got = rk.crop(noise(2, 40, 52, 3), (7, 35), **options)
        assert len(kernels()) > 2
    assert_matches_reference(got, noise(2, 40, 52, 3), (7, 35), **options)


@pytest.mark.parametrize("step", [1, -1])
def test_one_channel_of_planes_that_are_far_apart(step):
    require_emulator()
    memory = np.frombuffer(mmap.mmap(-1, 2**31 + 2**13), np.uint8)  # few pages are ever touched
    image = as_strided(memory, (40, 52, 2), (52, 1, 2**31 + 2**12))[..., ::step]
    image[...], options = noise(40, 52, 2), regions("boxes") | {"channels": [1]}
    with emulate_cuda():
        got = rk.crop(image, 6, **options)
    assert_matches_reference(got, image, 6, **options)


@pytest.mark.parametrize("kind", KINDS)
@on_gpu
def test_a_replayed_call_reads_its_own_arrays(backend, kind):
    def run(image, given):
        image, given = backend.place_boxes([image, given])
        return backend.fetch(rk.crop(image, 6, **{kind: given}, **NORMALISED))

    image, given = noise(40, 52, 3), regions(kind)[kind]
    want = run(image, given)
    for _ in range(4):
        run(np.invert(image), given[::-1].copy())
    with patch.object(Call, "__init__", side_effect=AssertionError("planned again")):
        assert_same_bits(run(image, given), want)
