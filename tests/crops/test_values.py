"""`crop` beside its reference, other libraries and known answers."""

import numpy as np
import pytest

import roikernels as rk
from tests.crops.cases import (
    KINDS,
    NORMALISED,
    assert_matches_reference,
    noise,
    regions,
    whole_picture,
)
from tests.operators.arrays import (
    assert_close,
    assert_same_bits,
    every_other,
    named_type,
    offset_start,
    reversed_steps,
)
from tests.reference import crops as reference

SIZE = (9, 13)
every_kind = pytest.mark.parametrize("kind", KINDS)


def check(backend, image, size=SIZE, **options):
    got = backend.call(rk.crop, image, size, **options)
    assert_matches_reference(got, image, size, **options)
    return got


@pytest.mark.quick
@pytest.mark.parametrize("border", ["constant", "replicate"])
def test_a_frame(backend, border):
    check(backend, noise(40, 52, 3), **regions("quads"), border=border, **NORMALISED)


@every_kind
@pytest.mark.parametrize("border", ["constant", "replicate"])
@pytest.mark.parametrize("antialias", [False, True])
def test_options(backend, kind, border, antialias):
    options = {"border": border, "antialias": antialias, "image_index": [0, 1, 1, 0, 1, 0, 1]}
    for keep_aspect in [False, True][: 1 + (kind != "matrices")]:
        given = regions(kind) | options | NORMALISED
        check(backend, noise(2, 40, 52, 3), keep_aspect=keep_aspect, **given)


@every_kind
@pytest.mark.parametrize("size", [(1, 1), (2, 7), (3, 8), (17, 33), (2, 256), (3, 257), (2, 530)])
def test_sizes_around_a_vector_a_warp_and_a_stretch(backend, kind, size):
    options = regions(kind, size=size) | {"keep_aspect": kind == "quads"}
    check(backend, noise(40, 52, 3), size, **options, **NORMALISED)


@every_kind
@pytest.mark.parametrize("sides", [(1, 1), (1, 9), (9, 1), (2, 2), (2, 3), (3, 4)])
def test_tiny_pictures(backend, kind, sides):
    for border in "constant", "replicate":
        check(backend, noise(*sides, 3), **regions(kind, *sides), border=border, fill=9)


VIEWS = {
    "planar": lambda a: np.moveaxis(np.moveaxis(a, -1, 0).copy(), 0, -1),
    "reversed": reversed_steps,
    "upside down": lambda a: a[:, ::-1].copy()[:, ::-1],
    "mirrored": lambda a: a[:, :, ::-1].copy()[:, :, ::-1],
    "swapped channels": lambda a: a[..., ::-1].copy()[..., ::-1],
    "without alpha": lambda a: np.concatenate([a, a[..., :1]], -1)[..., :3],
    "sliced": every_other,
    "offset": offset_start,
    "fortran": np.asfortranarray,
}


@pytest.mark.parametrize("kind", ["boxes", "quads"])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_give_the_same_bits(backend, kind, view):
    image, options = noise(2, 40, 52, 3), regions(kind) | {"image_index": [1, 0, 1, 1, 0, 1, 0]}
    want = backend.call(rk.crop, image, SIZE, **options, **NORMALISED)
    assert_same_bits(backend.call(rk.crop, VIEWS[view](image), SIZE, **options, **NORMALISED), want)


@every_kind
def test_a_broadcast_picture(backend, kind):
    check(backend, np.broadcast_to(noise(40, 52, 1), (40, 52, 3)), **regions(kind))
    check(backend, np.broadcast_to(noise(1, 52, 3), (40, 52, 3)), **regions(kind))


@pytest.mark.parametrize("kind", ["boxes", "quads"])
@pytest.mark.parametrize(
    ("shape", "channels"),
    [((40, 52), None), ((40, 52), [0, 0, 0]), ((40, 52, 4), None), ((40, 52, 9), [8, 0, 3, 3, 5])],
)
def test_channels(backend, kind, shape, channels):
    count = len(channels or np.atleast_3d(noise(*shape))[0, 0])
    check(backend, noise(*shape), **regions(kind), channels=channels, mean=np.arange(count))


@pytest.mark.parametrize("channels", [[2, 1, 0], [0, 1, 2, 1, 0]])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_channels_last(backend, channels, dtype):
    options = regions("boxes") | {"channels": channels, "dtype": dtype, "keep_aspect": True}
    first = backend.call(rk.crop, noise(40, 52, 3), (9, 21), **options).output
    last = backend.call(rk.crop, noise(40, 52, 3), (9, 21), **options, channels_first=False).output
    assert last.flags.c_contiguous
    assert np.array_equal(last, first.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("given", "wanted", "kind"),
    [
        ("float32", "float16", "boxes"),
        ("float16", "bfloat16", "quads"),
        ("float64", "float64", "quads"),
        ("uint8", "float64", "boxes"),
        (">i2", "float32", "quads"),
    ],
)
def test_types(backend, given, wanted, kind):
    image = noise(40, 52, 3).astype(given)
    got = backend.call(rk.crop, image, SIZE, **regions(kind), **NORMALISED, dtype=wanted)
    assert got.output.dtype == named_type(wanted)
    assert_matches_reference(got, image, SIZE, **regions(kind), **NORMALISED)


