"""Runs a top-level function on XLA's own buffers, and on a GPU on XLA's stream.

This file holds our one experimental API of JAX, `buffer_callback`. The stable `pure_callback` would
copy every array through the host.
"""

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

_CPU = 1  # This is DLPack's code for the device.


def _on_gpu(context: Any, device: int) -> AbstractContextManager[Any]:
    from roikernels._cuda.cupy_runtime import on_external_stream

    return on_external_stream(context.stream, device)


def _copy(result: Any, target: Any) -> None:
    """Copy a result into a buffer. On a GPU our kernel does it, so that CuPy compiles none."""
    if isinstance(target, np.ndarray):
        target[...] = result
        return
    source, view = read_data(result, "result"), read_data(target, "buffer")
    assert isinstance(view, DeviceArray)
    cuda(view.runtime).copy(source, view)


def run_on_buffers(function: Callable[..., Any], context: Any, outputs: Any, arrays: Any) -> None:
    """Call `function` with the first output and the arrays, and put its results in the outputs."""
    kind, device = outputs[0].__dlpack_device__()
    with nullcontext() if kind == _CPU else _on_gpu(context, device):
        read = np.asarray if kind == _CPU else lambda buffer: native(read_foreign(buffer, "buffer"))
        targets, arrays = jax.tree.map(read, (outputs, arrays))
        results = jax.tree.leaves(function(targets[0], arrays))
        for target, result in zip(targets, results, strict=True):
            if result is not target and target.size:
                _copy(result, target)


def call(function: Callable[..., Any], results: list[Any], arrays: Any) -> list[Any]:
    """Add a call of `function` to the trace. Its results have the shapes and types of `results`."""
    describe: Any = jax.ShapeDtypeStruct
    types = [describe(a.shape, jax.dtypes.canonicalize_dtype(a.dtype)) for a in results]

    def callback(context: Any, outputs: Any, arrays: Any) -> None:
        run_on_buffers(function, context, outputs, arrays)

    return list(buffer_callback(callback, types, vmap_method="sequential")(arrays))
