"""No images, channels or boxes give empty results and zero gradients. So small a map works too."""

import numpy as np
import pytest

from .arrays import leaves
from .examples import OPERATORS, ROI_OPERATORS, VARIANTS, example, for_each


@for_each(ROI_OPERATORS)
def test_no_boxes(backend, name):
    example(name, count=0).check(backend)


@for_each(OPERATORS)
def test_no_images(backend, name):
    example(name, images=0, count=0).check(backend)


@for_each(OPERATORS)
def test_no_channels(backend, name):
    """A quad still has its mask, matrix and width."""
    example(name, channels=0).check(backend)


@for_each(ROI_OPERATORS)
def test_no_boxes_in_every_form(backend, name):
    call = example(name, count=0)
    none, grad_output = call.boxes[:, 1:], call.upstream()
    for form in (
        {"boxes": []},
        {"boxes": [[], []]},
        {"boxes": [none, none]},
        {"boxes": none, "image_index": []},
        {"boxes": none, "boxes_per_image": [0, 0]},
        {"boxes": backend.place_boxes(call.boxes)},
        {"boxes": [backend.place_boxes(none)] * 2},
    ):
        assert call.output(backend, **form).shape == grad_output.shape
        gradients = leaves(call.backward(backend, grad_output, **form))
        assert [g.shape for g in gradients] == [x.shape for x in leaves(call.x)]
        assert not any(gradient.any() for gradient in gradients)


@for_each(["max_pool", "adaptive_max_pool"])
def test_indices_of_no_images(backend, name):
    call = example(name, images=0)
    output, indices = call.forward(backend, return_indices=True)
    assert (indices.shape, indices.dtype) == (output.shape, np.int64)
    assert call.backward(backend, output, indices=indices).shape == call.x.shape


@pytest.mark.parametrize("size", [(0, 5), (5, 0)])
@for_each(OPERATORS)
def test_an_empty_spatial_axis_is_refused(backend, name, size):
    call = example(name).map_x(lambda x: x[..., : size[0], : size[1]])
    with pytest.raises(ValueError, match=r"(?s)\bx\b.*\b0\b"):
        call.forward(backend)


@pytest.mark.parametrize("size", [(1, 1), (1, 6), (6, 1)])
@for_each([name for name in VARIANTS if name not in ("max_pool-dilated", "avg_pool-inclusive")])
def test_maps_one_pixel_thin(backend, name, size):
    example(name, size=size).check(backend)
