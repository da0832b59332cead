"""A pixel's gradient stays right however many terms it gets. Equal terms are the hard case."""

import numpy as np
import pytest

import roikernels
from roikernels._core.backend import HostBoxes
from roikernels._geometry.align import Align
from roikernels._geometry.crowding import Crowding
from roikernels._geometry.deformable import Deformable
from roikernels._geometry.warps import Perspective, Rotated
from tests.operators.arrays import LAYOUTS, assert_close, both_orders, each
from tests.operators.calls import on_cpu
from tests.operators.examples import ROI_OPERATORS, example, for_each

TINY = [0, 3, 3, 3.2, 3.2]


def check_pile(backend, call, repeats, layout="dense"):
    """The gradient of the boxes, each repeated, is that many times their own."""
    grad_output = np.full_like(call.upstream(), 0.1)
    want = each(lambda level: level * repeats, call.expected_gradients(grad_output)[0])
    rows = np.tile(np.arange(len(call.boxes)), repeats)
    piled = call.only_boxes(rows).map_x(LAYOUTS[layout])
    assert_close(piled.backward(backend, grad_output[rows]), want)


@on_cpu
@pytest.mark.slow
def test_eight_million_terms_on_one_pixel(backend):
    grad_output = np.broadcast_to(np.float32(0.1), (8000, 1, 32, 32))
    x = np.zeros((1, 1, 8, 8), np.float32)
    gradient = roikernels.roi_pool_backward(grad_output, x, [TINY] * 8000, 32)
    assert gradient[0, 0, 3, 3] == pytest.approx(819_200, rel=1e-6)


@on_cpu
@for_each([*ROI_OPERATORS, "roi_align-legacy", "roi_align_rotated-legacy"])
def test_a_pile_of_tiny_boxes(backend, name):
    """Where a plane serves one bin, it takes many more boxes to make as many terms."""
    options = {"group_size": 1} if "deformable" in name else {}
    repeats, bins = (40_000, 1) if name.startswith("psroi") else (1500, 7)
    call = example(name, images=1, upright=[TINY], output_size=bins, **options)
    check_pile(backend, call, repeats)


@on_cpu
@both_orders
@pytest.mark.slow
def test_piles_in_several_strips_bands_images_and_batches(backend, layout):
    upright = [TINY, [0, 15.4, 39, 15.7, 39.3], [1, 197, 78, 199, 79], [1, 30, 5, 70, 50]]
    options = {"channels": 35, "size": (80, 200), "upright": upright, "output_size": (9, 1)}
    check_pile(backend, example("roi_align", sampling_ratio=8, **options), 2000, layout)


@on_cpu
@for_each(["roi_align", "prroi_pool", "roi_pool", "roi_align_rotated", "roi_perspective_transform"])
def test_one_tiny_box_with_many_bins(backend, name):
    call = example(name, images=1, upright=[TINY], output_size=300)
    call = call.but(keep_aspect=False) if "perspective" in name else call
    grad_output = np.full((1, 4, 300, 300), 0.1, np.float32)
    want = call.map_x(np.float64).backward(backend, grad_output.astype(np.float64))
    assert_close(call.backward(backend, grad_output), want)


@on_cpu
def test_the_same_box_many_times_where_a_box_is_one_term(backend):
    call = example("roi_align", images=1, upright=[[0, 3, 3, 4, 4]], output_size=1)
    check_pile(backend, call, 20_000)


@on_cpu
def test_a_cell_that_wins_many_windows(backend):
    x = np.ones((1, 1, 1, 1), np.float32)
    grad_output = np.full((1, 1, 500, 500), 0.1, np.float32)
    for function in roikernels.adaptive_max_pool_backward, roikernels.adaptive_avg_pool_backward:
        assert function(grad_output, x, 500).item() == pytest.approx(25_000, rel=1e-5)


