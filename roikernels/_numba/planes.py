"""Position-sensitive pooling runs the separable engine on one bin's channels at a time.

    out[k, c, i, j] = the weighted taps of x[image[k], (c * PH + i) * PW + j]

`x` is (N, C * PH * PW, H, W) and `out` (K, C, PH, PW). A thread owns some channels of one bin.
Crops with enough channels are held with those innermost, so that one bin's are a vector.
"""

from roikernels._core.device import HostArray
from roikernels._geometry.crowding import Crowding
from roikernels._numba import separable
from roikernels._numba.boxes.slabs import VECTOR_CHANNELS
from roikernels._numba.copying import in_order, written_in_order
from roikernels._numba.separable import TapBatches


def _by_channels(grad: HostArray) -> HostArray:
    """Return the gradient with its channels innermost, if they are enough to fill a vector."""
    return in_order(grad, channels_last=True) if grad.shape[1] >= VECTOR_CHANNELS else grad


def forward(x: HostArray, batches: TapBatches, out: HostArray) -> None:
    if out.shape[1] < VECTOR_CHANNELS:
        return separable.forward(x, batches, out)
    with written_in_order(out, channels_last=True) as crops:
        separable.forward(x, batches, crops)


def backward(grad: HostArray, batches: TapBatches, grad_x: HostArray, crowding: Crowding) -> None:
    separable.backward(_by_channels(grad), batches, grad_x, crowding)


def box_gradient(grad: HostArray, x: HostArray, batches: TapBatches, out: HostArray) -> None:
    separable.box_gradient(_by_channels(grad), x, batches, out)
