"""Runs every operator on JAX arrays, under `jit`, `grad` and `vmap`.

Each function has the name and the arguments of its namesake in `roikernels`, without `out`. A box
whose image index is -1 is padding: its results are 0 and it has no gradient.

Examples
--------
>>> import jax, jax.numpy as jnp, roikernels.jax as rkj
>>> x = jnp.arange(16.0).reshape(1, 1, 4, 4)
>>> boxes = jnp.array([[0.0, 1, 1, 3, 3], [-1, 0, 0, 0, 0]])
>>> jax.jit(lambda x: rkj.roi_align(x, boxes, 1))(x).ravel().tolist()
[7.5, 0.0]
>>> jax.grad(lambda boxes: rkj.roi_align(x, boxes, 1).sum())(boxes).tolist()
[[0.0, 0.5, 2.0, 0.5, 2.0], [0.0, 0.0, 0.0, 0.0, 0.0]]
"""

import typing

from roikernels._ops.crops import Crops as Crops
from roikernels._ops.operators import RECORDS
from roikernels._ops.perspective import Rectified as Rectified
from roikernels.jax._functions import function_of, with_any_size

__all__ = ["Crops", "Rectified", *sorted(RECORDS)]

globals().update({name: function_of(operator) for name, operator in RECORDS.items()})
globals().update({name: with_any_size(globals()[name]) for name in ("nms", "nms_rotated")})

if typing.TYPE_CHECKING:

    def __getattr__(name: str) -> typing.Callable[..., typing.Any]: ...
