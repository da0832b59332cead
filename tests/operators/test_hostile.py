"""Whatever it is given, a call matches the reference or raises, and changes none of its inputs."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roikernels
from tests.cuda.seams import SMALL
from tests.emulator import emulate_cuda
from tests.reference.basics import geometry_type
from tests.reference.upright import choose_level

from .arrays import assert_close, assert_same_bits, channels_to_end, channels_to_front, each
from .calls import MAXIMA, output_of
from .examples import ENGINES, OPERATORS, ROI_OPERATORS, for_each
from .processes import run_python
from .strategies import bad_options, generators, layouts, one_of, roi_calls, window_calls

pytestmark = pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
SEAMS = SMALL | {"runtime": {"MAX_GRID": 3, "NARROW_OFFSETS": 0, "MULTIPROCESSORS": 2}}

# Nearly every example of such a test is a new kernel, so only a campaign runs many.
compiles_much = settings(max_examples=settings().max_examples // 3)


@contextmanager
def left_unchanged(*inputs):
    before = copy.deepcopy(inputs)
    yield
    assert_same_bits(inputs, before)


def classify_boxes(call):
    """Which boxes are faulty, and which have so many samples that only finiteness is promised."""
    real, arguments = geometry_type(call.first_map), call.arguments
    scales = [real(s) for s in arguments.get("spatial_scales", [arguments.get("spatial_scale")])]
    faulty, vast = np.ones(len(call.boxes), bool), np.zeros(len(call.boxes), bool)
    for k, (image, *numbers) in enumerate(call.boxes):
        with np.errstate(all="ignore"):
            box, level = np.array(numbers).astype(real), 0
            if arguments.get("levels") is not None:
                level = arguments["levels"][k]
            elif len(scales) > 1:
                level = choose_level(box, scales, arguments["canonical_size"])
            if image in range(len(call.first_map)) and level in range(len(scales)):
                scaled = (box[:4] if len(box) == 5 else box) * scales[int(level)]
                faulty[k] = not (np.isfinite(box).all() and (abs(scaled) <= 2**24).all())
                size = scaled[2:4] if len(box) == 5 else scaled[2:4] - scaled[:2]
                samples = arguments.get("sampling_ratio", arguments.get("sample_per_part", 1))
                vast[k] = samples <= 0 and size.max() > 2**20
    return faulty, vast & ~faulty


def results_in_any_axis_order(data, backend, call, grad_output):
    """Make the call with either `channel_axis`, and return the results channels-first."""
    grad_output = data.draw(layouts)(grad_output)
    with left_unchanged(call.x, call.arguments, grad_output):
        if data.draw(st.booleans(), label="channels first"):
            return call.results(backend, grad_output)
        last = call.map_x(channels_to_end).but(channel_axis=-1)
        result, (grad_x, *others) = last.results(backend, channels_to_end(grad_output))
    output = channels_to_front(output_of(result))
    if isinstance(result, tuple):
        output = result._replace(output=output, mask=channels_to_front(result.mask))
    return output, (each(channels_to_front, grad_x), *others)


def try_roi_call(data, backend, name, dtype):
    call = data.draw(roi_calls(name, dtype))
    faulty, vast = classify_boxes(call)
    exact = ~faulty & ~vast
    good = call.only_boxes(exact)
    want = good.expected()
    upstream = good.upstream(output_of(want).shape)
    grad_output = np.zeros((len(exact), *upstream.shape[1:]), upstream.dtype)
    grad_output[exact], grad_output[faulty] = upstream, 1

    if backend.is_gpu and data.draw(st.booleans(), label="boxes on the GPU"):
        given = [key for key in ("boxes", "levels") if call.arguments.get(key) is not None]
        call = call.but(**{key: backend.place_boxes(call.arguments[key]) for key in given})
    elif faulty.any():
        rows = "|".join(map(str, np.flatnonzero(faulty)))
        refusal = pytest.raises(ValueError, match=rf"(row |box |\[)({rows})\b")
        with left_unchanged(call.x, call.arguments), refusal:
            call.forward(backend)
        return

    result, (grad_x, *per_box) = results_in_any_axis_order(data, backend, call, grad_output)
    output = output_of(result)
    blank = 0 if output.dtype.kind == "u" else np.nan
    assert_close(output[faulty], np.full(output[faulty].shape, blank))
    assert np.isfinite(output[vast]).all()
    if isinstance(result, tuple):
        assert not result.mask[faulty].any()
        good.check_result(result._make(part[exact] for part in result), want, good.undecided())
    else:
        good.check_result(output[exact], want, good.undecided())
    assert not any(gradient[~exact].any() for gradient in per_box)
    gradients = [grad_x, *(gradient[exact] for gradient in per_box)]
    good.check_gradients(gradients, good.expected_gradients(upstream))


def try_window_call(data, backend, name, dtype):
    call = data.draw(window_calls(name, dtype))
    if not call.is_possible():
        with left_unchanged(call.x), pytest.raises(ValueError, match=r"\d"):
            call.forward(backend)
        return
    grad_output = call.upstream()
    result, gradients = results_in_any_axis_order(data, backend, call, grad_output)
    call.check_result(result, call.expected(), ignore=False)
    call.check_gradients(gradients, call.expected_gradients(grad_output))
    if name in MAXIMA:
        try_indices(data, backend, call, grad_output)


def try_indices(data, backend, call, grad_output):
    """A host index off the map raises. Any other wrong index spoils only its own plane."""
    indices = call.forward(backend, return_indices=True)[1]
    assert_close(indices, call.expected(return_indices=True)[1])
    if not indices.size:
        return
    cells = np.prod(call.x.shape[2:])
    wrong = data.draw(one_of([0, cells - 1, cells, -1, 2**31, 2**32, 2**63 - 1, -(2**63)]))
    at = tuple(data.draw(generators).integers(indices.shape))
    indices[at] = wrong
    with left_unchanged(indices, grad_output):
        if not backend.is_gpu and wrong not in range(cells):
            with pytest.raises(ValueError, match="indices"):
                call.backward(backend, grad_output, indices=indices)
            return
        gradient = call.backward(backend, grad_output, indices=data.draw(layouts)(indices))
    spoiled = np.zeros(gradient.shape, bool)
    spoiled[at[:2]] = True
    assert np.isfinite(gradient).all()
    assert_close(gradient, call.expected_gradients(grad_output)[0], ignore=spoiled)


def try_call(data, backend, name, dtype):
    (try_roi_call if name in ROI_OPERATORS else try_window_call)(data, backend, name, dtype)


@for_each(OPERATORS)
@given(data=st.data())
def test_float32(backend, name, data):
    try_call(data, backend, name, "float32")


@for_each([*ENGINES, "prroi_pool"])
@compiles_much
@given(data=st.data())
def test_other_types(backend, name, data):
    try_call(data, backend, name, data.draw(one_of(["float64", "float16", "uint8"])))


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@for_each(OPERATORS)
@compiles_much
@given(data=st.data())
def test_small_tiles_and_wide_offsets_in_either_order(backend, name, data):
    with emulate_cuda(reverse=data.draw(st.booleans(), label="reversed"), tuning=SEAMS):
        try_call(data, backend, name, "float32")


@for_each(OPERATORS)
@given(data=st.data())
def test_one_bad_option_among_hostile_arguments(name, data):
    calls = roi_calls if name in ROI_OPERATORS else window_calls
    call = data.draw(calls(name, "float32")).but(**data.draw(bad_options(name)))
    with left_unchanged(call.x, call.arguments), pytest.raises((ValueError, TypeError)):
        getattr(roikernels, name)(call.x, **call.arguments)


@pytest.mark.slow
def test_with_numba_checking_bounds(request, tmp_path):
    """Numba reads these settings once, and its cache does not record them."""
    profile = request.config.getoption("--hypothesis-profile") or "brief"
    selection = [f"{__file__}::test_float32", "-k", "numba", f"--hypothesis-profile={profile}"]
    variables = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    printed = run_python("-m", "pytest", "-q", "-m", "slow", *selection, seconds=1200, **variables)
    assert f"{len(OPERATORS)} passed" in printed
