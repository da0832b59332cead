"""Every option reaches its CUDA kernel. Most calls reuse kernels that other quick tests compile."""

import numpy as np
import pytest

import roikernels as rk
from tests.attention import cases as attention
from tests.crops.cases import NORMALISED, assert_matches_reference, noise, regions
from tests.emulator import assuming
from tests.operators.arrays import assert_close
from tests.operators.calls import on_gpu
from tests.operators.examples import example
from tests.overlaps.boxes import ROTATED, UPRIGHT, assert_same, both_kinds, scores_of

pytestmark = [pytest.mark.quick, on_gpu]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("roi_align", {"aligned": False, "sampling_ratio": 2}),
        ("psroi_pool", {"convention": "torchvision"}),
        ("deformable_psroi_pool", {"sample_per_part": 3, "trans_std": 0.05}),
        ("roi_align_rotated", {"aligned": False, "clockwise": True}),
        ("roi_perspective_transform", {"keep_aspect": False}),
        ("avg_pool", {"count_include_pad": True}),
        ("avg_pool", {"divisor_override": -5}),
        ("max_pool", {"dilation": 2}),
    ],
    ids=str,
)
def test_pooling(backend, name, options):
    example(name, **options).check(backend)


@pytest.mark.parametrize("form", ["image_index", "boxes_per_image"])
def test_the_boxes_images_on_the_gpu(backend, form):
    call = example("roi_align")
    call.boxes[:, 0] = image = np.repeat([0, 1], [4, 5])
    column = backend.place_boxes(image if form == "image_index" else np.bincount(image))
    given = call.but(boxes=backend.place_boxes(call.boxes[:, 1:]), **{form: column})
    call.check_result(given.forward(backend), call.expected(), call.undecided())


@both_kinds
def test_nms_keeps_groups_apart(backend, kind):
    given, groups = (kind.crowd(60, objects=3), scores_of(60), 0.4), np.arange(60) % 3
    want = kind.true_nms(*given, groups=groups)
    assert len(want) > len(kind.true_nms(*given))
    assert_same(backend.call(kind.nms, *given, groups=groups), want)


@pytest.mark.parametrize(("kind", "options"), [(UPRIGHT, {}), (ROTATED, {"clockwise": True})])
def test_iou_over_the_first_box(backend, kind, options):
    pair = np.split(kind.crowd(20, objects=2), [7])
    got = backend.call(kind.iou, *pair, over="first", **options)
    np.testing.assert_allclose(got, kind.true_iou(*pair, over="first", **options), atol=1e-6)


@pytest.mark.parametrize("tuning", [{}, {"points": {"FEW_POINTS": 0}}], ids=["unsorted", "sorted"])
def test_attention_with_shapes_on_the_gpu(backend, tuning):
    case = attention.example()
    with assuming(tuning):
        got = case.but(shapes=backend.place_boxes(np.array(case.shapes))).results(backend)
    assert_close(got, case.expected())


def test_crops_that_keep_their_aspect(backend):
    options = regions("quads") | NORMALISED | {"keep_aspect": True, "antialias": False}
    given = noise(40, 52, 3), (9, 13)
    assert_matches_reference(backend.call(rk.crop, *given, **options), *given, **options)
