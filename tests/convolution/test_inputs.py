"""Deformable convolution refuses a bad call with a message that names the cause."""

from types import SimpleNamespace

import numpy as np
import pytest

import roikernels as rk
from roikernels._cuda import compiler
from tests.convolution.cases import example

CASE = example()
X, OFFSETS, WEIGHT, BIAS, MASK = CASE.arrays.values()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"x must have the axes \(N, C, H, W\)"),
        ({"x": X[:, :, :0]}, ValueError, "some pixels"),
        ({"x": X.tolist()}, TypeError, "x must be a NumPy"),
        ({"x": X[:, :5]}, ValueError, "groups divides O and the 5 channels"),
        ({"x": np.broadcast_to(X[..., :1, :1], (2, 6, 2**16, 2**16))}, ValueError, r"2\*\*30"),
        ({"weight": WEIGHT[:3, :3]}, ValueError, "groups divides O"),
        ({"weight": WEIGHT[..., 0]}, ValueError, "weight must have the axes"),
        ({"weight": WEIGHT[..., :0]}, ValueError, "weight must have the axes"),
        ({"weight": WEIGHT.astype(complex)}, TypeError, "weight must be float16"),
        ({"weight": OFFSETS, "offsets": WEIGHT}, ValueError, "arguments are x, offsets, weight"),
        ({"offsets": None}, TypeError, "offsets must be a NumPy"),
        ({"offsets": OFFSETS[..., 1:]}, ValueError, r"\(2, G \* 12, 3, 9\)"),
        ({"offsets": OFFSETS[:, :0]}, ValueError, "offsets must have shape"),
        ({"offsets": OFFSETS.repeat(2, 1)}, ValueError, "G divides the 6 channels"),
        ({"offsets": OFFSETS[:, :18], "mask": None}, ValueError, "split it off"),
        ({"mask": MASK[:, :6]}, ValueError, r"mask must have shape \(2, 12, 3, 9\)"),
        ({"bias": MASK}, ValueError, r"bias must have shape \(4,\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": "same"}, TypeError, "padding must be an integer"),
        ({"dilation": (1, 2, 3)}, ValueError, "dilation must be an integer or 2"),
        ({"dilation": 4}, ValueError, r"spans \(9, 5\) pixels of \(7, 11\)"),
    ],
)
def test_bad_arguments(changes, error, message):
    given = CASE.arrays | CASE.options | changes
    with pytest.raises(error, match=message):
        rk.deformable_conv2d(**given)
    with pytest.raises(error, match=message):
        rk.deformable_conv2d_backward(CASE.grad, **given)


def test_bad_gradients_and_out():
    given = {"x": X, "offsets": OFFSETS, "weight": WEIGHT, **CASE.options}
    with pytest.raises(ValueError, match="grad_output must have shape"):
        rk.deformable_conv2d_backward(CASE.grad[:1], **given)
    with pytest.raises(ValueError, match="no mask was given"):
        rk.deformable_conv2d_backward(CASE.grad, **given, wrt=("x", "mask"))
    with pytest.raises(ValueError, match="must not overlap"):
        rk.deformable_conv2d(
            **given, out=OFFSETS.ravel()[: CASE.grad.size].reshape(CASE.grad.shape)
        )


def test_a_missing_cublas_is_named(monkeypatch):
    class Cuda:
        @property
        def cublas(self):
            raise ImportError("libcublas.so.13: cannot open shared object file")

    monkeypatch.setattr(compiler, "load_cupy", lambda: SimpleNamespace(cuda=Cuda()))
    with pytest.raises(RuntimeError, match=r"cuBLAS.*pip install 'roikernels\[cuda12\]'"):
        compiler.require_cublas.__wrapped__()
