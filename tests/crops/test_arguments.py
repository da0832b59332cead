"""The forms in which `crop` takes its arguments, and what it does with bad ones."""

import pickle
import tracemalloc

import numpy as np
import pytest

import roikernels as rk
from tests.crops.cases import KINDS, assert_matches_reference, noise, regions
from tests.operators.arrays import assert_same_bits, every_other

IMAGE, BATCH, BOX = noise(40, 52, 3), noise(3, 40, 52, 3), [[4, 5, 30, 20]]
every_kind = pytest.mark.parametrize("kind", KINDS)
UNSOUND = {
    "boxes": [[5, 5, 5, 9], [5, 5, 9, 5]],
    "quads": [[[0, 0], [9, 9], [9, 0], [0, 9]], [[3, 3]] * 4],
    "matrices": [
        [[0.1, 0.2, 1], [0.3, 0.6, 2], [0, 0, 1]],
        np.zeros((3, 3)),
        [[1, 0, 0], [0, 1, 0], [0.5, 0, 1]],  # its horizon is column 2
        np.diag([1e-9, 1e-9, 1]),
    ],
}


def with_one_sound(kind, others):
    sound = np.eye(3) if kind == "matrices" else regions(kind)[kind][0]
    return np.array([sound, *others], np.float64)


@every_kind
def test_every_form_of_regions(backend, kind):
    given, index = regions(kind)[kind], np.array([0, 0, 0, 2, 2, 2, 2])
    want = backend.call(rk.crop, BATCH, 6, **{kind: given}, image_index=index)
    forms = [
        {kind: given.tolist(), "image_index": index.tolist()},
        {kind: list(given), "boxes_per_image": [3, 0, 4]},
        {kind: every_other(given), "image_index": index.astype(np.float32)},
        {kind: [given[:3], [], given[3:]]},
        {kind: [given[:3].tolist(), given[:0], given[3:]]},
    ]
    if kind != "matrices":
        forms.append({kind: np.column_stack([index, given.reshape(7, -1)])})
    for form in forms:
        placed = {name: backend.place_boxes(value) for name, value in form.items()}
        for each in form, placed:
            assert_same_bits(backend.call(rk.crop, BATCH, 6, **each), want)


def test_a_matrix_may_have_any_scale(backend):
    matrices = np.array([[[0.4, 0.1, -2], [-0.1, 0.5, 1], [0.002, 0.001, 1]]])
    for scale in 1, -3, 1e12:
        got = backend.call(rk.crop, IMAGE, 6, matrices=matrices * scale)
        assert_matches_reference(got, IMAGE, 6, matrices=matrices)


@every_kind
def test_unsound_regions_give_zeros_and_one_warning(backend, kind):
    for region in UNSOUND[kind]:
        given = {kind: with_one_sound(kind, [region])}
        with pytest.warns(rk.BoxWarning, match=f"1 of 2 {kind}.*first row 1") as caught:
            got = backend.call(rk.crop, IMAGE, 6, **given, mean=5, fill=3)
        assert len(caught) == 1
        assert all(each[0].any() and not each[1].any() for each in got)
        if backend.is_gpu:
            placed = {kind: backend.place_boxes(given[kind])}
            assert_same_bits(backend.call(rk.crop, IMAGE, 6, **placed, mean=5, fill=3), got)


def test_a_reversed_box_is_mirrored(backend):
    with pytest.warns(rk.BoxWarning, match="x2 <= x1"):
        got = backend.call(rk.crop, IMAGE, 6, boxes=[[30, 20, 4, 5]])
    assert_matches_reference(got, IMAGE, 6, boxes=[[30, 20, 4, 5]])


def test_regions_that_are_all_off_the_picture(backend):
    with pytest.warns(rk.BoxWarning, match="all boxes lie off the picture, whose width is 52"):
        assert (backend.call(rk.crop, IMAGE, 6, boxes=[[60, 0, 66, 6]], fill=7).output == 7).all()
    assert not backend.call(rk.crop, IMAGE, 6, matrices=[[[1, 0, 99], [0, 1, 0]]]).output.any()


