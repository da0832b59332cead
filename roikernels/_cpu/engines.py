"""NumPy and Numba each supply one module of loops for each engine, with these signatures.

Their arrays are as `_core/backend.py` says. A map's gradient has the type of the sums, which a
window engine is given as `dtype`. An engine that gets `crowding` must keep its own long sums
accurate.
"""

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from roikernels._core import loading
from roikernels._core.backend import Batch, HostBoxes
from roikernels._core.crop import CropEngine
from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.geometry import Window
from roikernels._core.overlap import OverlapEngine
from roikernels._core.points import PointsEngine
from roikernels._geometry.crowding import Crowding
from roikernels._geometry.deformable import MovedBins
from roikernels._geometry.taps import UprightGeometry
from roikernels._geometry.warps import WarpGeometry

MaybeArray = HostArray | None
Batches = Iterable[Batch[Any]]  # Each back end has its own kind of geometry table.


class CopyLoops(Protocol):
    def copy(self, source: HostArray, target: HostArray) -> None: ...


class GeometryLoops(Protocol):
    """Both functions return the batches of whole boxes, and the parts of any that are too large."""

    def tap_batches(
        self,
        geometry: UprightGeometry,
        boxes: HostBoxes,
        level: int,
        shape: Shape,
        with_derivatives: bool,
    ) -> tuple[Batches, Batches]: ...
    def warp_batches(
        self, geometry: WarpGeometry, boxes: HostBoxes, shape: Shape
    ) -> tuple[Batches, Batches]: ...


class TapLoops(Protocol):
    def forward(self, x: HostArray, batches: Batches, out: HostArray) -> None: ...
    def backward(
        self, grad: HostArray, batches: Batches, grad_x: HostArray, crowding: Crowding
    ) -> None: ...
    def box_gradient(
        self, grad: HostArray, x: HostArray, batches: Batches, out: HostArray
    ) -> None: ...


class BinMaxLoops(Protocol):
    def forward(
        self, x: HostArray, batches: Batches, out: MaybeArray, argmax: MaybeArray = None
    ) -> None: ...
    def backward(self, grad: HostArray, argmax: HostArray, grad_x: HostArray) -> None: ...


class WarpLoops(Protocol):
    def forward(
        self, x: HostArray, batches: Batches, out: HostArray, *extras: HostArray
    ) -> None: ...
    def backward(
        self, grad: HostArray, batches: Batches, grad_x: HostArray, crowding: Crowding
    ) -> None: ...


class DeformableLoops(Protocol):
    def forward(self, x: HostArray, bins: MovedBins, out: HostArray) -> None: ...
    def backward(
        self, batches: Iterable[tuple[HostArray, MovedBins]], grad_x: HostArray
    ) -> None: ...
    def offset_gradient(
        self, grad: HostArray, x: HostArray, bins: MovedBins, out: HostArray
    ) -> None: ...


class WindowLoops(Protocol):
    def forward(
        self, window: Window, x: HostArray, out: HostArray, indices: MaybeArray, channels_last: bool
    ) -> None: ...
    def backward(
        self,
        window: Window,
        grad: HostArray,
        indices: MaybeArray,
        grad_x: HostArray,
        dtype: DType,
        channels_last: bool,
    ) -> None: ...


class Engines:
    """This holds the modules of "numpy" or "numba", and imports each at its first use."""

    copying: CopyLoops
    geometry: GeometryLoops
    separable: TapLoops
    planes: TapLoops
    bin_max: BinMaxLoops
    warp: WarpLoops
    deformable: DeformableLoops
    window: WindowLoops
    points: PointsEngine
    overlap: OverlapEngine
    crop: CropEngine

    def __init__(self, name: str) -> None:
        self._package = f"roikernels._{name}"

    if not TYPE_CHECKING:  # Otherwise mypy would accept a misspelt engine.

        def __getattr__(self, name):
            if name not in Engines.__annotations__:
                raise AttributeError(name)
            with loading.undisturbed():
                loops = import_module(f"{self._package}.{name}")
            setattr(self, name, loops)
            return loops


if TYPE_CHECKING:  # This makes mypy hold every module to its protocol.
    from roikernels._numba import bin_max as numba_bin_max
    from roikernels._numba import copying as numba_copying
    from roikernels._numba import crop as numba_crop
    from roikernels._numba import deformable as numba_deformable
    from roikernels._numba import geometry as numba_geometry
    from roikernels._numba import overlap as numba_overlap
    from roikernels._numba import planes as numba_planes
    from roikernels._numba import points as numba_points
    from roikernels._numba import separable as numba_separable
    from roikernels._numba import warp as numba_warp
    from roikernels._numba import window as numba_window
    from roikernels._numpy import (
        bin_max,
        copying,
        crop,
        deformable,
        geometry,
        overlap,
        planes,
        points,
        separable,
        warp,
        window,
    )

    _copying: list[CopyLoops] = [copying, numba_copying]
    _geometry: list[GeometryLoops] = [geometry, numba_geometry]
    _separable: list[TapLoops] = [separable, numba_separable]
    _planes: list[TapLoops] = [planes, numba_planes]
    _bin_max: list[BinMaxLoops] = [bin_max, numba_bin_max]
    _warp: list[WarpLoops] = [warp, numba_warp]
    _deformable: list[DeformableLoops] = [deformable, numba_deformable]
    _window: list[WindowLoops] = [window, numba_window]
    _points: list[PointsEngine] = [points, numba_points]
    _overlap: list[OverlapEngine] = [overlap, numba_overlap]
    _crop: list[CropEngine] = [crop, numba_crop]
