"""JAX and ONNX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import roikernels
import roikernels.jax as rkj
import roikernels.torch as rkt
from tests.overlaps.boxes import ROTATED, both_kinds, scores_of
from tests.overlaps.test_torch import Detector, Head, candidates

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@both_kinds
def test_jax(kind):
    (iou, nms), boxes, scores = kind.functions(rkj), kind.crowd(40), scores_of(40)
    groups = np.arange(40) % 2
    want = kind.true_nms(boxes, scores, 0.3, groups=groups)
    np.testing.assert_array_equal(nms(boxes, scores, 0.3, groups=groups), want)
    sized = jax.jit(jax.vmap(lambda b, s: nms(b, s, 0.3, groups=groups, size=40)))
    got = sized(jnp.stack([boxes, boxes]), jnp.stack([-scores, scores]))[1]
    np.testing.assert_array_equal(got, np.append(want, [-1] * 40)[:40])
    np.testing.assert_allclose(jax.jit(iou)(boxes, boxes), kind.true_iou(boxes, boxes), atol=1e-5)
    assert nms(boxes[:0], scores[:0], 0.3).shape == (0,)
    assert nms(boxes[:0], scores[:0], 0.3, size=2).tolist() == [-1, -1]

    gradient = jax.grad(lambda s: s[nms(boxes, s, 0.3, groups=groups)].sum())(scores)
    np.testing.assert_array_equal(np.flatnonzero(gradient), np.sort(want))
    with pytest.raises(TypeError, match=f"nms{kind.suffix} needs size under jit"):
        jax.jit(lambda b: nms(b, scores, 0.3))(boxes)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        jax.grad(lambda b: iou(b, boxes).sum())(boxes)


def exported(model, inputs, dynamo, folder):
    from tests.shipping import test_onnx

    shapes = [{0: torch.export.Dim("count")}] * len(inputs)
    return test_onnx.exported(model, inputs, [{0: "count"}] * len(inputs), shapes, dynamo, folder)


class Sized(torch.nn.Module):
    def forward(self, boxes, scores, groups):
        return rkt.nms(boxes, scores.double(), 0.3, groups=groups, size=25), rkt.box_iou(
            boxes, boxes
        )


@pytest.mark.parametrize("dynamo", [True, False], ids=["default", "traced"])
@pytest.mark.parametrize("model", [Head, Sized])
@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
def test_onnx(model, dynamo, tmp_path):
    operators, run = exported(model(), candidates(40), dynamo, tmp_path)
    assert "NonMaxSuppression" in operators
    for count in 40, 300, 1, 0:
        boxes, scores, groups = candidates(count)
        boxes[::7] = boxes[::7].roll(2, 1)  # which ONNX would flip back
        given = boxes, (scores * 9).round(), groups * 10**12 - 5
        with roikernels.cpu_backend("numpy"):
            want = model()(*given)
        torch.testing.assert_close(tuple(map(torch.from_numpy, run(*given))), want)


def test_onnx_has_rotated_overlaps_but_no_rotated_suppression(tmp_path):
    class Overlaps(torch.nn.Module):
        def forward(self, boxes):
            return rkt.box_iou_rotated(boxes, boxes.flip(0), clockwise=True)

    _, run = exported(Overlaps(), candidates(9, ROTATED)[:1], False, tmp_path)
    boxes = ROTATED.crowd(30)
    want = ROTATED.true_iou(boxes, boxes[::-1], clockwise=True)
    np.testing.assert_allclose(run(torch.from_numpy(boxes))[0], want, atol=1e-5)
    with pytest.raises(NotImplementedError, match="ONNX has no rotated suppression"):
        exported(Detector(ROTATED, None), candidates(9, ROTATED), False, tmp_path)
