"""Deformable attention's numbers, on every back end."""

import numpy as np
import pytest

import roikernels
from tests.attention.cases import WRT, example, on_numpy
from tests.backends import BACKENDS
from tests.operators.arrays import LAYOUTS, assert_close, assert_same_bits, named_type


@pytest.mark.quick
def test_it_matches_the_reference(backend):
    example().check(backend)


@pytest.mark.parametrize(
    "options",
    [
        {"points": [3, 6, 3]},
        {"points": [0, 2, 0]},
        {"points": [2, 0, 17]},
        {"points": 1, "queries": 70, "heads": 1},
        {"points": 110, "queries": 1, "images": 1},
        {"shapes": ((1, 1),)},
        {"shapes": ((1, 6), (5, 1))},
        {"shapes": tuple((1 + n % 3, 1 + n % 4) for n in range(32)), "points": 1, "queries": 3},
        *[{"channels": n} for n in (1, 6, 16, 37, 96)],
    ],
    ids=str,
)
def test_other_shapes(backend, options):
    example(**options).check(backend)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_types(backend, dtype):
    example(dtype).check(backend)


def test_each_array_keeps_its_own_type(backend):
    case = example("float64")
    halves = {
        name: getattr(case, name).astype(named_type("bfloat16")) for name in ("value", "grad")
    }
    case = case.but(**halves, weights=case.weights.astype(np.float16))
    got, want = case.results(backend), case.expected()
    assert [a.dtype.name for a in got] == ["bfloat16", "bfloat16", "float64", "float16"]
    got[2] = got[2].astype(np.float32)  # the geometry's type, in which it was summed
    assert_close(got, want)


def test_integers_are_averaged_as_floats(backend):
    case = example().map(lambda a: np.abs(a).round())
    integers = case.map(lambda a: a.astype(np.int16))
    assert_same_bits(integers.results(backend), case.results(backend))


def test_whole_coordinates_take_the_derivative_to_the_right(backend):
    case = example(shapes=((4, 8), (2, 4)))
    sides = np.array(case.shapes)[:, None, ::-1]
    whole = (np.floor(1.5 * case.locations * sides - 1) + 0.5) / sides
    case.but(locations=whole.astype(np.float32)).check(backend)


def test_the_gradients_of_value_and_weights_are_adjoints(backend):
    case = example("float64")
    out, grad_value, _, grad_weights = case.results(backend)
    products = [np.vdot(grad_value, case.value), np.vdot(grad_weights, case.weights)]
    np.testing.assert_allclose(products, np.vdot(out, case.grad), rtol=1e-11)


def test_the_gradient_of_locations_is_a_finite_difference(backend):
    case = example("float64")
    step = 1e-8 * np.random.default_rng(1).standard_normal(case.locations.shape)
    after, before = (case.but(locations=case.locations + s).forward(backend) for s in (step, -step))
    change = np.vdot(case.backward(backend, "locations"), 2 * step)
    np.testing.assert_allclose(change, np.vdot(after - before, case.grad), rtol=1e-6)


@pytest.mark.parametrize("layout", ["sliced", "reversed", "fortran", "read-only"])
def test_any_strides_give_the_same_bits(backend, layout):
    case = example()
    assert_same_bits(case.map(LAYOUTS[layout]).results(backend), case.results(backend))


def test_arrays_that_start_anywhere(backend):
    case = example()
    assert_same_bits(case.map(LAYOUTS["offset"]).results(backend), case.results(backend))


def test_broadcasts_and_the_other_byte_order(backend):
    case = example().map(lambda a: np.broadcast_to(a[:1], a.shape))
    want = case.map(np.copy).results(backend)
    assert_same_bits(case.results(backend), want)
    assert_same_bits(case.map(lambda a: a.astype(">f4")).results(backend), want)


def test_wrt_and_a_shape_for_the_value(backend):
    case = example()
    every = dict(zip(WRT, case.backward(backend), strict=True))
    for name in WRT:
        assert_same_bits(case.backward(backend, name), every[name])
    assert_same_bits(case.backward(backend, WRT[::-1]), list(every.values())[::-1])
    assert_same_bits(case.but(value=case.value.shape).backward(backend, "value"), every["value"])
    assert case.backward(backend, ()) == ()


def test_out(backend):
    case = example()
    for out in np.empty_like(case.grad), np.empty_like(case.grad, order="F"):
        assert case.forward(backend, out=out) is out
        assert_same_bits(out, case.forward(backend))


@pytest.mark.parametrize("axis", ["images", "queries", "heads", "channels", "points"])
def test_an_empty_axis(backend, axis):
    case = example(**{axis: 0})
    case.check(backend)
    assert not case.forward(backend, out=np.ones_like(case.grad)).any()


