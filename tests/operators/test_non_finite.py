"""A NaN or infinity reaches every output that weighs it, and no unrelated output."""

import numpy as np
import pytest

from .arrays import LAYOUTS, assert_close, both_orders, each, leaves
from .calls import output_of
from .examples import ROI_OPERATORS, VARIANTS, WINDOW_OPERATORS, example, for_each

AVERAGING = [
    name for name in VARIANTS if name.split("-")[0] in ROI_OPERATORS and name != "roi_pool"
]
EXACT = [name for name in VARIANTS if name.split("-")[0] in [*WINDOW_OPERATORS, "roi_pool"]]
NEAR = 2  # pixels


def planted(x, value, channels, spot, reach=0):
    """A copy of `x` with `value` around a spot of image 0, given as shares of the map's sides."""
    x, (row, column) = x.copy(), (np.array(spot) * (np.array(x.shape[2:]) - 1)).astype(int)
    rows, columns = (slice(max(at - reach, 0), at + reach + 1) for at in (row, column))
    x[0, channels, rows, columns] = value
    return x


def assert_contained(backend, call, layout, value, spot):
    """Plant `value` in all the input channels of output channel 1."""
    clean = output_of(call.expected())
    groups = call.first_map.shape[1] // clean.shape[1]
    channels = slice(groups, 2 * groups)

    def weights(reach):
        marked = call.map_x(lambda x: planted(np.zeros_like(x), 1, channels, spot, reach))
        return output_of(marked.expected())

    spoiled = call.map_x(lambda x: LAYOUTS[layout](planted(x, value, channels, spot)))
    got = spoiled.output(backend)
    weighed, nearby = weights(0) > 1e-5, weights(NEAR).any(axis=(2, 3), keepdims=True)
    assert not np.isfinite(got[weighed]).any()
    assert_close(got, clean, ignore=nearby | call.undecided())
    return weighed.any()


@both_orders
@for_each(AVERAGING)
def test_containment_in_averaging_roi_operators(backend, name, layout):
    call = example(name, size=(21, 24), count=12)
    plantings = [(np.nan, (0, 0)), (np.inf, (0.5, 0.5)), (-np.inf, (1, 1)), (np.nan, (0.3, 0.2))]
    reached = [assert_contained(backend, call, layout, *planting) for planting in plantings]
    assert any(reached) or name.startswith(("deformable", "roi_perspective")) or "-" in name


@both_orders
@for_each(["roi_align", "psroi_align", "roi_align_rotated", "roi_perspective_transform"])
def test_a_box_does_not_see_between_its_samples(backend, name, layout):
    sparse = {} if "perspective" in name else {"sampling_ratio": 1}
    call = example(name, size=(41, 41), upright=[[0, 0, 0, 40, 40]], output_size=2, **sparse)
    # Among the samples, then on a sampled row, then on a sampled column.
    for spot in (0.5, 0.5), (0.25, 0.5), (0.5, 0.25):
        spoiled = call.but(x=LAYOUTS[layout](planted(call.x, np.nan, slice(None), spot)))
        assert_close(spoiled.output(backend), output_of(call.expected()))


@both_orders
@for_each(EXACT)
def test_windows_see_exactly_their_own_cells(backend, name, layout):
    call = example(name)
    rng = np.random.default_rng(3)
    spots = rng.integers(0, call.x.size, 40)
    call.x.flat[spots] = rng.choice([np.nan, np.inf, -np.inf], len(spots))
    call.x[1, 0], call.x[1, 1] = -np.inf, 0.5
    call.map_x(LAYOUTS[layout]).check(backend)


@for_each(["prroi_pool", "roi_align", "multiscale_roi_align", "deformable_psroi_pool"])
def test_geometry_gradients_ignore_another_image(backend, name):
    call = example(name)
    grad_output, second = call.upstream(), call.boxes[:, 0] == 1
    spoiled = call.map_x(lambda x: planted(x, np.nan, slice(None), (0, 0), reach=99))
    grad_x, grad_geometry = spoiled.backward(backend, grad_output, wrt=call.wrt)
    want_x, want_geometry = call.expected_gradients(grad_output)
    assert_close(grad_x, want_x)
    assert_close(grad_geometry[second], want_geometry[second])


@both_orders
@for_each([*ROI_OPERATORS, *WINDOW_OPERATORS])
def test_a_nan_in_grad_output_stays_in_its_image_and_channel(backend, name, layout):
    call = example(name).map_x(LAYOUTS[layout])
    grad_output = call.upstream()
    want = call.expected_gradients(grad_output)[0]
    grad_output[call.boxes[:, 0] == 0 if name in ROI_OPERATORS else 0, 1] = np.nan
    got = call.backward(backend, grad_output)
    assert any(np.isnan(level).any() for level in leaves(got))
    groups = call.first_map.shape[1] // grad_output.shape[1]

    def elsewhere(gradient):
        return planted(gradient, 0, slice(groups, 2 * groups), (0, 0), reach=99)

    assert_close(each(elsewhere, got), each(elsewhere, want))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -1e10])
@for_each(["deformable_psroi_pool", "deformable_psroi_pool-mmcv"])
def test_a_wild_offset_drops_its_samples(backend, name, value):
    call = example(name)
    call.arguments["offsets"].flat[::5] = value
    call.check(backend)