@every_kind
@pytest.mark.parametrize("value", [np.nan, np.inf, 2.0**25, "image"])
def test_a_bad_region_raises_on_the_host_and_gives_nan_on_a_gpu(backend, kind, value):
    given, index, name = regions(kind)[kind][:2].copy(), np.array([0, 1]), kind
    if value == "image":
        index[1], name = 3, "image_index"
    else:
        given[1].flat[2] = -np.inf if kind == "matrices" and value > 0 else value
    out = np.ones((2, 3, 6, 6), np.float32)
    with pytest.raises(ValueError, match=f"{name} row 1"):
        backend.call(rk.crop, BATCH, 6, **{kind: given}, image_index=index, out=out)
    assert (out == 1).all()
    if backend.is_gpu:
        given, index = backend.place_boxes([given, index])
        got = backend.call(rk.crop, BATCH, 6, **{kind: given}, image_index=index)
        for result in got[:2]:
            assert np.isfinite(result[0]).all()
            assert np.isnan(result[1]).all()
        assert got.width.tolist() == [6, 0]


@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
@every_kind
def test_hostile_regions_give_values_of_the_picture(backend, kind):
    rng = np.random.default_rng(0)
    pool = [0, 1, -1, 0.5, 39, 52, 1e-30, 1e-7, 3e3, -(2**24), 2**24]
    pool += [1e300, -1e-300] * (kind == "matrices")
    given = rng.choice(pool, {"boxes": (150, 4), "quads": (600, 8), "matrices": (600, 3, 3)}[kind])
    got = backend.call(rk.crop, IMAGE, (2, 3), **{kind: given}, fill=255)
    assert got.width.any()
    assert ((got.output >= 0) & (got.output < 255.01)).all()


@every_kind
def test_empties(backend, kind):
    for image in IMAGE, BATCH[:0]:
        got = backend.call(rk.crop, image, (4, 5), **{kind: []})
        assert [each.shape for each in got] == [(0, 3, 4, 5), (0, 3, 3), (0,)]
    got = backend.call(rk.crop, IMAGE[..., :0], 6, **regions(kind))
    assert got.output.shape == (7, 0, 6, 6)
    assert_same_bits(got[1:], backend.call(rk.crop, IMAGE, 6, **regions(kind))[1:])


@pytest.mark.parametrize("order", "CF")
def test_out(backend, order):
    out, options = np.full((7, 3, 4, 9), np.nan, np.float32, order), regions("boxes")
    assert backend.call(rk.crop, IMAGE, (4, 9), **options, keep_aspect=True, out=out).output is out
    assert np.array_equal(out, backend.call(rk.crop, IMAGE, (4, 9), **options, keep_aspect=True)[0])


@pytest.fixture
def on_numpy():
    with rk.cpu_backend("numpy"):
        yield


@pytest.mark.usefixtures("on_numpy")
def test_options_as_people_pass_them():
    want = rk.crop(IMAGE, (6, 6), boxes=BOX, channels=(2, 1, 0), mean=(1.0, 2.0, 3.0), std=2.0)
    for options in [
        {"channels": np.array([2, 1, 0]), "mean": np.float32([1, 2, 3]), "std": np.array(2)},
        {"channels": range(2, -1, -1), "mean": np.arange(1, 4).reshape(3, 1, 1), "std": [2]},
        {"channels": [2, 1, 0], "mean": [[[1, 2, 3]]], "std": np.float32(2), "dtype": np.float32},
    ]:
        assert_same_bits(rk.crop(IMAGE, np.int64(6), boxes=BOX, **options), want)
    assert_same_bits(pickle.loads(pickle.dumps(want)), want)


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "I", "I;16", "F"])
def test_pillow_modes_that_store_what_they_show(mode):
    picture = pytest.importorskip("PIL.Image").fromarray(IMAGE).convert(mode)
    assert_matches_reference(rk.crop(picture, 6, boxes=BOX), np.array(picture), 6, boxes=BOX)


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize(
    ("mode", "stored", "shown"),
    [
        ("1", 1, [255]),
        ("CMYK", (55, 225, 245, 0), [200, 30, 10]),
        ("YCbCr", (90, 128, 128), [90, 90, 90]),
        ("HSV", (0, 255, 200), [200, 0, 0]),
        ("LAB", (0, 128, 128), [0, 0, 0]),
        ("RGBX", (200, 30, 10, 7), [200, 30, 10]),
        ("RGBa", (40, 6, 2, 51), [200, 30, 10, 51]),
        ("La", (40, 51), [200, 51]),
        ("P", (200, 30, 10), [200, 30, 10]),
        ("PA", (0, 51), [0, 0, 0, 51]),
    ],
)
def test_other_pillow_modes_give_the_colours_that_they_show(mode, stored, shown):
    picture = pytest.importorskip("PIL.Image").new(mode, (52, 40), stored)
    got = rk.crop(picture, 1, boxes=BOX, dtype="uint8").output.ravel()
    np.testing.assert_allclose(got, shown, atol=mode == "LAB")  # colour management rounds