@pytest.mark.parametrize("view", ["offset", "swapped channels", "without alpha", "mirrored"])
def test_wide_pixels_in_any_order(backend, view):
    image, options = noise(1, 40, 52, 3).astype(np.float32), regions("boxes") | {"dtype": "float16"}
    want = backend.call(rk.crop, image, SIZE, **options)
    assert_same_bits(backend.call(rk.crop, VIEWS[view](image), SIZE, **options), want)


def test_any_byte_but_0_is_true(backend):
    mask = noise(40, 52) & 0x81
    got = backend.call(rk.crop, mask.view(bool), SIZE, **regions("boxes"))
    assert_matches_reference(got, mask != 0, SIZE, **regions("boxes"))


def test_uint8_rounds_and_saturates(backend):
    image = np.tile(np.array([0, 1, 2, 3, 4, 5, 200, 255], np.uint8)[:, None], (8, 1, 3))
    options = {"boxes": [[0, 0, 8, 8]], "mean": [0, 2, 0], "std": [2, 1, 0.5], "dtype": "uint8"}
    assert backend.call(rk.crop, image, 8, **options).output[0, :, 0].tolist() == [
        [0, 1, 1, 2, 2, 3, 100, 128],
        [0, 0, 0, 1, 2, 3, 198, 253],
        [0, 2, 4, 6, 8, 10, 255, 255],
    ]


@every_kind
def test_the_whole_picture_comes_back_exactly(backend, kind):
    whole = {"boxes": [0, 0, 52, 40], "quads": [0, 0, 52, 0, 52, 40, 0, 40], "matrices": np.eye(3)}
    got = backend.call(rk.crop, noise(40, 52, 3), (40, 52), **{kind: [whole[kind]]}, fill=1e30)
    assert np.array_equal(got.output[0], noise(40, 52, 3).transpose(2, 0, 1))
    assert np.array_equal(got.matrix[0], np.eye(3))


@pytest.mark.parametrize("kind", ["boxes", "quads"])
def test_a_nan_reaches_only_what_weighs_it(backend, kind):
    image = noise(8, 8, 3).astype(np.float32)
    image[7, 7, 1] = image[0, 0, 1] = np.nan
    region = {"boxes": [-4, -4, 12, 12], "quads": [-4, -4, 12, -4, 12, 12, -4, 12]}[kind]
    got = backend.call(rk.crop, image, 16, **{kind: [region]}, fill=5, dtype="float16").output[0]
    want = np.pad(image.transpose(2, 0, 1), ((0, 0), (4, 4), (4, 4)), constant_values=5)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("kind", ["boxes", "quads"])
@pytest.mark.parametrize("size", [(3, 224), (224, 3), (5, 7)])
def test_a_region_on_the_picture_never_shows_the_fill(backend, kind, size):
    whole = {kind: [whole_picture(kind, 32, 32, size)]}
    got = backend.call(rk.crop, np.full((32, 32, 3), 255, np.uint8), size, **whole, fill=-1e30)
    assert_close(got.output, np.full((1, 3, *size), 255.0))


@every_kind
@pytest.mark.parametrize("axis", [0, 1])
def test_no_thin_line_vanishes_however_far_a_crop_shrinks(backend, kind, axis):
    lines = np.zeros((64, 64, 2, 3), np.uint8)
    lines[range(64), range(64)] = 128  # each block of 64 has its line somewhere else
    image = lines.reshape(-1, 2, 3).swapaxes(0, axis)
    size = (64, 2) if axis == 0 else (2, 64)
    got = backend.call(
        rk.crop, image, size, **{kind: [whole_picture(kind, *image.shape[:2], size)]}
    )
    assert_close(got.output, np.full((1, 3, *size), 2.0))


@every_kind
@pytest.mark.parametrize("size", [(1, 1), (2, 3)])
def test_regions_that_take_more_than_16_samples(backend, kind, size):
    check(backend, noise(70, 150, 3), size, **regions(kind, 70, 150, size), **NORMALISED)


@pytest.mark.slow
@every_kind
def test_a_long_sum_does_not_drift(backend, kind):
    image = np.broadcast_to(np.float32([201.7, 3.3, 0.1]), (6000, 40, 3))
    got = backend.call(rk.crop, image, 1, **{kind: [whole_picture(kind, 6000, 40, (1, 1))]})
    np.testing.assert_allclose(got.output.ravel(), image[0, 0], rtol=1e-5)


