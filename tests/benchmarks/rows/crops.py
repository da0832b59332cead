"""Crops for a network: the people in a frame, and other ordinary calls."""

from functools import partial

import numpy as np

import roikernels as rk
from tests.benchmarks.peer import Peer
from tests.benchmarks.rows.row import ArrayData, ArrayRow

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
NORMALISED = {"channels": (2, 1, 0), "mean": MEAN, "std": STD}


def draw_matrices(rng, count, sides, size, median):
    """Turned by up to 30 degrees, about centres that leave some regions partly off the picture."""
    heights = np.minimum(rng.lognormal(np.log(median), 0.4, count), sides[0])
    turns = size[0] / heights * np.exp(1j * rng.uniform(-np.pi / 6, np.pi / 6, count))
    centres = rng.uniform(0.1, 0.9, (count, 2)) @ [sides[1], 1j * sides[0]]
    shifts = complex(size[1] - 1, size[0] - 1) / 2 - turns * centres
    columns = np.stack([turns, 1j * turns, shifts], axis=1)
    return np.stack([columns.real, columns.imag], axis=1).astype(np.float32)


def _pose(dtype, piled, small):
    rng = np.random.default_rng(0)
    sides, count, size = ((108, 192), 3, (32, 24)) if small else ((1080, 1920), 20, (256, 192))
    arrays = {
        "image": rng.integers(0, 256, (*sides, 3), np.uint8),
        "matrices": draw_matrices(rng, count, sides, size, sides[0] / 3),
    }
    return ArrayData("crop", arrays, {"output_size": size, "antialias": False, **NORMALISED})


def _normalise(crops, size):
    """Split each crop and convert its planes into one batch, which is OpenCV's quickest way."""
    import cv2

    batch = np.empty((len(crops), 3, *size), np.float32)
    for planes, cut in zip(batch, crops, strict=True):
        for plane, channel, mean, std in zip(
            planes, cv2.split(cut())[::-1], MEAN, STD, strict=True
        ):
            cv2.addWeighted(channel, 1 / std, channel, 0, -mean / std, plane, cv2.CV_32F)
    return batch


def _warps(image, matrices, size):
    import cv2

    return [partial(cv2.warpAffine, image, matrix, size[::-1]) for matrix in matrices]


def _resizes(image, boxes, size, antialias):
    import cv2

    method = cv2.INTER_AREA if antialias else cv2.INTER_LINEAR
    regions = [image[y1:y2, x1:x2] for x1, y1, x2, y2 in boxes]
    return [partial(cv2.resize, region, size[::-1], interpolation=method) for region in regions]


def opencv(data):
    size = data.options["output_size"]
    return partial(_normalise, _warps(data.arrays["image"], data.arrays["matrices"], size), size)


def grid_sample(data):
    import torch

    from tests.benchmarks.torch_peers import _by_box, _sampler

    image, size = data.arrays["image"], data.options["output_size"]
    forward = np.tile(np.eye(3), (len(data.arrays["matrices"]), 1, 1))
    forward[:, :2] = data.arrays["matrices"].cpu().numpy()
    sample = _sampler(image[None].movedim(-1, 1), np.linalg.inv(forward), size, projective=False)
    mean, std = (torch.tensor(each, device=image.device)[:, None, None] for each in (MEAN, STD))
    return lambda: _by_box(sample(), size[0]).flip(1).sub_(mean).div_(std)


def _least_bytes(data, direction):
    """The output, and four pixels for each of its own or else the whole region."""
    matrices, (height, width) = data.arrays["matrices"], data.options["output_size"]
    read = np.minimum(1 / abs(np.linalg.det(matrices[:, :, :2])), 4).sum()
    return int(3 * height * width * (read + 4 * len(matrices)))


def _smooth_frame(rng, sides):
    """Return a picture on which the peers' other filters and edges nearly agree with ours."""
    phases = np.indices((*sides, 3)).T @ rng.uniform([0.02, 0.02, 1], [0.06, 0.06, 2])
    return np.ascontiguousarray(128 + 127 * np.sin(phases.T), np.uint8)


def _thumbnails(dtype, piled, small):
    rng = np.random.default_rng(0)
    sides, side, size = ((108, 192), 100, 32) if small else ((1080, 1920), 700, 224)
    corners = rng.integers(0, np.array(sides[::-1]) - side, (8, 2))
    boxes = np.hstack([corners, corners + side]).astype(np.float32)
    options = {"output_size": size, "dtype": "uint8", "channels_first": False}
    return ArrayData("crop", {"image": _smooth_frame(rng, sides), "boxes": boxes}, options)