@pytest.mark.parametrize("far", [np.inf, -np.inf, 3e38, -1e20, 2.0**31, 9.0])
def test_a_far_location_adds_nothing_and_reads_nothing(backend, far):
    case = example()
    case.locations[:, :4, ..., 0], case.locations[:, 4:, ..., 1] = far, far
    case.value[...], case.grad[...] = np.nan, np.inf
    for result in case.results(backend):
        assert not result.any()


@pytest.mark.parametrize(
    ("name", "bad"), [("locations", np.nan), ("weights", np.nan), ("weights", np.inf)]
)
@pytest.mark.parametrize("other", [0.5, 7])
def test_a_bad_point_spoils_only_its_head(backend, name, bad, other):
    case, point = example(), (1, 4, 2, 1, 0)
    case.locations[point] = other
    clean = case.results(backend)
    getattr(case, name)[(*point, 0)[: getattr(case, name).ndim]] = bad
    out, grad_value, grad_locations, grad_weights = case.results(backend)
    assert not np.isfinite(out[1, 4, 64:]).any()
    assert not np.isfinite(grad_locations[point]).any()
    assert np.isnan(grad_weights[point]) == (name == "locations")
    assert np.isfinite(grad_value).all() == (name == "locations" or other == 7)
    own = np.s_[1, 4, 64:], np.s_[1, 63:83, 2], point, point
    for got, want, part in zip(
        (out, grad_value, grad_locations, grad_weights), clean, own, strict=True
    ):
        got[part] = want[part]
        assert_same_bits(got, want)


@pytest.mark.parametrize("pixel", [0, 1, 8, 9, 62, 63, 85])
def test_a_nan_pixel_reaches_only_the_queries_that_weigh_it(backend, pixel):
    case = example(queries=60, images=1, heads=2, channels=6)
    case.value[0, pixel, 1, 0] = np.nan
    assert_close(case.results(backend), case.expected())


def test_a_nan_gradient_reaches_only_the_pixels_that_it_weighs(backend):
    case = example(queries=150, images=1, heads=2, channels=6, shapes=((3, 3),), points=1)
    case.locations[0, 0, 1], case.grad[0, 0, 6] = 0.1, np.nan
    case.locations[0, 1:80] = 0.2  # other points of that cell weigh all four pixels
    assert_close(case.backward(backend, "value"), case.expected()[1])


def test_many_points_on_many_pixels(backend):
    """On a GPU a head's list has several tiles, and its sort two passes."""
    case = example(shapes=((260, 255), (3, 2)), images=1, queries=2100, heads=2, channels=1)
    assert_close(case.results(backend), on_numpy(case))


def test_points_piled_on_one_pixel_sum_accurately(backend):
    queries = 4000 if backend.name == "emulator" else 250_000
    case = example(shapes=((3, 4),), images=1, queries=queries, heads=1, channels=1, points=4)
    case.locations[...], case.weights[...], case.grad[...] = 0.4, 0.1, 0.7
    one = case.but(**{n: getattr(case, n)[:, :1] for n in ("locations", "weights", "grad")})
    np.testing.assert_allclose(
        case.backward(backend, "value"), queries * one.expected()[1], rtol=2e-5
    )


def test_a_long_sum_of_points(backend):
    points = 3000 if backend.name == "emulator" else 20_000
    case = example(shapes=((3, 4),), images=1, queries=1, heads=1, channels=1, points=points)
    case.locations[...], case.weights[...], case.value[...] = 0.4, 0.1, 0.7
    np.testing.assert_allclose(case.forward(backend), 0.07 * points, rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 5])
def test_the_bits_do_not_depend_on_the_threads(heads):
    case, before, results = (
        example(images=1, queries=4000, heads=heads),
        roikernels.get_num_threads(),
        [],
    )
    with BACKENDS["numba"].activate():
        for count in 1, 2, 7:
            roikernels.set_num_threads(count)
            results.append(case.results(BACKENDS["numba"]))
    roikernels.set_num_threads(before)
    assert_same_bits(results[1:], results[:1] * 2)
    assert_close(results[0], on_numpy(case))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [5, 16])
def test_numba_staging_only_the_pixels_that_are_read_changes_no_bit(channels, monkeypatch):
    case, results = example(channels=channels, queries=3), []
    for pixels_per_point in 0, 10**6:
        monkeypatch.setattr("roikernels._numba.points._SPARSE", pixels_per_point)
        with BACKENDS["numba"].activate():
            results.append(case.results(BACKENDS["numba"]))
    assert_same_bits(*results)
