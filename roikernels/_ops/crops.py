"""This module holds `crop`, which turns regions of a picture into a network's input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.geometry import BoxKind
from roikernels._core.types import FLOAT32, FLOAT64, INT64, quietly
from roikernels._geometry.crops import BOXES, MATRICES, QUADS
from roikernels._inputs import arrays, limits
from roikernels._inputs.box_checks import warn_of_odd_boxes
from roikernels._inputs.box_forms import BoxArguments, matrices_alike, read_form
from roikernels._inputs.boxes import read_boxes
from roikernels._inputs.pictures import describe_crop, read_picture
from roikernels._ops.call import Call
from roikernels._ops.record import ArrayOperator
from roikernels._ops.replay import replayed


class Crops(NamedTuple):
    """This holds the results of `crop`.

    Attributes
    ----------
    output : array
        The crops, (K, C, h, w) or (K, h, w, C), with zeros from column `width` on.
    matrix : array
        (K, 3, 3) float32, from (column, row, 1) of a crop to the picture, both by pixel centres.
    width : array
        (K,) int64: how many columns of each crop are used.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> crops = rk.crop(np.zeros((90, 90)), (4, 16), boxes=[[10, 20, 50, 40]], keep_aspect=True)
    >>> crops.width, crops.matrix[0] @ [0, 0, 1]
    (array([8]), array([12., 22.,  1.]))
    """

    output: Any
    matrix: Any
    width: Any


Crops.__module__ = "roikernels"  # Pickles then name no private module.


def _sample(random: Any) -> dict[str, Any]:
    return {
        "image": random.integers(0, 256, (24, 30, 3), np.uint8),
        "output_size": (5, 9),
        "quads": np.array([[1.2, 2.3, 21.4, -1.1, 22.2, 12.3, 2.1, 14.2]], np.float32),
        "channels": (2, 1, 0),
        "mean": 120.0,
        "std": 60.0,
    }


CROP = ArrayOperator(
    "crop",
    ("image", "boxes", "quads", "matrices", "image_index", "boxes_per_image"),
    _sample,
    box_kinds={kind.name: kind for kind in (BOXES, QUADS, MATRICES)},
    results=Crops,
)
RECORDS = (CROP,)


def chosen_regions(boxes: Any, quads: Any, matrices: Any) -> tuple[BoxKind, Any]:
    """Return the kind and the value of the one argument that holds regions."""
    if (boxes is None) + (quads is None) + (matrices is None) != 2:
        named = {"boxes": boxes, "quads": quads, "matrices": matrices}
        given = " and ".join([name for name, value in named.items() if value is not None])
        raise ValueError(
            f"crop takes exactly one of boxes, quads and matrices, got {given or 'none'}"
        )
    if boxes is not None:
        return BOXES, boxes
    return (MATRICES, matrices) if quads is None else (QUADS, quads)


def crop(
    image: Any,
    output_size: int | Sequence[int],
    *,
    boxes: Any = None,
    quads: Any = None,
    matrices: Any = None,
    keep_aspect: bool = False,
    antialias: bool = True,
    border: str = "constant",
    fill: float | Sequence[float] = 0,
    channels: Sequence[int] | None = None,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    dtype: Any = "float32",
    channels_first: bool = True,
    image_index: Any = None,
    boxes_per_image: Any = None,
    out: Any = None,
) -> Crops:
    """Cut regions from a picture, and resize, reorder and normalise them into one batch.

    Give exactly one of `boxes`, `quads` and `matrices`. There is no backward.

    Parameters
    ----------
    image : array or Pillow image
        (H, W), (H, W, C) or (N, H, W, C), of any real type. It is read in place with any strides,
        and its device decides the back end. A Pillow image gives the colours that it shows.
    output_size : int or (int, int)
        Each crop's (h, w).
    boxes : array or list, optional
        (K, 4): x1, y1, x2, y2 on pixel edges, so that the whole picture is 0, 0, W, H. Also (K, 5)
        with the image first, or a list with one set per image.
    quads : array or list, optional
        (K, 8) or (K, 4, 2): the top-left, top-right, bottom-right and bottom-left corners as x, y,
        on pixel edges. Also (K, 9) with the image first, or a list with one set per image.
    matrices : array or list, optional
        (K, 2, 3) or (K, 3, 3), from the picture's pixel centres to the crop's, as
        `cv2.warpAffine` takes them. Also a list with one set per image.
    keep_aspect : bool
        Fill only as many columns as keep a box's or quad's proportions, and leave the rest 0.
    antialias : bool
        Where a crop shrinks its region, average enough bilinear samples to cover each pixel.
    border : {"constant", "replicate"}
        Whether what lies off the picture has the value `fill` or that of the nearest pixel. A box
        or quad that lies on the picture never shows `fill`.
    fill, mean, std : float, or one per output channel
        In the picture's units, such as 0 to 255. The output is ``(sample - mean) / std``.
    channels : sequence of int, optional
        The picture's channel for each of the output's: (2, 1, 0) turns BGR into RGB.
    dtype : str or dtype
        Of the output: a floating type, or uint8, which rounds and saturates.
    channels_first : bool
        Whether the output is (K, C, h, w) or (K, h, w, C).
    image_index, boxes_per_image, out
        As in `roi_align`.

    Returns
    -------
    Crops
        The named tuple (output, matrix, width). `out` receives `output`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> picture = np.arange(16, dtype=np.uint8).reshape(4, 4)
    >>> rk.crop(picture, 2, boxes=[[0, 0, 4, 4]], mean=2.5, std=2).output[0, 0]
    array([[0., 1.],
           [4., 5.]], dtype=float32)
    """
    kind, given = chosen_regions(boxes, quads, matrices)
    sampling = output_size, keep_aspect, antialias, border, fill
    options = *sampling, channels, mean, std, dtype, channels_first
    if type(image) is not np.ndarray:  # GPU replay sees the values in lists, but not in arrays.
        options = tuple([_as_list(option) for option in options])
    return _crop(image, kind, BoxArguments(given, image_index, boxes_per_image), options, out)


def _as_list(option: Any) -> Any:
    """Turn a short array into a list, unless it has one element and may stand for a scalar."""
    is_few = type(option) is np.ndarray and 1 < option.size <= limits.ROW
    return option.tolist() if is_few else option


@replayed
def _crop(
    image: Any, kind: BoxKind, regions: BoxArguments, options: tuple[Any, ...], out: Any
) -> Crops:
    picture = read_picture(image)
    call = Call(picture, 1, False)
    backend, runtime, (images, height, width, depth) = call.backend, call.runtime, picture.shape
    form = read_form(regions, kind, images, runtime)
    form, rows = matrices_alike(form) if kind is MATRICES else (form, 0)
    cropping = describe_crop(kind, rows, depth, *options)

    count, size, planes = form.total, cropping.size, len(cropping.channels)
    shape = (count, planes, *size) if cropping.channels_first else (count, *size, planes)
    if out is None:
        output, target = call.allocate(shape, cropping.dtype)
    else:
        arrays.check_device(arrays.read_data(out, "out"), "out", runtime, "image")
        output, target = call.output(
            shape, cropping.dtype, out, [picture, *form.parts, *form.per_box_arrays()]
        )
    matrix = backend.empty((count, 3, 3), FLOAT32, (36, 12, 4))
    used = backend.empty((count,), INT64, (8,))

    # A matrix is not rounded, since its inverse would magnify the error.
    real, shapes = FLOAT64 if rows else cropping.real, ((images, depth, height, width),)
    # The engine inverts the matrices anyway, so on the CPU its result says whether to warn.
    warns_later = bool(rows) and runtime is None and out is None
    boxes: Any = read_boxes(form, cropping, shapes, real, runtime, warns_later)
    if count:
        backend.crop().crop(cropping, picture, boxes, (target, matrix, used))
        if warns_later and not used.all():
            quietly(warn_of_odd_boxes)(cropping.kind, boxes.coordinates, kind.name)
    if out is not None:
        call.deliver(output, target)
    return Crops(arrays.native(output), arrays.native(matrix), arrays.native(used))
