"""This operator is multi-scale deformable attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from roikernels._core.device import Array, DType, Shape
from roikernels._core.points import PointGradients, PointsJob
from roikernels._core.types import mean_type, sum_type
from roikernels._inputs import arrays, options, points
from roikernels._ops.call import Call
from roikernels._ops.record import ArrayOperator
from roikernels._ops.replay import replayed


def _sample(random: Any) -> dict[str, Any]:
    return {
        "value": random.standard_normal((2, 26, 2, 8), np.float32),
        "shapes": [(4, 5), (2, 3)],
        "locations": 1.4 * random.random((2, 5, 2, 2, 3, 2), np.float32) - 0.2,
        "weights": random.random((2, 5, 2, 2, 3), np.float32),
    }


DEFORMABLE_ATTENTION = ArrayOperator(
    "deformable_attention",
    ("value", "shapes", "locations", "weights"),
    _sample,
    PointGradients._fields,
    is_linear=True,
)
RECORDS = (DEFORMABLE_ATTENTION,)


class _AttentionCall(Call):
    """This is one checked call. `anchor` gives its type and device: the value, or a gradient."""

    __slots__ = ("has_terms", "job", "locations", "shape", "weights")

    def __init__(
        self, anchor: Array, shape: Shape, shapes: Any, locations: Any, weights: Any, counts: Any
    ) -> None:
        Call.__init__(self, anchor, 1, False)
        points.check_value_shape(shape)
        self.locations = self.read(locations, "locations")
        self.weights = self.read(weights, "weights")
        levels = points.count_levels(shapes, shape[1], self.runtime)
        counts = points.points_of(shape, levels, self.locations, self.weights, counts)
        images, pixels, heads, channels = shape
        queries, real = self.weights.shape[1], sum_type(anchor.dtype)
        self.job = PointsJob(images, pixels, heads, channels, queries, counts, shapes, real)
        self.shape = images, queries, heads * channels
        self.has_terms = channels and 0 not in self.weights.shape

    def read(self, value: Any, name: str) -> Array:
        array = arrays.read_data(value, name)
        arrays.check_device(array, name, self.runtime, "value")
        return array

    def floating(self, array: Array) -> Array:
        """Return an array in C order and in a floating type, copied if need be."""
        return self.dense(array, mean_type(array.dtype), False)

    def result(self, shape: Shape, dtype: DType) -> Array:
        """Allocate a result, and zero it if no engine will run."""
        result = self.allocate(shape, mean_type(dtype))[0]
        if not self.has_terms:
            self.zero(result)
        return result


def deformable_attention(
    value: Any,
    shapes: Any,
    locations: Any,
    weights: Any,
    *,
    points_per_level: Sequence[int] | None = None,
    out: Any = None,
) -> Any:
    """Sum weighted bilinear samples of several levels, as Deformable DETR and RT-DETR do.

    A point at `(x, y)` samples its level at `(x * W - 0.5, y * H - 0.5)`, where pixels off the
    level count as 0. A NaN location or a non-finite weight makes that query's head non-finite.

    Parameters
    ----------
    value : array
        (N, S, M, D): M heads of D channels. The S pixels are the levels' rows, level after level.
    shapes : array or list
        (L, 2): each level's height and width, for at most 32 levels. On the GPU they are never
        read back, and wrong ones give NaN.
    locations : array
        (N, Q, M, L, P, 2): each point's x and y, with a level's outer edges at 0 and 1.
    weights : array
        (N, Q, M, L, P). They are used as they are, with no softmax.
    points_per_level : sequence of int, optional
        L counts, if the levels' differ. The axes L and P are then one axis of their sum.
    out : array, optional
        A dense array to write the result to.

    Returns
    -------
    array
        (N, Q, M * D), in the floating type of `value`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> value = np.arange(4.0).reshape(1, 4, 1, 1)  # one level of 2 x 2 pixels
    >>> locations = np.array([[0.5, 0.5], [0.75, 0.25]]).reshape(1, 1, 1, 1, 2, 2)
    >>> weights = np.array([1.0, 10.0]).reshape(1, 1, 1, 1, 2)
    >>> rk.deformable_attention(value, [(2, 2)], locations, weights)
    array([[[11.5]]])
    """
    counts = points.read_point_counts(points_per_level)
    return _forward(value, locations, weights, points.read_shapes(shapes), counts, out=out)


@replayed
def _forward(value: Any, locations: Any, weights: Any, shapes: Any, counts: Any, out: Any) -> Any:
    value = arrays.read_data(value, "value")
    call = _AttentionCall(value, value.shape, shapes, locations, weights, counts)
    given = value, call.locations, call.weights
    if out is None:
        result = target = call.result(call.shape, value.dtype)
    else:
        result, target = call.output(call.shape, mean_type(value.dtype), out, [*given, shapes])
        if not call.has_terms:
            call.zero(target)
    if call.has_terms:
        value, locations, weights = map(call.floating, given)
        call.backend.points().forward(call.job, value, locations, weights, target)
    if out is not None:
        call.deliver(result, target)
    return arrays.native(result)


def deformable_attention_backward(
    grad_output: Any,
    value: Any,
    shapes: Any,
    locations: Any,
    weights: Any,
    *,
    points_per_level: Sequence[int] | None = None,
    wrt: str | tuple[str, ...] = "value",
) -> Any:
    """Compute the gradients of `value`, `locations` and `weights` in `deformable_attention`.

    `grad_output` is the gradient of the result. `wrt` is one of those three names or a tuple of
    them, and each gradient has the shape and type of its input. For "value" alone, `value` may be
    just its shape. At a whole coordinate the derivative is the one to the right. The other
    parameters are those of `deformable_attention`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> value = np.arange(4.0).reshape(1, 4, 1, 1)
    >>> locations, weights = np.full((1, 1, 1, 1, 1, 2), 0.5), np.ones((1, 1, 1, 1, 1))
    >>> gradients = rk.deformable_attention_backward(
    ...     np.ones((1, 1, 1)), value, [(2, 2)], locations, weights,
    ...     wrt=("value", "locations", "weights"),
    ... )
    >>> [gradient.ravel().tolist() for gradient in gradients]
    [[0.25, 0.25, 0.25, 0.25], [2.0, 4.0], [1.5]]
    """
    shapes, counts = points.read_shapes(shapes), points.read_point_counts(points_per_level)
    return _backward(grad_output, locations, weights, value, shapes, counts, wrt)


@replayed
def _backward(
    grad_output: Any, locations: Any, weights: Any, value: Any, shapes: Any, counts: Any, wrt: Any
) -> Any:
    names = options.gradient_names(wrt, DEFORMABLE_ATTENTION.gradients)
    needs_value = "locations" in names or "weights" in names
    if not isinstance(value, tuple):
        anchor = value = arrays.read_data(value, "value")
        shape = value.shape
    elif needs_value:
        raise TypeError(f"value must be an array, not its shape: wrt={wrt!r} needs its values")
    else:
        anchor = arrays.read_data(grad_output, "grad_output")
        shape = tuple([options.extent(n, "the shape of value") for n in value])
    call = _AttentionCall(anchor, shape, shapes, locations, weights, counts)
    grad = call.read(grad_output, "grad_output")
    if grad.shape != call.shape:
        raise ValueError(f"grad_output must have shape {call.shape}, got {grad.shape}")
    layouts = {
        "value": (shape, anchor.dtype),
        "locations": (call.locations.shape, call.locations.dtype),
        "weights": (call.weights.shape, call.weights.dtype),
    }
    results = {name: call.result(*layouts[name]) for name in dict.fromkeys(names)}
    if call.has_terms and names:
        call.backend.points().backward(
            call.job,
            call.upstream(grad, anchor.dtype),
            call.floating(value) if needs_value else None,
            call.floating(call.locations),
            call.floating(call.weights),
            PointGradients(**results),
        )
    gradients = tuple([arrays.native(results[name]) for name in names])
    return gradients if isinstance(wrt, tuple) else gradients[0]