@on_cpu
def test_an_offset_that_moves_many_bins(backend):
    """On a ramp of slope 1, every bin's derivative is the box's width times `trans_std`."""
    x = np.broadcast_to(np.arange(64, dtype=np.float32), (1, 16, 64, 64))
    grad_output = np.full((1, 16, 100, 100), 0.1, np.float32)
    offsets = np.full((1, 2, 1, 1), 0.05, np.float32)
    options = {"group_size": 1, "sample_per_part": 1, "trans_std": 0.13, "wrt": "offsets"}
    gradient = roikernels.deformable_psroi_pool_backward(
        grad_output, x, [[10, 10, 34, 34]], offsets, 100, **options
    )
    assert gradient[0, 0].item() == pytest.approx(160_000 * 0.1 * 25 * 0.13, rel=1e-5)


ALIGN = Align((7, 7), (1.0,), 2, True)


def crowding(geometry, coordinates, image=0, offsets=None):
    coordinates = np.array(coordinates, np.float32)
    boxes = HostBoxes(coordinates, np.broadcast_to(image, len(coordinates)), None)
    return Crowding(geometry, boxes, 0, (1000, 1000), offsets)


def test_only_boxes_that_share_pixels_crowd_them():
    corners = np.random.default_rng(0).uniform(0, 980, (20_000, 2))
    assert not crowding(ALIGN, np.hstack([corners, corners + 20])).crowds_pixels()
    pile = [[500, 990, 501, 991]] * 60
    assert crowding(ALIGN, pile).crowds_pixels()
    assert not crowding(ALIGN, pile, image=np.arange(60) % 2).crowds_pixels()


def test_offsets_can_bring_distant_boxes_together():
    geometry = Deformable((7, 7), (1.0,), (1, 1), 1, 1.0)
    boxes = [[10 * k, 0, 10 * k + 9, 9] for k in range(100)]
    offsets = np.zeros((100, 2, 1, 1), np.float32)
    assert not crowding(geometry, boxes, offsets=offsets).crowds_pixels()
    offsets[:, 0, 0, 0] = -np.arange(100)
    assert crowding(geometry, boxes, offsets=offsets).crowds_pixels()


@pytest.mark.parametrize(
    ("geometry", "box"),
    [
        (Perspective((64, 64), (1.0,), False), [500, 10, 503, 10, 900, 900, 100, 900]),
        (Perspective((64, 64), (1.0,), False), [10, 10, 900, 900, 900, 900.1, 10, 10.1]),
        (Perspective((64, 64), (1.0,), False), [10, 10, 30, 10, 30, 30, 10, 30]),
        (Rotated((16, 16), (1.0,), 4, True, False), [50, 50, 9, 20, 0.8]),
        (Rotated((16, 16), (1.0,), 0, True, False), [50, 50, 0.5, 40, 0.1]),
    ],
)
def test_a_warps_terms_are_bounded(geometry, box):
    warps = geometry.warps(np.array([box], np.float32), (1000, 1000), None)
    v, u = np.indices(warps.samples[0] * geometry.size).reshape(2, -1)
    x, y, depth = warps.matrix[0] @ [u, v, np.ones_like(u)]
    pixels = (y // depth * 1000 + x // depth).astype(int)
    most = np.bincount(np.add.outer(pixels, [0, 1, 1000, 1001]).ravel()).max()
    assert most <= crowding(geometry, [box]).terms[0]


@on_cpu
@pytest.mark.parametrize("value", [0.7, 1.1, 1.83])
def test_the_mean_of_many_equal_samples_of_a_picture(backend, value):
    x = np.full((1, 1, 64, 64), value, np.float32)
    turned = roikernels.roi_align_rotated(x, [[32, 32, 24, 24, 0]], 3, sampling_ratio=16)
    quad = [[[8, 8], [55, 8.1], [55, 55], [8.2, 55]]]
    for got in turned, roikernels.crop(x[0, 0], 3, quads=quad).output:
        np.testing.assert_allclose(got, x.item(0), rtol=1e-5)
