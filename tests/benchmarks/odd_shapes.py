"""Seeded calls of many shapes, types and views, each beside the peers that can run it.

A family draws one call. Its features are arrays with the axes (N, C, *spatial) and any strides.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torchvision
from torch.nn import functional

import roikernels as rk
from tests.benchmarks import inference_peers, runtimes, torch_peers
from tests.benchmarks.boxes import Boxes
from tests.benchmarks.homographies import output_corners, rotated_matrices
from tests.benchmarks.odd_rows import batch_of, between, pick
from tests.benchmarks.rows import attention, convolution, crops, overlaps
from tests.benchmarks.workloads import LAYOUTS, Data, noise

VIEWS = {
    "": lambda x: x,
    "sliced": lambda x: x[..., 1:-1, 1:-1],
    "transposed": lambda x: x.swapaxes(-1, -2),
    "channels reversed": lambda x: x[:, ::-1],
}
_WORTH_COMPILING = 1e6  # Smaller inputs take less time than the checks of `torch.compile`.
_PHOTOS = [(480, 640), (720, 1280), (1080, 1920), (2160, 3840)]


class Contest(NamedTuple):
    title: str
    ours: Callable
    peers: dict
    tolerance: float = 2e-3  # of the largest value
    compared: tuple = (...,)


def features(shape, dtype, layout, view=""):
    """The array, and its description."""
    values = noise(shape, "uint8" if "int" in dtype else dtype, layout).astype(dtype, copy=False)
    x = VIEWS[view](values)
    return x, " ".join(filter(None, [str(x.shape), dtype, layout.upper(), view]))


def _is_dense(x):
    return x.flags.c_contiguous or np.moveaxis(x, 1, -1).flags.c_contiguous


def _in_runtimes(build, data):
    return {peer.name: peer.call(data, "forward") for peer in runtimes.peers(build)}


def window_contest(name, x, described, backward=False, **options):
    peer = getattr(functional, f"{name}{x.ndim - 2}d")
    extra = {"count_include_pad": False} if name == "avg_pool" else {}
    tensor, title = torch.from_numpy(x), f"{name} {list(options.values())} of {described}"
    if not backward:
        data = Data(name, x, None, options)
        peers = {"pytorch": partial(peer, tensor, **options, **extra)}
        if x.dtype == np.float32 and _is_dense(x) and options.get("output_size", 1) == 1:
            peers |= _in_runtimes(inference_peers.window, data)
            if x.size > _WORTH_COMPILING and options.get("kernel_size", 1) < 10:
                peers["inductor"] = torch_peers.inductor(data.map(torch.from_numpy))
        return Contest(title, data.call("forward"), peers)
    output = peer(tensor.requires_grad_(), **options, **extra)
    grad = torch.ones_like(output)
    if "max" in name:
        options["indices"] = getattr(rk, name)(x, **options, return_indices=True)[1]
    ours = partial(getattr(rk, f"{name}_backward"), grad.numpy(), x, **options)
    theirs = partial(torch.autograd.grad, output, tensor, grad, retain_graph=True)
    return Contest(f"backward of {title}", ours, {"pytorch": theirs})


def _sliding(rng, shape, dtype="float32", view="", backward=False):
    sizes = [(2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 2, 0), (5, 1, 2), (5, 3, 0), (4, 4, 0), (9, 1, 4)]
    kernel, stride, padding = pick(
        rng, *[s for s in sizes if s[0] <= min(shape[2:]) - 2 * bool(view)]
    )
    x, described = features(shape, dtype, pick(rng, *LAYOUTS), view)
    options = {"kernel_size": kernel, "stride": stride, "padding": padding}
    return window_contest(pick(rng, "max_pool", "avg_pool"), x, described, backward, **options)


def _sides(rng, low=4, high=160):
    height = between(rng, low, high)
    return height, max(round(height * rng.uniform(0.7, 1.6)), low)


def feature_windows(rng):
    dtype = pick(rng, "float32", "float32", "float32", "float16", "float64")
    view = pick(rng, "", "", "", "", "sliced", "transposed")
    return _sliding(rng, batch_of(rng, _sides(rng), 1e3, 4e6), dtype, view)


def window_gradients(rng):
    if rng.integers(4):
        return _sliding(rng, batch_of(rng, _sides(rng), 1e3, 2e6), backward=True)
    return adaptive_windows(rng, backward=True)


def volume_windows(rng):
    return _sliding(rng, batch_of(rng, (between(rng, 4, 16), *_sides(rng, 6, 48)), 1e4, 2e6))


def signal_windows(rng):
    x, described = features(batch_of(rng, [between(rng, 512, 1e5)], 1e3, 2e6), "float32", "nchw")
    kernel = pick(rng, 2, 3, 4, 5, 10, 25, 101, 401)
    stride = pick(rng, kernel, kernel, max(kernel // 2, 1), 1 if x.size < 3e5 else kernel)
    name = pick(rng, "max_pool", "avg_pool")
    return window_contest(name, x, described, kernel_size=kernel, stride=stride)


def adaptive_windows(rng, backward=False):
    size = pick(rng, 1, 1, 1, 2, 3, 6, 7, 14)
    view = "" if backward else pick(rng, "", "", "", "sliced", "transposed")
    shape = batch_of(rng, _sides(rng, max(size, 2) + 2 * bool(view), 80), 1e3, 4e6)
    dtype = pick(rng, "float32", "float32", "float32", "float16")
    x, described = features(shape, dtype, pick(rng, *LAYOUTS), view)
    name = pick(rng, "adaptive_avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
    return window_contest(name, x, described, backward, output_size=size)


def _picture(x):
    return x[0].transpose(1, 2, 0)


def picture_filters(rng):
    """Windows at every pixel. OpenCV keeps uint8, so it converts where we return float32."""
    name, dtype = pick(rng, "max_pool", "avg_pool"), pick(rng, "uint8", "float32")
    kernel, channels = pick(rng, 3, 3, 5, 7, 15, 31), pick(rng, 1, 3, 3, 4)
    x, described = features((1, channels, *_sides(rng, 128, 1080)), dtype, "nhwc")
    options = {"kernel_size": kernel, "stride": 1, "padding": kernel // 2}
    if name == "max_pool":
        peer = partial(cv2.dilate, _picture(x), np.ones((kernel, kernel), np.uint8))
    else:
        options["count_include_pad"] = True
        zeros = {"borderType": cv2.BORDER_CONSTANT}
        peer = partial(cv2.boxFilter, _picture(x), cv2.CV_32F, (kernel, kernel), **zeros)
    return Contest(
        f"{name} {kernel} at every pixel of {described}",
        partial(getattr(rk, name), x, **options),
        {"opencv": lambda: peer().reshape(1, *x.shape[2:], channels).transpose(0, 3, 1, 2)},
    )


def _boxes(x, count, median, kind="upright", sigma=0.6):
    count = max(count // len(x), 1) * len(x)
    return Boxes(count, median, sigma, kind).draw(len(x), np.array(x.shape[:1:-1]), False)


def _box_contest(rng, shape, count, names, backward=False):
    name, size = pick(rng, *names), pick(rng, 3, 5, 7, 7, 7, 14)
    if name.startswith("ps"):
        size = min(size, 7)
        shape = shape[0], max(shape[1] // size**2, 1) * size**2, *shape[2:]
    x, described = features(shape, "float32", pick(rng, "nchw", *LAYOUTS))
    boxes = _boxes(x, count, between(rng, 4, 24))
    options = {"sampling_ratio": pick(rng, 0, 2)} if "align" in name else {}
    theirs = {**options, "aligned": True} if name == "roi_align" else dict(options)
    if name == "psroi_pool":  # its backward differs at the last row and column
        options["convention"] = "torchvision"
        boxes[:, 1:] = np.minimum(boxes[:, 1:], np.tile(shape[:1:-1], 2) - [4, 4, 3, 3])
    title = f"{name} {size} {list(options.values())}, {len(boxes)} boxes on {described}"
    peer, tensor = getattr(torchvision.ops, name.replace("ps", "ps_")), torch.from_numpy(x)
    peer = partial(peer, tensor, torch.from_numpy(boxes), size, **theirs)
    if not backward:
        data = Data(name, x, None, {"output_size": size, **options}, boxes=boxes)
        others = _in_runtimes(inference_peers.roi_align, data) if name == "roi_align" else {}
        return Contest(title, data.call("forward"), {"torchvision": peer, **others})
    tensor.requires_grad_()
    output = peer()
    grad = torch.from_numpy(noise(tuple(output.shape), "float32", seed=1))
    ours = partial(getattr(rk, f"{name}_backward"), grad.numpy(), x, boxes, size, **options)

    def torchvision_backward():
        # Our roi_pool_backward is given no argmax, so both sides search.
        recorded = peer() if name == "roi_pool" else output
        return torch.autograd.grad(recorded, tensor, grad, retain_graph=True)[0]

    return Contest(f"backward of {title}", ours, {"torchvision": torchvision_backward})


_UPRIGHT = "roi_align", "roi_align", "roi_pool", "psroi_pool", "psroi_align"


def feature_boxes(rng, backward=False):
    shape = pick(rng, 1, 1, 2, 4), pick(rng, 8, 16, 48, 64, 100, 256), *_sides(rng, 14, 120)
    return _box_contest(rng, shape, between(rng, 1, 500), _UPRIGHT, backward)


def box_gradients(rng):
    return feature_boxes(rng, backward=True)


def many_boxes(rng):
    """Masks and score maps: few channels, so that the geometry is most of the work."""
    shape = pick(rng, 1, 1, 4), pick(rng, 1, 1, 2, 3), *_sides(rng, 40, 400)
    return _box_contest(rng, shape, between(rng, 1000, 1e5), _UPRIGHT, rng.random() < 0.25)


def _crop_function(kind, boxes, size):
    """Takes a picture or a plane and the number of a box to OpenCV's crop."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    if kind == "upright":
        corners = boxes[:, 1:].astype(int).tolist()

        def resize(picture, k):
            left, top, right, bottom = corners[k]
            return cv2.resize(picture[top:bottom, left:right], (size, size))

        return resize
    if kind == "rotated":
        matrices = rotated_matrices(boxes, size, 1)[:, :2]
        return lambda picture, k: cv2.warpAffine(picture, matrices[k], (size, size), flags=flags)
    corners, quads = output_corners((size, size)), boxes[:, 1:].reshape(-1, 4, 2)

    def rectify(picture, k):
        matrix = cv2.getPerspectiveTransform(corners, quads[k])
        return cv2.warpPerspective(picture, matrix, (size, size), flags=flags)

    return rectify


