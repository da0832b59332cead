"""Runs a top-level function on XLA's own buffers, and on a GPU on XLA's stream."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from roikernels._core.device import DeviceArray
from roikernels._inputs.arrays import native, read_data
from roikernels._inputs.dlpack import read_foreign
from roikernels._ops.backends import cuda

_CPU = 1  # as DLPack numbers devices


def _on_gpu(context: Any, device: int) -> AbstractContextManager[Any]:
    from roikernels._cuda.runtime.cupy_runtime import on_external_stream

    return on_external_stream(context.stream, device)


def _copy(result: Any, target: Any) -> None:
    """On a GPU with our own kernel, so that CuPy compiles none of its own."""
    if isinstance(target, np.ndarray):
        target[...] = result
        return
    source, view = read_data(result, "result"), read_data(target, "buffer")
    assert isinstance(view, DeviceArray)
    cuda(view.runtime).copy(source, view)


def run_on_buffers(function: Callable[..., Any], context: Any, outputs: Any, arrays: Any) -> None:
    """`function` takes the first output and the arrays. Its results are put in the outputs."""
    kind, device = outputs[0].__dlpack_device__()
    with nullcontext() if kind == _CPU else _on_gpu(context, device):
        read = np.asarray if kind == _CPU else lambda buffer: native(read_foreign(buffer, "buffer"))
        targets, arrays = jax.tree.map(read, (outputs, arrays))
        results = jax.tree.leaves(function(targets[0], arrays))
        for target, result in zip(targets, results, strict=True):
            if result is not target and target.size:
                _copy(result, target)


def call(function: Callable[..., Any], results: list[Any], arrays: Any) -> list[Any]:
    """Stage `run_on_buffers`. `results` have the shapes and types of what `function` returns."""
    describe: Any = jax.ShapeDtypeStruct
    types = [describe(a.shape, jax.dtypes.canonicalize_dtype(a.dtype)) for a in results]

    def callback(context: Any, outputs: Any, arrays: Any) -> None:
        run_on_buffers(function, context, outputs, arrays)

    return list(buffer_callback(callback, types, vmap_method="sequential")(arrays))
