"""Wrong shapes, types and options are refused by name, and the inputs are left as they were."""

import copy
import re

import numpy as np
import pytest

import roikernels

from .arrays import assert_same_bits
from .bad_options import BAD_OPTIONS, SLIDING
from .calls import on_cpu
from .examples import OPERATORS, ROI_OPERATORS, example, for_each


def assert_refused(backend, call, *words, grad_output=None):
    """Both directions raise, with every one of `words` in the message."""
    grad_output = example(call.name).upstream() if grad_output is None else grad_output
    before = copy.deepcopy([call.x, call.arguments])
    for attempt in lambda: call.forward(backend), lambda: call.backward(backend, grad_output):
        with pytest.raises((ValueError, TypeError)) as refusal:
            attempt()
        for word in words:
            assert re.search(rf"(?<![a-z_]){re.escape(str(word))}", str(refusal.value))
    assert_same_bits([call.x, call.arguments], before)


@pytest.mark.parametrize(
    ("option", "names", "values"), BAD_OPTIONS, ids=[row[0] for row in BAD_OPTIONS]
)
def test_bad_options(backend, option, names, values):
    for name in names:
        call = example(name)
        grad_output = call.upstream()
        for value in values:
            received = [] if isinstance(value, tuple) else [value]
            bad = call.but(**{option: value})
            assert_refused(backend, bad, option, *received, grad_output=grad_output)


def test_an_option_equal_to_a_good_one_is_still_checked(backend):
    """3.0 == 3, so a cache of checked options must not let it through."""
    for name, option in ("max_pool", "kernel_size"), ("roi_align", "output_size"):
        call = example(name, **{option: 3})
        call.forward(backend)
        with pytest.raises((ValueError, TypeError), match=option):
            call.forward(backend, **{option: 3.0})


@for_each(["roi_align", "max_pool", "adaptive_avg_pool"])
def test_options_may_be_numpy_values_or_lists(backend, name):
    option = "kernel_size" if name == "max_pool" else "output_size"
    call = example(name, **{option: (3, 3)})
    for value in 3, np.int32(3), [3, 3], np.array([3, 3]), (np.uint8(3), np.int64(3)):
        assert_same_bits(call.forward(backend, **{option: value}), call.forward(backend))


@for_each(OPERATORS)
def test_wrong_rank_of_x(backend, name):
    call = example(name)
    assert_refused(backend, call.map_x(lambda x: x[0, 0]), "x", (11, 13))
    assert_refused(backend, call.map_x(lambda x: x[None, None]), "x", "(1, 1, 2, ")


@on_cpu
@pytest.mark.parametrize("dtype", ["complex64", "object", "<U4", "timedelta64[s]"])
def test_types_that_are_not_real_numbers(backend, dtype):
    call = example("deformable_psroi_pool")
    unreal = {"x": call.x, "boxes": call.boxes, "offsets": call.arguments["offsets"]}
    for argument, value in unreal.items():
        with pytest.raises(TypeError, match=rf"(?s)\b{argument}\b.*{re.escape(dtype)}"):
            call.but(**{argument: value.astype(int).astype(dtype)}).forward(backend)
    with pytest.raises(TypeError, match="grad_output"):
        call.backward(backend, call.upstream().astype(int).astype(dtype))


@for_each(["psroi_pool", "psroi_align", "prroi_pool-sensitive", "deformable_psroi_pool"])
def test_channels_that_do_not_divide(backend, name):
    assert_refused(backend, example(name).map_x(lambda x: x[:, :23]), "channel", 23)


@for_each(ROI_OPERATORS)
def test_wrong_shape_of_boxes(backend, name):
    call = example(name)
    rows = call.boxes
    for boxes in rows[:, 2:], np.hstack([rows, rows[:, :1]]), rows[None, None], rows[0]:
        assert_refused(backend, call.but(boxes=boxes), "boxes", boxes.shape)
        assert_refused(backend, call.but(boxes=backend.place_boxes(boxes)), "boxes", boxes.shape)
    for boxes in None, 3, "boxes", [rows[0].tolist(), rows[1, 2:].tolist()]:
        assert_refused(backend, call.but(boxes=boxes), "boxes")


@for_each(ROI_OPERATORS)
def test_boxes_that_do_not_say_their_images_once(backend, name):
    call = example(name)
    bare, image, counts = call.boxes[:, 1:], call.boxes[:, 0].astype(int), np.array([4, 5])
    sets = [bare[:4], bare[4:]]
    for arguments, words in [
        ({"boxes": bare}, ["image_index", "boxes_per_image"]),
        ({"image_index": image}, ["image_index"]),
        ({"boxes_per_image": counts}, ["boxes_per_image"]),
        ({"boxes": sets, "image_index": image}, ["image_index"]),
        ({"boxes": sets, "boxes_per_image": counts}, ["boxes_per_image"]),
        ({"boxes": [call.boxes[:4], call.boxes[4:]]}, ["boxes"]),
        ({"boxes": bare, "image_index": image, "boxes_per_image": counts}, ["image_index"]),
        ({"boxes": [*sets, bare[:0]]}, ["boxes", 2, 3]),
        ({"boxes": bare, "image_index": image[:8]}, ["image_index", 8, 9]),
        ({"boxes": bare, "image_index": image[:, None]}, ["image_index", (9, 1)]),
        ({"boxes": bare, "boxes_per_image": [4, 4, 1]}, ["boxes_per_image", 2, 3]),
    ]:
        assert_refused(backend, call.but(**arguments), *words)


