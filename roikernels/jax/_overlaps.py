"""Suppression, whose result has a length that only its values tell."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _narrowed(column: Any) -> Any:
    """NumPy's 64-bit integers as their places in order, since JAX would cut them to 32 bits."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu" and column.itemsize == 8:
        return np.unique(column, return_inverse=True)[1].reshape(column.shape)
    return column


def with_any_size(sized: Callable[..., Any]) -> Callable[..., Any]:
    """From a function that needs `size`, one that does without it when nothing is tracing."""

    @wraps(sized)
    def function(boxes: Any, scores: Any, iou_threshold: float, **keywords: Any) -> Any:
        scores, keywords["groups"] = _narrowed(scores), _narrowed(keywords.get("groups"))
        boxes, scores = (jax.lax.stop_gradient(jnp.asarray(a)) for a in (boxes, scores))
        if keywords.get("size") is not None:
            return sized(boxes, scores, iou_threshold, **keywords)
        keywords["size"] = len(boxes) if boxes.ndim else 0
        padded = sized(boxes, scores, iou_threshold, **keywords)
        if isinstance(padded, jax.core.Tracer):
            raise TypeError(
                f"{sized.__name__} needs size under jit or vmap, where a result's shape cannot "
                "depend on values: pass size=n for n indices, cut short or padded with -1"
            )
        return padded[: np.count_nonzero(np.asarray(padded) >= 0)]

    function.__doc__ = f"{sized.__doc__} Under `jit` or `vmap` it needs `size`."
    return function
