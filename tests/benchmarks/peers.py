"""Which peers run beside each row, and how their results are held against ours."""

from dataclasses import replace
from importlib import import_module

import numpy as np

from tests.benchmarks import inference_peers, runtimes
from tests.benchmarks.cases import arrays_of
from tests.benchmarks.peer import Peer
from tests.benchmarks.rows import ARRAY_ROWS
from tests.benchmarks.workloads import as_list

# Relative to the largest value. Peers round float32 positions differently, on maps of noise.
TOLERANCE = {"float32": 1e-3, "float16": 4e-3}


def _as_roi_align(data):
    return replace(data.some_boxes(16), operator="roi_align")


def _in_torchvision_convention(data):
    """Its backward is not the gradient of its forward at the last row and column, so stay off."""
    data, scale = data.some_boxes(16), data.options["spatial_scale"]
    limit = np.tile(data.x.shape[:1:-1], 2) - np.array([4, 4, 3, 3])
    data.boxes[:, 1:] = np.minimum(data.boxes[:, 1:], limit / scale)
    return replace(data, options={**data.options, "convention": "torchvision"})


def _on_cpu(name, build, **options):
    return Peer(name, build, ("cpu",), **options)


_WINDOW = [
    Peer("pytorch", "pytorch"),
    _on_cpu("inductor", "inductor", compiles=True),
    *runtimes.peers(inference_peers.window),
]
_PEERS = {
    "psroi_pool": [
        Peer("torchvision", "ps_roi_pool", matching=_in_torchvision_convention),
        _on_cpu("openvino", inference_peers.openvino_psroi_pool),
    ],
    "deformable_psroi_pool": [_on_cpu("openvino", inference_peers.openvino_deformable)],
    "prroi_pool": [
        Peer("torchvision", "roi_align", matching=_as_roi_align),
        *runtimes.peers(inference_peers.roi_align, matching=_as_roi_align),
    ],
    "roi_perspective_transform": [Peer("grid_sample", "perspective_grid_sample")],
    "multiscale_roi_align": [
        Peer("torchvision", "multiscale_roi_align"),
        *runtimes.peers(inference_peers.multiscale_roi_align),
    ],
    "roi_align": [
        Peer("torchvision", "roi_align"),
        *runtimes.peers(inference_peers.roi_align),
    ],
    "roi_align_rotated": [Peer("grid_sample", "rotated_grid_sample")],
    "max_pool": _WINDOW,
    "avg_pool": _WINDOW,
    "adaptive_avg_pool": _WINDOW,
}
# It rounds its results to uint8, and before version 5 its positions to 1/32 of a pixel.
_OPENCV = _on_cpu("opencv", inference_peers.opencv, tolerance=1 / 32 + 1 / 255)


def peers_of(case, device):
    row = case.row
    if case.name in ARRAY_ROWS:
        peers = [peer for peer in row.peers if peer.uses_torch or case.direction == "forward"]
        return {peer.name: peer for peer in peers if device in peer.devices}
    peers = [*_PEERS[row.operator], *[_OPENCV] * (row.dtype == "uint8")]
    if case.direction == "backward":
        peers = [peer for peer in peers if peer.uses_torch and as_list(row.wrt) == ["x"]]
    return {peer.name: peer for peer in peers if device in peer.devices}


def widened(array):
    return array.astype(np.float32) if array.dtype == np.float16 else array


def assert_agree(got, want, tolerance):
    """Compare two results, of NumPy arrays or tensors, wherever `got` is."""
    torch = import_module("torch")  # threaded, and quick with float16
    errors, scales = [], []
    for a, b in zip(arrays_of(got), arrays_of(want), strict=True):
        a = torch.as_tensor(a).float()
        b = torch.as_tensor(b).to(a.device).float()
        assert a.shape == b.shape
        errors.append(float(torch.sub(a, b).abs_().max()))
        scales.append(float(b.max()))
    assert max(scales) > 0, "there is nothing to compare"
    assert all(np.less_equal(errors, np.multiply(tolerance, scales))), (
        f"off by {errors} in {scales}"
    )
