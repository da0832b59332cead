"""The shapes of the benchmarked workloads, as arguments of `launches_of`."""

from functools import partial

from tests.cuda.recording import launches_of


def boxed(name, x, count, size, numbers=4, **options):
    return partial(launches_of, name, x, boxes=(count, 1 + numbers), output_size=size, **options)


def windowed(name, x, kernel, stride, padding=0, **options):
    return partial(
        launches_of, name, x, kernel_size=kernel, stride=stride, padding=padding, **options
    )


def pyramid(count, size):
    maps = [(2, 256, 200 >> level, 336 >> level) for level in range(4)]
    scales = [1 / (4 << level) for level in range(4)]
    return boxed("multiscale_roi_align", maps, count, size, spatial_scales=scales, sampling_ratio=2)


_SCORE_MAPS, _LEVEL = (1, 3969, 38, 63), (2, 256, 100, 168)
_QUADS = partial(boxed, "roi_perspective_transform", numbers=8)

WORKLOADS = {
    "R-FCN": boxed("psroi_pool", _SCORE_MAPS, 300, 7, spatial_scale=1 / 16),
    "deformable R-FCN": boxed(
        "deformable_psroi_pool",
        *(_SCORE_MAPS, 300, 7),
        spatial_scale=1 / 16,
        offsets=(300, 162, 7, 7),
        sample_per_part=4,
        wrt=("x", "offsets"),
    ),
    "IoU-Net training": boxed(
        "prroi_pool", (64, 256, 36, 36), 1024, 5, spatial_scale=1 / 8, wrt=("x", "boxes")
    ),
    "tracker step": boxed(
        "prroi_pool", (1, 256, 36, 36), 10, 5, spatial_scale=1 / 8, wrt=("boxes",)
    ),
    "OCR page": _QUADS((1, 3, 2000, 1500), 200, (48, 320), keep_aspect=False, wrt=()),
    "text spotting": _QUADS((8, 32, 160, 160), 256, (8, 64), spatial_scale=1 / 4),
    "FPN box head": pyramid(1024, 7),
    "FPN mask head": pyramid(256, 14),
    "one level": boxed("roi_align", _LEVEL, 1024, 7, spatial_scale=1 / 8),
    "rotated": boxed(
        "roi_align_rotated", _LEVEL, 1024, 7, numbers=5, spatial_scale=1 / 8, sampling_ratio=2
    ),
    "ResNet stem": windowed("max_pool", (32, 64, 112, 112), 3, 2, 1, wrt=()),
    "ResNet stem, indices": windowed("max_pool", (32, 64, 112, 112), 3, 2, 1, return_indices=True),
    "transition": windowed("avg_pool", (32, 256, 56, 56), 2, 2),
    "Inception": windowed("avg_pool", (32, 288, 35, 35), 3, 1, 1),
    "video": windowed("max_pool", (4, 64, 16, 56, 56), 3, 2, 1, wrt=()),
    "video, indices": windowed("max_pool", (4, 64, 16, 56, 56), 3, 2, 1, return_indices=True),
    "global": partial(launches_of, "adaptive_avg_pool", (256, 2048, 7, 7), output_size=1),
}