def photo_crops(rng):
    """One sample a pixel, into a float32 batch."""
    kind, size = pick(rng, "upright", "rotated", "quad"), pick(rng, 32, 64, 112, 224, 224)
    dtype, layout = pick(rng, "uint8", "uint8", "float32", "uint16"), pick(rng, "nhwc", *LAYOUTS)
    view = pick(rng, "", "", "", "sliced", "channels reversed")
    x, described = features((1, pick(rng, 1, 3, 3, 3), *pick(rng, *_PHOTOS)), dtype, layout, view)
    boxes = _boxes(x, pick(rng, 1, 1, 4, 32), between(rng, 60, 400), kind, 0.3)
    if kind == "upright":
        boxes = boxes.round()
    crop, picture = _crop_function(kind, boxes, size), _picture(x)
    # OpenCV would copy a whole picture with reversed channels, so it reverses the crops.
    step = -1 if picture.strides[2] < 0 else 1

    def opencv():
        if layout == "nchw":
            batch = np.empty((len(boxes), x.shape[1], size, size), np.float32)
            for k, c in np.ndindex(batch.shape[:2]):
                batch[k, c] = crop(x[0, c], k)
            return batch
        batch = np.empty((len(boxes), size, size, x.shape[1]), np.float32)
        for k, target in enumerate(batch):
            target[...] = crop(picture[..., ::step], k).reshape(target.shape)[..., ::step]
        return batch.transpose(0, 3, 1, 2)

    function, options = {
        "upright": (rk.roi_align, {"sampling_ratio": 1}),
        "rotated": (rk.roi_align_rotated, {"sampling_ratio": 1}),
        "quad": (rk.roi_perspective_transform, {"keep_aspect": False}),
    }[kind]
    # cv2.resize does not read beyond its slice, so the outer pixels of an enlarged crop differ.
    inner = slice(size // 8, -size // 8) if kind == "upright" else slice(None)
    return Contest(
        f"{len(boxes)} {kind} crops to {size} of {described}",
        partial(function, x, boxes, size, **options),
        {"opencv": opencv},
        tolerance=1 / 32 + 1 / 255,  # as in peers.py
        compared=(..., inner, inner),
    )


FAMILIES = {
    feature_windows: 50,
    adaptive_windows: 30,
    signal_windows: 14,
    volume_windows: 8,
    window_gradients: 20,
    picture_filters: 22,
    feature_boxes: 30,
    box_gradients: 16,
    many_boxes: 16,
    photo_crops: 34,
}


# Those of the operators that pool no map, with the most calls of each.
OTHER_FAMILIES = {
    attention: (20, {}),
    convolution: (16, {}),
    overlaps: (None, {}),
    crops: (None, {"tolerance": crops.ROWS["pose"].peers[0].tolerance}),
}


def contests(seed=0, most=None):
    """`most` limits the calls of each family."""
    for number, (family, count) in enumerate(FAMILIES.items()):
        for draw in range(count)[:most]:
            yield family(np.random.default_rng([seed, number, draw]))
    for module, (count, details) in OTHER_FAMILIES.items():
        for call in islice(module.odd_calls(np.random.default_rng(seed)), most or count):
            yield Contest(*call, **details)
