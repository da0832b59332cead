"""Deformable convolution, tap by tap. Positions are found in the geometry's type."""

import math

import numpy as np


def _taps(x, offsets, weight, stride, padding, dilation):
    """Each sample's indices, and each of its pixels with its weight and that weight's slopes."""
    real = np.float64 if np.result_type(x.dtype, np.float32) == np.float64 else np.float32
    stride, padding, dilation = (
        np.broadcast_to(n, 2).tolist() for n in (stride, padding, dilation)
    )
    kernel = weight.shape[2:]
    heads = offsets.shape[1] // (2 * math.prod(kernel))
    each = x.shape[1] // heads
    for n, g, i, j, v, u in np.ndindex(len(x), heads, *kernel, *offsets.shape[2:]):
        plane, own = (g * kernel[0] + i) * kernel[1] + j, slice(g * each, (g + 1) * each)
        y, across = (
            float(
                real(a * stride[k] - padding[k] + b * dilation[k])
                + real(offsets[n, 2 * plane + k, v, u])
            )
            for k, (a, b) in enumerate([(v, i), (u, j)])
        )
        if not (-1 <= y < x.shape[2] and -1 <= across < x.shape[3]):
            continue
        for row, sign_y in (math.floor(y), -1), (math.floor(y) + 1, 1):
            for column, sign_x in (math.floor(across), -1), (math.floor(across) + 1, 1):
                if 0 <= row < x.shape[2] and 0 <= column < x.shape[3]:
                    along_y, along_x = 1 - abs(y - row), 1 - abs(across - column)
                    indices = (n, own, i, j, v, u), (n, plane, v, u), (n, own, row, column)
                    yield (
                        *indices,
                        along_y * along_x,
                        np.array([sign_y * along_x, sign_x * along_y]),
                    )


def _columns(x, offsets, weight, mask, *steps):
    """The masked samples, as (N, C, KH, KW, OH, OW)."""
    columns = np.zeros((*x.shape[:2], *weight.shape[2:], *offsets.shape[2:]))
    for sample, plane, pixel, share, _ in _taps(x, offsets, weight, *steps):
        columns[sample] += (
            share * (1 if mask is None else float(mask[plane])) * x[pixel].astype(float)
        )
    return columns


def _by_group(array, groups, axis=1):
    return np.stack(np.split(array.astype(float), groups, axis))


def deformable_conv2d(x, offsets, weight, bias=None, *, mask=None, stride=1, padding=0, dilation=1):
    groups = x.shape[1] // weight.shape[1]
    columns = _by_group(_columns(x, offsets, weight, mask, stride, padding, dilation), groups)
    out = np.concatenate(
        np.einsum("gncijvu,gocij->gnovu", columns, _by_group(weight, groups, 0)), 1
    )
    return out if bias is None else out + bias.astype(float)[:, None, None]


def deformable_conv2d_backward(
    grad_output,
    x,
    offsets,
    weight,
    bias=None,
    *,
    mask=None,
    stride=1,
    padding=0,
    dilation=1,
    wrt="x",
):
    groups, steps = x.shape[1] // weight.shape[1], (stride, padding, dilation)
    grad, columns = _by_group(grad_output, groups), _columns(x, offsets, weight, mask, *steps)
    of_columns = np.concatenate(
        np.einsum("gnovu,gocij->gncijvu", grad, _by_group(weight, groups, 0)), 1
    )
    gradients = {
        "x": np.zeros(x.shape),
        "offsets": np.zeros(offsets.shape),
        "weight": np.concatenate(
            np.einsum("gnovu,gncijvu->gocij", grad, _by_group(columns, groups))
        ),
        "bias": grad_output.astype(float).sum((0, 2, 3)),
        "mask": np.zeros(offsets[:, ::2].shape),
    }
    for sample, (n, plane, v, u), pixel, share, slopes in _taps(x, offsets, weight, *steps):
        factor = 1 if mask is None else float(mask[n, plane, v, u])
        dot = of_columns[sample] @ x[pixel].astype(float)
        gradients["x"][pixel] += factor * share * of_columns[sample]
        gradients["offsets"][n, 2 * plane : 2 * plane + 2, v, u] += factor * slopes * dot
        gradients["mask"][n, plane, v, u] += share * dot
    return tuple(gradients[name] for name in wrt) if isinstance(wrt, tuple) else gradients[wrt]
