"""The five forms in which boxes come, in host or GPU memory, and their gradients' forms."""

import numpy as np
import pytest

from .arrays import LAYOUTS, assert_close, assert_same_bits, each, named_type
from .calls import BOX_GRADIENTS
from .examples import ROI_OPERATORS, example, for_each

IMAGES = 4
FORMS = ["column", "image_index", "boxes_per_image", "list", "bare"]
every_form = pytest.mark.parametrize("form", FORMS)
every_memory = pytest.mark.parametrize("memory", ["array", "nested list", "device"])


def arranged(name, form):
    """A call whose boxes the form can express. Image 1 has none."""
    call = example(name, images=1 if form == "bare" else IMAGES)
    if form != "bare":
        image = [3, 0, 2, 2, 0, 3, 0, 2, 0]
        call.boxes[:, 0] = sorted(image) if form in ("boxes_per_image", "list") else image
    return call


def in_form(form, rows, values=None):
    """The arguments that pass `rows`, or lay `values` out as them."""
    image, values = rows[:, 0].astype(np.int64), rows if values is None else values
    numbers = values[:, 1:]
    return {
        "column": {"boxes": values},
        "image_index": {"boxes": numbers, "image_index": image},
        "boxes_per_image": {"boxes": numbers, "boxes_per_image": np.bincount(image, None, IMAGES)},
        "list": {"boxes": [numbers[image == n] for n in range(IMAGES)]},
        "bare": {"boxes": numbers},
    }[form]


def stored(backend, memory, arguments):
    store = {"array": np.copy, "nested list": np.ndarray.tolist, "device": backend.place_boxes}
    return {key: each(store[memory], value) for key, value in arguments.items()}


@every_memory
@every_form
@for_each(ROI_OPERATORS)
def test_every_form_gives_the_same_results(backend, name, form, memory):
    call = arranged(name, form)
    given = call.but(**stored(backend, memory, in_form(form, call.boxes)))
    grad_output = call.upstream()
    call.check_result(given.forward(backend), call.expected(), call.undecided())
    assert_close(given.backward(backend, grad_output), call.expected_gradients(grad_output)[0])


@pytest.mark.parametrize("memory", ["array", "device"])
@every_form
@for_each(BOX_GRADIENTS)
def test_box_gradient_has_the_form_of_the_boxes(backend, name, form, memory):
    call = arranged(name, form)
    given = call.but(**stored(backend, memory, in_form(form, call.boxes)))
    grad_output = call.upstream()
    want = in_form(form, call.boxes, call.expected_gradients(grad_output)[1])["boxes"]
    got = given.backward(backend, grad_output, wrt="boxes")
    assert type(got) is type(want)
    assert_close(got, want)
    if form == "column":
        assert not got[:, 0].any()


@every_memory
@pytest.mark.parametrize("form", FORMS[1:])
def test_quads_may_be_shaped_as_points(backend, form, memory):
    call = arranged("roi_perspective_transform", form)
    flat = in_form(form, call.boxes)
    points = flat | {"boxes": each(lambda quads: quads.reshape(-1, 4, 2), flat["boxes"])}
    got = call.forward(backend, **stored(backend, memory, points))
    call.check_result(got, call.expected(), call.undecided())


@for_each(["roi_align", "roi_align_rotated", "roi_perspective_transform"])
def test_a_list_of_single_boxes_is_plain_rows(backend, name):
    # As many rows as images, which a careless reading would take for one set per image.
    call = example(name, images=4, count=4)
    want = call.forward(backend)
    assert_same_bits(call.forward(backend, boxes=list(call.boxes)), want)
    rows = [box.reshape(4, 2) if box.size == 8 else box for box in call.boxes[:, 1:]]
    assert_same_bits(call.forward(backend, boxes=rows, image_index=call.boxes[:, 0]), want)


@pytest.mark.parametrize("memory", ["array", "device"])
@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "uint64"]
)
def test_boxes_and_indices_of_any_real_type(backend, dtype, memory):
    call = example("roi_align")
    call = call.but(boxes=abs(call.boxes).round())
    rows, want = call.boxes.astype(named_type(dtype)), call.expected()
    for arguments in {"boxes": rows}, {"boxes": rows[:, 1:], "image_index": rows[:, 0]}:
        assert_close(call.forward(backend, **stored(backend, memory, arguments)), want)


@pytest.mark.parametrize("layout", ["sliced", "reversed", "offset", "fortran", "read-only"])
@pytest.mark.parametrize("form", FORMS[:4])
def test_boxes_with_any_strides(backend, form, layout):
    call = arranged("roi_align", form)
    views = {key: each(LAYOUTS[layout], value) for key, value in in_form(form, call.boxes).items()}
    for arguments in views, stored(backend, "device", views):
        assert_close(call.forward(backend, **arguments), call.expected())


def test_byte_swapped_boxes(backend):
    call = example("roi_align")
    assert_close(call.forward(backend, boxes=call.boxes.astype(">f8")), call.expected())


@pytest.mark.parametrize("form", ["image_index", "boxes_per_image"])
def test_boxes_and_their_images_may_live_apart(backend, form):
    call = arranged("prroi_pool", form)
    arguments = in_form(form, call.boxes)
    for key, value in arguments.items():
        mixed = arguments | {key: backend.place_boxes(value)}
        assert_close(call.forward(backend, **mixed), call.expected())


def test_a_list_for_many_images(backend):
    call = example("prroi_pool", images=150, count=90, size=(9, 9))
    call = call.only_boxes(np.argsort(call.boxes[:, 0]))
    sets = [backend.place_boxes(call.boxes[call.boxes[:, 0] == n, 1:]) for n in range(150)]
    grad_output = call.upstream()
    output, (_, grad_sets) = call.but(boxes=sets).results(backend, grad_output)
    assert_close(output, call.expected())
    assert_close(np.concatenate(grad_sets), call.expected_gradients(grad_output)[1][:, 1:])
