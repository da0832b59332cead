"""Seeded random boxes, against the installed torchvision."""

import numpy as np
import pytest

from .arrays import LAYOUTS, assert_close
from .calls import Call
from .examples import channel_groups, features, for_each

PEERS = {
    "roi_align": "roi_align",
    "psroi_align": "ps_roi_align",
    "roi_pool": "roi_pool",
    "psroi_pool": "ps_roi_pool",
}
TRIALS = 20


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def ops():
    return pytest.importorskip("torchvision").ops


def random_boxes(rng, x, scale, count=12):
    """Many cross a border. A third lie on whole or half pixels, where ranges and rounding tie."""
    extent = np.array(x.shape[:1:-1])
    start = rng.uniform(-0.4, 1, (count, 2)) * extent
    start[0] = 0
    boxes = np.hstack([start, start + 0.6 + rng.uniform(0, 0.9, (count, 2)) * extent])
    boxes[::3] = np.round(boxes[::3] * 2) / 2
    return np.column_stack([rng.integers(0, len(x), count), boxes / scale]).astype(x.dtype)


def random_call(rng, name, dtype):
    # torchvision's float64 kernels see the same scale as ours only if it is exact in float32.
    scale = float(rng.choice([1, 0.25, 0.0625, 0.3 if dtype == "float32" else 0.5]))
    options = {"output_size": tuple(rng.integers(1, 6, 2).tolist()), "spatial_scale": scale}
    if "align" in name:
        options["sampling_ratio"] = int(rng.integers(-1, 4))
    if name == "roi_align":
        options["aligned"] = rng.random() < 0.5
    shape = (rng.integers(1, 4), 4 * channel_groups(name, options), *rng.integers(2, 20, 2))
    x = np.round(features(rng, shape, dtype) * 8)
    return Call(name, x, options | {"boxes": random_boxes(rng, x, scale)})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@for_each(PEERS)
def test_single_map_operators(backend, torch, ops, name, dtype):
    rng = np.random.default_rng(0)
    for trial in range(TRIALS):
        call = random_call(rng, name, dtype)
        x = torch.tensor(call.x, requires_grad=True)
        want = getattr(ops, PEERS[name])(x, **call.arguments | {"boxes": torch.tensor(call.boxes)})
        call = call.map_x(LAYOUTS["innermost" if trial % 2 and dtype == "float32" else "dense"])
        if name == "psroi_pool":
            # Its backward clips differently from its forward, so only the forward compares.
            assert_close(call.forward(backend, convention="torchvision"), want.detach().numpy())
            continue
        grad_output = call.upstream(tuple(want.shape))
        want.backward(torch.from_numpy(grad_output))
        assert_close(call.forward(backend), want.detach().numpy())
        assert_close(call.backward(backend, grad_output), x.grad.numpy())


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("canonical_size", [224, 56])
def test_multiscale_on_and_around_level_thresholds(
    backend, torch, ops, canonical_size, sampling_ratio
):
    rng = np.random.default_rng(0)
    side = 512 if canonical_size == 224 else 128
    x = [features(rng, (2, 4, side // step, side // step), "float32") for step in (4, 8, 16, 32)]
    roots = np.outer([0.25, 0.5, 1, 2, 4], [1, 0.999, 1.001]).ravel() * canonical_size
    sizes = np.concatenate([np.outer(roots, aspect) for aspect in ([1, 1], [2, 0.5], [0.25, 4])])
    sets = []
    for whole in True, False:
        start = rng.uniform(-0.1, 0.6, sizes.shape) * side
        start = np.round(start) if whole else np.round(start * 8) / 8
        sets.append(rng.permutation(np.hstack([start, start + sizes])).astype(np.float32))

    peer = ops.MultiScaleRoIAlign(list("abcd"), 3, sampling_ratio, canonical_scale=canonical_size)
    maps = [torch.tensor(level, requires_grad=True) for level in x]
    tensors = [torch.from_numpy(boxes) for boxes in sets]
    want = peer(dict(zip("abcd", maps, strict=True)), tensors, [(side, side)] * 2)

    options = {"sampling_ratio": sampling_ratio, "canonical_size": canonical_size, "aligned": False}
    options |= {"output_size": 3, "spatial_scales": [1 / 4, 1 / 8, 1 / 16, 1 / 32]}
    call = Call("multiscale_roi_align", x, options)
    grad_output = call.upstream(tuple(want.shape))
    want.backward(torch.from_numpy(grad_output))
    for boxes in sets, [backend.place_boxes(boxes) for boxes in sets]:
        assert_close(call.forward(backend, boxes=boxes), want.detach().numpy())
        gradients = call.backward(backend, grad_output, boxes=boxes)
        assert_close(gradients, [level.grad.numpy() for level in maps])


def test_rotated_boxes_at_no_angle_are_upright(backend, torch, ops):
    rng = np.random.default_rng(0)
    for _ in range(TRIALS):
        call = random_call(rng, "roi_align", "float64").but(aligned=True)
        call.boxes[:, 1:] += rng.uniform(0.01, 0.02, (len(call.boxes), 4))  # Off every range limit.
        image, start, end = np.split(call.boxes, [1, 3], axis=1)
        boxes = np.hstack([image, (start + end) / 2, end - start, 0 * image])
        tensors = {"input": torch.tensor(call.x), "boxes": torch.tensor(call.boxes)}
        want = ops.roi_align(**call.arguments | tensors)
        rotated = Call("roi_align_rotated", call.x, call.arguments | {"boxes": boxes})
        assert_close(rotated.forward(backend), want.numpy())