def test_the_picture_is_not_copied(backend):
    view = np.zeros((3, 2000, 2000), np.uint8).transpose(1, 2, 0)[::-1, :, ::-1]
    view = backend.place(view)
    rk.crop(view, 6, boxes=BOX)
    tracemalloc.start()
    try:
        rk.crop(view, 6, boxes=BOX)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize(
    ("changed", "error", "words"),
    [
        ({"boxes": None}, ValueError, "exactly one of boxes, quads and matrices, got none"),
        ({"quads": []}, ValueError, "got boxes and quads"),
        ({"image": IMAGE[0, 0]}, ValueError, r"image must have the axes .* got shape \(3,\)"),
        ({"image": IMAGE.transpose(2, 0, 1)}, ValueError, r"\(3, 40, 52\) looks planar.*moveaxis"),
        ({"image": noise(1, 1, 40, 52)}, ValueError, "looks planar"),
        ({"image": IMAGE[:0]}, ValueError, "image must have 1 to"),
        ({"image": "frame.png"}, TypeError, "image must be .* got str"),
        ({"image": IMAGE.astype(complex)}, TypeError, "image must be .* got complex128"),
        ({"image": BATCH}, ValueError, "boxes do not say which of the 3 images"),
        ({"output_size": (0, 4)}, ValueError, "output_size must be at least 1"),
        ({"boxes": BOX[0]}, ValueError, "Put a single box in a list"),
        ({"boxes": None, "quads": BOX}, ValueError, r"quads must have shape \(K, 8\)"),
        ({"boxes": None, "matrices": np.eye(3)}, ValueError, "Put a single matrix in a list"),
        ({"boxes": None, "matrices": np.ones((2, 6))}, ValueError, r"\(K, 2, 3\) or \(K, 3, 3\)"),
        ({"boxes": None, "matrices": [np.eye(3)], "keep_aspect": True}, ValueError, "keep_aspect"),
        (
            {"image": BATCH[:2], "boxes": None, "matrices": [[np.eye(3)], [np.eye(2, 3)]]},
            ValueError,
            "got some of each",
        ),
        ({"border": "reflect"}, ValueError, "border must be 'constant' or 'replicate'"),
        ({"antialias": "yes"}, TypeError, "antialias"),
        ({"channels": [0, 3]}, ValueError, "channels must be below 3"),
        ({"channels": [-1]}, ValueError, "channels must be at least 0"),
        ({"channels": "RGB"}, TypeError, "channels must be an integer"),
        ({"mean": [1, 2]}, ValueError, "mean must be a number or 3 of them"),
        ({"fill": np.nan}, ValueError, "fill must be finite"),
        ({"mean": 1e39}, ValueError, "mean must be finite and within"),
        ({"std": [1, 0, 1]}, ValueError, "std must not be 0"),
        ({"std": None}, TypeError, "std must be a real number"),
        ({"dtype": "int32"}, TypeError, "dtype must be .* got 'int32'"),
        ({"dtype": None}, TypeError, "dtype must be .* got None"),
        ({"out": np.empty((1, 6, 6, 3), np.float32)}, ValueError, "out must have shape"),
        ({"out": np.empty((1, 3, 6, 6))}, TypeError, "out must have type float32"),
        ({"out": IMAGE.ravel()[:108].reshape(1, 3, 6, 6), "dtype": "uint8"}, ValueError, "overlap"),
    ],
)
def test_refusals(changed, error, words):
    with pytest.raises(error, match=words):
        rk.crop(**{"image": IMAGE, "output_size": 6, "boxes": BOX} | changed)