@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
@pytest.mark.parametrize("view", ["offset", "mirrored", "planar", "sliced", "fortran"])
@pytest.mark.parametrize("antialias", [False, True])
def test_wide_and_mirrored_boxes(backend, view, antialias):
    boxes = [[-9.5, 1.2, 1003, 18], [990.3, 21.5, 7, -2], [5, 17, 640.5, 3], [700, 2, 690, 9]]
    for size in (9, 2), (2, 70):
        image = VIEWS[view](noise(1, 20, 1000, 3))
        check(backend, image, size, boxes=boxes, antialias=antialias, **NORMALISED)


def test_a_width_at_a_tie_is_the_same_on_every_back_end(backend):
    lengths = np.arange(1, 120, 2)
    quads = [[0, 0, n, n, n - 8, n + 8, -8, 8] for n in lengths.tolist()]
    got = backend.call(rk.crop, noise(9, 9, 0), (4, 64), quads=quads, keep_aspect=True)
    assert np.array_equal(got.width, (lengths + 1) // 2)  # float32 finds every tie
    rectified = backend.call(
        rk.roi_perspective_transform, np.ones((1, 3, 9, 9), "f4"), quads, (5, 64)
    )
    assert np.array_equal(rectified.width, (lengths + 3) // 2)


def test_positions_stay_fine_far_from_the_corner(backend):
    image = np.broadcast_to(noise(1, 100_000, 3), (20, 100_000, 3))
    check(backend, image, matrices=[[[0.71, 0.1, -70_000.3], [-0.002, 0.8, 195]]])


@pytest.mark.parametrize("border", ["constant", "replicate"])
def test_opencv(backend, border):
    cv2 = pytest.importorskip("cv2")
    image, matrices = noise(40, 52, 3), regions("matrices")["matrices"]
    tilted = [np.vstack([matrix, [0.002, -0.001, 1]]) for matrix in matrices[:4]]
    mode = {"borderMode": getattr(cv2, f"BORDER_{border.upper()}"), "borderValue": (114,) * 3}
    # Before version 5 it rounds positions to 1/32 of a pixel.
    tolerance = 1e-3 if int(cv2.__version__.split(".")[0]) > 4 else 1 / 32
    for warp, given in (cv2.warpAffine, matrices), (cv2.warpPerspective, tilted):
        want = [warp(image.astype(np.float32), matrix, SIZE[::-1], **mode) for matrix in given]
        options = {"matrices": given, "antialias": False, "border": border, "fill": 114}
        got = backend.call(rk.crop, image, SIZE, **options).output
        assert_close(got, np.moveaxis(want, -1, 1), tolerance=tolerance)


def test_boxes_on_the_picture_are_roi_align(backend):
    image, boxes = noise(40, 52, 3), [[10.4, 12, 37.7, 32], [0, 0, 52, 40], [0, 0.5, 3, 4]]
    with rk.cpu_backend("numpy"):
        want = backend.call(rk.roi_align, image.transpose(2, 0, 1)[None], boxes, SIZE)
    got = backend.call(rk.crop, image, SIZE, boxes=boxes, border="replicate")
    assert_close(got.output, want)


@every_kind
def test_the_matrix_maps_points_back(backend, kind):
    rows, columns = np.indices((40, 52), np.uint8)
    image, inside = np.dstack([columns, rows, rows]), regions(kind)[kind][[0, 5]]
    crops = backend.call(rk.crop, image, SIZE, **{kind: inside}, antialias=False)
    v, u = np.indices(SIZE)
    points = np.einsum("kij,jvu->kivu", crops.matrix, [u, v, np.ones(SIZE)])
    assert_close(crops.output[:, :2], points[:, :2] / points[:, 2:])


def test_antialiasing_greys_the_rings_that_a_crop_cannot_hold(backend):
    radius = np.hypot(*np.indices((128, 128)) - 63.5)
    plate = np.dstack([127.5 + 127.5 * np.cos(np.pi * radius**2 / 128)] * 3).round().astype("u1")
    is_too_fine = abs(np.hypot(*np.indices((32, 32)) - 15.5) - 8) < 1  # rings of 4 pixels
    smooth, aliased = (
        backend.call(rk.crop, plate, 32, boxes=[[0, 0, 128, 128]], antialias=each).output[0, 0]
        for each in (True, False)
    )
    assert smooth[is_too_fine].std() < 0.25 * aliased[is_too_fine].std()
    assert_close(smooth, plate[..., 0].reshape(32, 4, 32, 4).mean(axis=(1, 3)))


@pytest.mark.slow
@every_kind
def test_threads_do_not_change_the_bits(kind):
    image, size, before, results = noise(400, 520, 3), (61, 300), rk.get_num_threads(), []
    options = regions(kind, 400, 520, size) | NORMALISED
    try:
        for threads in 1, 5:
            rk.set_num_threads(threads)
            results.append(rk.crop(image, size, **options))
    finally:
        rk.set_num_threads(before)
    assert_same_bits(*results)
    assert_close(
        results[0].output[:1], reference.crop(image, size, **options | {kind: options[kind][:1]})[0]
    )