@pytest.mark.parametrize(
    "shape", [(8, 4, 2, 2), (9, 3, 2, 2), (9, 6, 2, 2), (9, 0, 2, 2), (9, 4, 0, 2), (9, 4, 2)]
)
def test_wrong_shape_of_offsets(backend, shape):
    call = example("deformable_psroi_pool", offsets=np.zeros(shape, np.float32))
    assert_refused(backend, call, "offsets")


def test_levels_that_do_not_match(backend):
    call = example("multiscale_roi_align")
    first, second, third = call.x
    for changes, words in [
        ({"spatial_scales": [0.5, 0.25]}, ["spatial_scales", 2, 3]),
        ({"spatial_scales": [0.5, 0, 0.125]}, ["spatial_scales", 0]),
        ({"spatial_scales": [0.5, np.nan, 0.125]}, ["spatial_scales", "nan"]),
        ({"spatial_scales": 0.5}, ["spatial_scales"]),
        ({"x": [], "spatial_scales": []}, ["x"]),
        ({"x": first}, ["x"]),
        ({"x": [first, second[:1], third]}, ["x"]),
        ({"x": [first, second, third[:, :3]]}, ["x"]),
        ({"x": [first, second.astype(np.float64), third]}, ["x", "float64"]),
        ({"levels": np.zeros(8, int)}, ["levels", 8, 9]),
    ]:
        assert_refused(backend, call.but(**changes), *words)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"kernel_size": 12, "padding": 0}, [11, 12]),
        ({"kernel_size": 3, "dilation": 7, "padding": 0}, [11, 15]),
        ({"kernel_size": 3, "padding": 3}, [3]),
        ({"kernel_size": 2, "stride": 1, "padding": ((0, 2), (0, 0))}, [2]),
        # The first and last windows touch the input, but one between them steps over it.
        ({"kernel_size": (2, 1), "stride": 1, "dilation": 12, "padding": (12, 0)}, [11, 12]),
    ],
)
@for_each(SLIDING)
def test_impossible_windows(backend, name, options, sizes):
    assert_refused(backend, example(name, **options), *sizes)


@for_each(OPERATORS)
def test_wrong_shape_of_grad_output(backend, name):
    call = example(name)
    good = call.upstream()
    for bad in good[:1], good[..., :1], good[0]:
        with pytest.raises(ValueError, match="grad_output") as refusal:
            call.backward(backend, bad)
        assert str(bad.shape) in str(refusal.value)


def test_wrong_shape_of_grad_grad_input(backend):
    x = example("avg_pool").x
    with pytest.raises(ValueError, match="grad_grad_input"):
        backend.call(roikernels.avg_pool_double_backward, x[..., :5], x, 2)


@for_each(["max_pool", "adaptive_max_pool"])
def test_wrong_shape_or_type_of_indices(backend, name):
    call = example(name)
    indices = call.expected(return_indices=True)[1]
    for bad in indices[:1], indices + 0.5:
        with pytest.raises((ValueError, TypeError), match="indices"):
            call.backward(backend, call.upstream(), indices=bad)


@on_cpu
@pytest.mark.parametrize("index", [-1, 11 * 13, 2**40])
@for_each(["max_pool", "adaptive_max_pool"])
def test_host_indices_out_of_range(backend, name, index):
    call = example(name)
    indices = call.expected(return_indices=True)[1]
    indices[1, 2, 0, 1] = index
    with pytest.raises(ValueError, match=rf"(?s)indices.*{index}"):
        call.backward(backend, call.upstream(), indices=indices)


@pytest.mark.parametrize("shape", [(2, 4, -11, 13), (2, 4, 11.5, 13), (2, 4, 0, 13), ()])
def test_a_stand_in_that_is_no_shape(backend, shape):
    call = example("roi_align")
    with pytest.raises((ValueError, TypeError), match=r"\bx\b"):
        call.but(x=shape).backward(backend, call.upstream())


def test_bad_settings():
    with (
        pytest.raises(ValueError, match=r"(?s)numba.*gpu|gpu.*numba"),
        roikernels.cpu_backend("gpu"),
    ):
        example("max_pool")
    for count in 0, -1, 1.5:
        with pytest.raises((ValueError, TypeError), match=str(count)):
            roikernels.set_num_threads(count)