def cykooz(data):
    """The frame is put in the library's own type beforehand, which spares it a copy."""
    import cykooz_resizer as cy

    image, size = data.arrays["image"], data.options["output_size"]
    source = cy.ImageData(*image.shape[1::-1], cy.PixelType.U8x3, image.tobytes())
    resizer, pool = cy.Resizer(), cy.ResizerThreadPool(rk.get_num_threads())
    box_filter = cy.ResizeAlg.convolution(cy.FilterType.box)
    options = [
        cy.ResizeOptions(box_filter, False, cy.CropBox(x1, y1, x2 - x1, y2 - y1), thread_pool=pool)
        for x1, y1, x2, y2 in data.arrays["boxes"].tolist()
    ]

    def thumbnail(own):
        target = cy.ImageData(size, size, cy.PixelType.U8x3)
        resizer.resize(source, target, own)
        return np.frombuffer(target.get_buffer(), np.uint8).reshape(size, size, 3)

    return lambda: np.stack([thumbnail(own) for own in options])


ROWS = {
    "pose": ArrayRow(
        "Pose crops",
        "crop",
        _pose,
        # OpenCV rounds its results to uint8, and before version 5 its positions to 1/32 of a pixel.
        peers=(
            Peer("opencv", opencv, ("cpu",), tolerance=2 * (1 / 32 + 1 / 255)),
            Peer("grid_sample", "rows.crops.grid_sample"),
        ),
        cpu_targets=(3,),
        gpu_targets=(3,),
        dtype="uint8",
        least_bytes=_least_bytes,
    ),
    "thumbnails": ArrayRow(
        "Thumbnails",
        "crop",
        _thumbnails,
        # Its box filter takes whole pixels, so its centre is up to half a pixel from ours.
        peers=(Peer("cykooz", cykooz, ("cpu",), tolerance=10 / 255),),
        cpu_targets=(2,),
        dtype="uint8",
    ),
}


def _pair(image, size, crops, normalised, **options):
    """Our call and OpenCV's, either as far as a network's input or only as far as OpenCV goes."""
    if normalised:
        options, theirs = options | NORMALISED, partial(_normalise, crops, size)
    else:
        options |= {"dtype": image.dtype, "channels_first": False}
        theirs = lambda: [cut().reshape(*size, -1) for cut in crops]  # noqa: E731
    return partial(rk.crop, image, size, **options), {"opencv": theirs}


def odd_calls(rng):
    frame = _smooth_frame(rng, (720, 1280))
    pictures = {"BGR": frame, "grey": frame[..., :1].copy(), "float32": frame.astype(np.float32)}
    # The picture, how many regions, their height, the crop's size, and whether it is normalised.
    for name, count, tall, size, normalised in [
        ("BGR", 1, 40, (32, 32), False),
        ("BGR", 1, 150, (112, 112), False),
        ("BGR", 1, 150, (112, 112), True),
        ("BGR", 1, 700, (640, 640), True),
        ("BGR", 16, 120, (256, 128), False),
        ("BGR", 16, 120, (256, 128), True),
        ("BGR", 8, 500, (224, 224), False),
        ("BGR", 100, 60, (24, 24), True),
        ("grey", 30, 45, (32, 100), False),
        ("float32", 4, 300, (224, 224), False),
    ]:
        image, wide = pictures[name], tall * size[1] // size[0]
        title = f"crop {count} of {tall} px to {size}, {name}{', normalised' * normalised}"
        matrices = draw_matrices(rng, count, image.shape[:2], size, tall)
        crops = _warps(image, matrices, size)
        options = {"matrices": matrices, "antialias": False}
        yield f"{title}, affine", *_pair(image, size, crops, normalised, **options)
        corners = rng.integers(0, [1280 - wide, 720 - tall], (count, 2))
        boxes = np.hstack([corners, corners + np.array([wide, tall])])
        for antialias in [False, True][: 1 + (tall > 1.5 * size[0])]:
            crops = _resizes(image, boxes, size, antialias)
            pair = _pair(image, size, crops, normalised, boxes=boxes, antialias=antialias)
            yield f"{title}, upright{', antialiased' * antialias}", *pair
