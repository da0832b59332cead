"""Makes an operator's JAX function from its record."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

import roikernels
from roikernels._inputs import options
from roikernels._inputs.box_forms import is_set_of_boxes
from roikernels._ops.operators import RECORDS
from roikernels._ops.record import Record
from roikernels._ops.shape_only import SHAPE_ONLY
from roikernels.jax import _callbacks

Arrays = dict[str, Any]
Options = tuple[tuple[str, Any], ...]
_PADDING = -1


def function_of(operator: Record) -> Callable[..., Any]:
    """Return an operator's JAX function, which has its top-level signature without `out`."""
    original = inspect.signature(getattr(roikernels, operator.name))
    signature = original.replace(
        parameters=[p for p in original.parameters.values() if p.name != "out"]
    )
    names = operator.arrays
    # The values of these are checked at once, if they are known. Boxes may be padding, so an
    # operator that has boxes checks no value here.
    checked = [] if operator.box_kinds else [n for n in names[1:] if n not in operator.gradients]

    def function(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        passed = {name: given.pop(name) for name in names if name in given}
        arrays = {name: _read(operator, name, value) for name, value in passed.items()}
        known = {name: passed[name] for name in checked if _is_on_host(passed.get(name))}
        # Check before `jit`, which would let equal options of different types share one trace.
        _check(operator, {n: a for n, a in arrays.items() if n not in known}, given | known)
        return _run(operator.name, tuple([(n, _hashable(v, n)) for n, v in given.items()]), arrays)

    function.__name__ = function.__qualname__ = operator.name
    function.__module__, function.__signature__ = "roikernels.jax", signature  # type: ignore[attr-defined]
    gradients = " and ".join(f"`{name}`" for name in operator.gradients)
    ending = f"differentiable in {gradients}" if gradients else "with no gradient"
    function.__doc__ = f"Run `roikernels.{operator.name}` on JAX arrays, {ending}."
    return function


def _hashable(value: Any, name: str) -> Any:
    if isinstance(value, type):  # A scalar type has the methods of an array.
        return value
    value = options.listed(value, name)
    return tuple([_hashable(item, name) for item in value]) if options.is_sequence(value) else value


def _is_on_host(value: Any) -> bool:
    leaves = jax.tree.leaves(value)
    return bool(leaves) and not any(isinstance(leaf, jax.Array) for leaf in leaves)


def _outline(array: Any) -> Any:
    return SHAPE_ONLY.array(array.shape, np.dtype(array.dtype))


def _read(operator: Record, name: str, value: Any) -> Any:
    """Return a JAX array, or a list of them for a pyramid or for one set of boxes per image."""
    if value is None:
        return None
    if isinstance(value, (list, tuple)) and (name == "x" or name in operator.box_kinds):
        if name == "x" and not getattr(operator, "pyramid", False):
            raise TypeError(f"x must be an array, got {type(value).__name__}")
        kind = operator.box_kinds.get(name)
        if not kind or (value and is_set_of_boxes(_outline(jnp.asarray(value[0])), kind)):
            return [jnp.asarray(part) for part in value]
    return jnp.asarray(value)


def _check(operator: Record, arrays: Arrays, given: dict[str, Any]) -> Any:
    """Check a call, and return arrays without memory that have its results' shapes and types."""
    function = getattr(roikernels, operator.name)
    return function(**jax.tree.map(_outline, arrays), **given)


@partial(jax.jit, static_argnums=(0, 1))
def _run(name: str, given: Options, arrays: Arrays) -> Any:
    operator = RECORDS[name]
    outlines, structure = jax.tree.flatten(_check(operator, arrays, dict(given)))
    arrays, is_padding = _without_padding(operator, arrays)
    results = _differentiable(operator, dict(given), outlines)(arrays)
    if is_padding is not None:
        results = [_replace_rows(is_padding, a, jnp.zeros((), a.dtype)) for a in results]
    return jax.tree.unflatten(structure, results)


def _replace_rows(is_padding: Any, array: Any, other: Any) -> Any:
    return jnp.where(is_padding.reshape(-1, *[1] * (array.ndim - 1)), other, array)


def _without_padding(operator: Record, arrays: Arrays) -> tuple[Arrays, Any]:
    """Return the arrays with a valid box in place of each padding row, and a mask of those rows."""
    role = next((name for name in operator.box_kinds if arrays.get(name) is not None), None)
    if role is None or isinstance(arrays[role], list) or not arrays[role].size:
        return arrays, None
    kind, boxes, image = operator.box_kinds[role], arrays[role], arrays.get("image_index")
    unit = np.array(kind.unit)
    if image is None:
        if boxes.shape[1:] != (kind.numbers + 1,):
            return arrays, None
        image, unit = boxes[:, 0], np.append(0, unit)
    if not jnp.issubdtype(image.dtype, jnp.floating) and not jnp.issubdtype(
        image.dtype, jnp.signedinteger
    ):
        return arrays, None
    is_padding, others = image == _PADDING, {role: np.resize(unit, boxes.shape[1:])}
    replaced = {
        name: _replace_rows(is_padding, array, jnp.asarray(others.get(name, 0), array.dtype))
        for name, array in arrays.items()
        if name != operator.arrays[0] and array is not None
    }
    return {**arrays, **replaced}, is_padding


def _differentiable(operator: Record, given: dict[str, Any], outlines: list[Any]) -> Any:
    """Return the operator as a function of its arrays, with its backward as a custom VJP."""
    forward, first = getattr(roikernels, operator.name), operator.arrays[0]
    has_out = "out" in inspect.signature(forward).parameters
    backward_given = {name: value for name, value in given.items() if name != "return_indices"}

    def write(out: Any, arrays: Arrays) -> Any:
        is_usable = has_out and out.dtype == outlines[0].dtype
        return forward(**arrays, **given, **({"out": out} if is_usable else {}))

    @jax.custom_vjp
    def pool(arrays: Arrays) -> list[Any]:
        if not any(np.prod(outline.shape) for outline in outlines):  # XLA gives them no memory.
            return [jnp.zeros(a.shape, jax.dtypes.canonicalize_dtype(a.dtype)) for a in outlines]
        return _callbacks.call(write, outlines, arrays)

    def save(primals: Arrays) -> tuple[list[Any], Any]:
        arrays = jax.tree.map(lambda primal: primal.value, primals)
        wrt = [n for n, own in primals.items() if any(p.perturbed for p in jax.tree.leaves(own))]
        if wrt and not operator.gradients and outlines[0].dtype.kind not in "iu":
            raise NotImplementedError(
                f"{operator.name} has no gradient: pass {wrt[0]} through jax.lax.stop_gradient"
            )
        if wrt and (flag := getattr(operator, "gradient_flag", None)) and not given.get(flag):
            raise NotImplementedError(
                f"{operator.name} has no gradient without {flag}=True: set that, or pass {wrt[0]} "
                "through jax.lax.stop_gradient"
            )
        if "boxes" in wrt and operator.gradients and "boxes" not in operator.gradients:
            raise NotImplementedError(
                f"{operator.name} has no gradient for its boxes: pass them through "
                "jax.lax.stop_gradient, or use prroi_pool, roi_align or multiscale_roi_align"
            )
        # Shapes are static, so they can carry what is wanted to the backward pass. Keys cannot: JAX
        # keeps one structure of what is saved, which a later call would change.
        wanted = {name: jnp.zeros((0, int(name in wrt))) for name in operator.gradients}
        return pool(arrays), (arrays, wanted)

    def differentiate(saved: tuple[Arrays, Arrays], grads: list[Any]) -> tuple[Arrays]:
        (arrays, wanted), gradients = saved, dict.fromkeys(saved[0])
        wrt = tuple([name for name, mark in wanted.items() if mark.shape[-1]])
        if not wrt or isinstance(grads[0], SymbolicZero) or not grads[0].size:
            return (gradients,)
        inputs, shapes = dict(arrays), {}
        likes, structure = jax.tree.flatten(tuple([arrays[name] for name in wrt]))
        if wrt == (first,) and operator.is_linear:  # Then the features need not be kept.
            x = inputs.pop(first)
            shapes[first] = [level.shape for level in x] if isinstance(x, list) else x.shape
        backward = getattr(roikernels, f"{operator.name}_backward")

        def gradients_of(_: Any, pair: tuple[Any, Arrays]) -> Any:
            return backward(pair[0], **pair[1], **shapes, **backward_given, wrt=wrt)

        results = _callbacks.call(gradients_of, likes, (grads[0], inputs))
        return (gradients | dict(zip(wrt, jax.tree.unflatten(structure, results), strict=True)),)

    pool.defvjp(save, differentiate, symbolic_zeros=True)
    return pool


def _narrowed(column: Any) -> Any:
    """Replace NumPy's 64-bit integers by their ranks, since JAX would cut them to 32 bits."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu" and column.itemsize == 8:
        return np.unique(column, return_inverse=True)[1].reshape(column.shape)
    return column


def with_any_size(sized: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a suppression function so that it needs `size` only under `jit` or `vmap`."""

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
