"""The forms of deformable attention's arguments, and its refusals."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.attention.cases import WRT, example
from tests.backends import BACKENDS
from tests.operators.arrays import assert_close, assert_same_bits

NUMPY, CASE = BACKENDS["numpy"], example()
TABLE = np.array(CASE.shapes)


@pytest.fixture
def on_numpy():
    with NUMPY.activate():
        yield NUMPY


@pytest.mark.parametrize(
    "shapes",
    [
        TABLE,
        TABLE.tolist(),
        list(TABLE),
        [tuple(row) for row in TABLE],
        TABLE.astype(np.float32),
        np.asfortranarray(TABLE, ">u2"),
    ],
)
def test_shapes_as_people_hold_them(on_numpy, shapes):
    assert_same_bits(CASE.but(shapes=shapes).results(on_numpy), CASE.results(on_numpy))


def test_equal_counts_are_the_axis_of_levels(on_numpy):
    flat = {
        "locations": CASE.locations.reshape(2, 9, 3, 9, 2),
        "weights": CASE.weights.reshape(2, 9, 3, 9),
    }
    for counts in [3, 3, 3], (3, 3, 3), np.full(3, 3):
        got = CASE.but(**flat, points_per_level=counts).results(on_numpy)
        assert_same_bits([a.ravel() for a in got], [a.ravel() for a in CASE.results(on_numpy)])


@pytest.mark.parametrize("table", [TABLE, TABLE.astype(np.int32).T.copy().T, TABLE.astype("f2")])
def test_shapes_on_the_device(backend, table):
    placed = CASE.but(shapes=backend.place_boxes(table))
    assert_same_bits(placed.results(backend), CASE.results(backend))


@pytest.mark.parametrize(
    "row", [(4, 6), (4, 4), (-4, -5), (0, 5), (2**40, 2**24), (2**32 + 4, 5), (2.5, 8), (np.nan, 5)]
)
def test_wrong_shapes_raise_on_the_host_and_give_nan_on_a_gpu(backend, row):
    table = np.array([CASE.shapes[0], row, CASE.shapes[2]])
    with pytest.raises(ValueError, match="shapes must"):
        CASE.but(shapes=table).forward(backend)
    if backend.is_gpu:
        for result in CASE.but(shapes=backend.place_boxes(table)).results(backend):
            assert np.isnan(result).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"value": CASE.value.reshape(2, 86, 96)}, ValueError, "value must have the axes.*reshape"),
        ({"value": CASE.value[:, 1:]}, ValueError, "cover the 85 pixels.*cover 86"),
        ({"value": CASE.value.tolist()}, TypeError, "value must be a NumPy"),
        ({"value": CASE.value.astype(complex)}, TypeError, "value must be float16"),
        ({"shapes": TABLE.ravel()}, ValueError, r"shapes must be \(L, 2\)"),
        ({"shapes": [(7, 9), (4,)]}, ValueError, "shapes must have rows of one length"),
        ({"shapes": None}, TypeError, "shapes must be"),
        ({"shapes": [(1, 1)] * 86}, ValueError, "at most 32 levels, got 86"),
        ({"shapes": [(7, 9), (23, 1)]}, ValueError, r"locations must.*\(2, Q, 3, 2, P, 2\)"),
        ({"locations": CASE.locations[:1]}, ValueError, "locations must have shape"),
        ({"locations": CASE.locations[..., :1]}, ValueError, "locations must have shape"),
        ({"locations": CASE.locations[:, :, :, 0]}, ValueError, "pass points_per_level"),
        ({"weights": CASE.weights[:, 1:]}, ValueError, "weights must have shape"),
        ({"weights": None}, TypeError, "weights must be"),
        ({"points_per_level": [3, 3, 3]}, ValueError, r"sum\(points_per_level\)"),
        ({"points_per_level": [3, 6]}, ValueError, "points_per_level must have 3 counts"),
        ({"points_per_level": [3, -1, 7]}, ValueError, "points_per_level must be at least 0"),
        ({"points_per_level": 3}, TypeError, "points_per_level must be one integer per level"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(on_numpy, changes, error, message):
    for direction in CASE.but(**changes).forward, CASE.but(**changes).backward:
        with pytest.raises(error, match=message):
            direction(on_numpy)


def test_refusals_of_one_direction(on_numpy):
    with pytest.raises(ValueError, match=r"grad_output must have shape \(2, 9, 96\)"):
        CASE.but(grad=CASE.grad[:, 1:]).backward(on_numpy)
    with pytest.raises(ValueError, match="wrt must be 'value' or"):
        CASE.backward(on_numpy, "x")
    with pytest.raises(TypeError, match="not its shape"):
        CASE.but(value=CASE.value.shape).backward(on_numpy)
    with pytest.raises(TypeError, match="out must have type float32"):
        CASE.forward(on_numpy, out=np.empty(CASE.grad.shape))
    with pytest.raises(ValueError, match="out must not overlap"):
        CASE.forward(on_numpy, out=CASE.value.reshape(-1)[: CASE.grad.size].reshape(2, 9, 96))


@settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_hostile_activations(backend, data):
    """Any bits at all leave the other queries' results as they were, and the inputs too."""
    sides = st.tuples(st.integers(1, 9), st.integers(1, 9))
    shapes = data.draw(st.lists(sides, min_size=1, max_size=4))
    points = data.draw(st.lists(st.integers(1, 10), min_size=len(shapes), max_size=len(shapes)))
    case = example(shapes=shapes, points=points, queries=3, images=1, heads=2, channels=6)
    clean = case.expected()
    for array in case.locations, case.weights:
        wild = data.draw(st.lists(st.floats(width=32), min_size=1, max_size=7))
        array[0, 1] = np.resize(wild, array.shape[2:])
    before = case.map(np.copy)
    out, _, *of_points = case.results(backend)
    assert_close(
        [a[:, ::2] for a in (out, *of_points)], [a[:, ::2] for a in (clean[0], *clean[2:])]
    )
    assert_same_bits([getattr(case, n) for n in WRT], [getattr(before, n) for n in WRT])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["numpy", "numba"])
@pytest.mark.parametrize(
    "sizes",
    [{"queries": 20_000, "points": 16}, {"shapes": ((1000, 1000),), "channels": 1}],
    ids=str,
)
def test_scratch_holds_no_table_of_points_by_channels_and_no_padded_head(name, sizes):
    case, backend = example(images=1, heads=1, **sizes), BACKENDS[name]
    with backend.activate():
        example(channels=case.value.shape[3]).results(backend)
        tracemalloc.start()
        size = sum(result.nbytes for result in case.results(backend))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - size < 32e6
