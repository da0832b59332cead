"""What every RoI operator does around its engine, forward and backward."""

from typing import Any, NamedTuple

from roikernels._backends.interface import RoiEngine, RoiJob
from roikernels._device import Array
from roikernels._inputs import arrays, options
from roikernels._inputs.box_forms import QUAD, ROTATED, UPRIGHT, gradient_in_form, read_form
from roikernels._inputs.boxes import read_boxes
from roikernels._inputs.features import (
    MAP_RANKS,
    Features,
    as_given,
    check_result_shape,
    read_features,
    read_features_or_shape,
)
from roikernels._operators import BinMax, BinMean, Deformable, Perspective, RoiOperator, Rotated
from roikernels._ops.call import Call, result_layout
from roikernels._types import FLOAT32, INT64, averaged_type, mean_type, native_type, sum_type


class Regions(NamedTuple):
    """The arguments that say where to pool, as the caller passed them."""

    boxes: Any
    image_index: Any
    boxes_per_image: Any
    offsets: Any = None
    levels: Any = None
    quiet: bool = False  # gives no BoxWarning


class RoiCall(Call):
    """One checked call of an RoI operator. `x` has one entry per level."""

    __slots__ = ("form", "grad", "job", "maps", "offsets", "result_type", "shape")

    def __init__(
        self,
        operator: RoiOperator,
        x: list[Any],
        regions: Regions,
        channel_axis: int,
        grad_output: tuple[Any, ...] = (),
    ) -> None:
        at_back = options.channels_at_back(channel_axis)
        names = ["x"] if len(x) == 1 else [f"x[{level}]" for level in range(len(x))]
        if grad_output:
            grad = read_features(grad_output[0], "grad_output", at_back, MAP_RANKS)
            maps = [
                read_features_or_shape(value, names[level], at_back, MAP_RANKS, grad)
                for level, value in enumerate(x)
            ]
            self.grad = grad.values("")
            anchor = self.grad if maps[0].array is None else maps[0].array
        else:
            maps = [
                read_features(value, names[level], at_back, MAP_RANKS)
                for level, value in enumerate(x)
            ]
            anchor = maps[0].values("")
        first = maps[0]
        super().__init__(arrays.runtime_of(anchor), at_back, first.channels_last)
        for level in range(1, len(maps)):
            self._check_alike(maps[level], first, names[level])

        kind = type(operator)
        numbers = QUAD if kind is Perspective else ROTATED if kind is Rotated else UPRIGHT
        boxes, image_index, boxes_per_image, offsets, levels, quiet = regions
        form = read_form(
            boxes, image_index, boxes_per_image, levels, numbers, first.shape[0], self.runtime
        )
        self.maps, self.form = maps, form
        self.shape = (form.total, self._output_channels(operator, first), *operator.size)
        self.result_type = (native_type if kind is BinMax else mean_type)(first.dtype)
        if grad_output:
            arrays.check_device(self.grad, "grad_output", self.runtime)
            check_result_shape(grad, "grad_output", self.shape, at_back)
        else:  # before the boxes are read, for a broadcast array can hold any number
            result_layout(self.shape, self.result_type, False, at_back)
        self.offsets = None if offsets is None else self._read_offsets(offsets)

        keeps_integers = kind is BinMax and first.dtype.kind in "iu"
        geometry = FLOAT32 if keeps_integers else sum_type(first.dtype)
        shapes = tuple([level.shape for level in maps])
        self.job = RoiJob(
            operator,
            read_boxes(form, operator, shapes, geometry, self.runtime, quiet),
            form.total,
            None,
            shapes,
            geometry,
            self.channels_last,
        )

    def _check_alike(self, level: Features, first: Features, name: str) -> None:
        if level.shape[:2] != first.shape[:2]:
            raise ValueError(
                f"{name} must have the images and channels of x[0], {first.shape[:2]}, "
                f"got {level.shape[:2]}"
            )
        if native_type(level.dtype) != native_type(first.dtype):
            raise TypeError(f"{name} must have the type of x[0], {first.dtype}, got {level.dtype}")
        if level.array is not None:
            arrays.check_device(level.array, name, self.runtime, "x[0]")

    def _output_channels(self, operator: RoiOperator, x: Features) -> int:
        if isinstance(operator, Deformable):
            name, groups = "group_size", operator.groups
        elif isinstance(operator, BinMean) or getattr(operator, "per_bin", False):
            name, groups = "output_size", operator.size
        else:
            return x.shape[1]
        channels, extra = divmod(x.shape[1], groups[0] * groups[1])
        if extra:
            raise ValueError(
                f"x must have a multiple of {groups[0] * groups[1]} channels for {name} {groups}, "
                f"got {x.shape[1]} in shape {as_given(x.shape, self.at_back)} "
                f"with channel_axis={-1 if self.at_back else 1}"
            )
        return channels

    def _read_offsets(self, value: Any) -> Array:
        offsets = arrays.read_data(value, "offsets")
        arrays.check_device(offsets, "offsets", self.runtime)
        shape, (boxes, channels) = offsets.shape, self.shape[:2]
        if len(shape) != 4 or shape[0] != boxes or shape[1] % 2 or 0 in shape[1:]:
            raise ValueError(
                f"offsets must have shape ({boxes}, 2 * classes, part_h, part_w), got {shape}"
            )
        if channels % (shape[1] // 2):
            raise ValueError(
                f"offsets must have a number of classes that divides the {channels} output "
                f"channels, got {shape[1] // 2} in shape {shape}"
            )
        return offsets

    def engine(self) -> RoiEngine[Any]:
        job = self.job
        if self.offsets is not None:
            job = job._replace(offsets=self.dense(self.offsets, job.geometry, False))
        return self.backend.roi_engine(job)

    def dense_maps(self, purpose: str) -> list[Array]:
        dtype = self.maps[0].dtype
        dtype = native_type(dtype) if type(self.job.operator) is BinMax else averaged_type(dtype)
        return [self.dense(x.values(purpose), dtype, self.channels_last) for x in self.maps]

    def forward(self, out: Any, extras: tuple[Array, ...] = ()) -> Any:
        if out is None:
            result, target = self.allocate(self.shape, self.result_type)
        else:
            inputs = [x.array for x in self.maps] + [self.offsets, *self.form.parts, *self.form[4:]]
            result, target = self.output(self.shape, self.result_type, out, inputs)
        if self.shape[0] and (self.shape[1] or type(self.job.operator) is Perspective):
            self.engine().forward(self.dense_maps(""), target, extras)
        if out is not None:
            self.deliver(result, target)
        return arrays.native(result)


def pool(operator: RoiOperator, x: list[Any], regions: Regions, channel_axis: int, out: Any) -> Any:
    return RoiCall(operator, x, regions, channel_axis).forward(out)


def pool_backward(
    operator: RoiOperator,
    grad_output: Any,
    x: list[Any],
    regions: Regions,
    channel_axis: int,
    wrt: Any,
    allowed: tuple[str, ...] = ("x",),
    per_level: bool = False,
) -> Any:
    names = options.gradient_names(wrt, allowed)
    call = RoiCall(operator, x, regions, channel_axis, (grad_output,))
    gradients = find_gradients(call, names)
    if "x" in gradients and not per_level:
        gradients["x"] = gradients["x"][0]
    if "boxes" in gradients:
        gradients["boxes"] = gradient_in_form(gradients["boxes"], call.form)
    return tuple([gradients[name] for name in names]) if isinstance(wrt, tuple) else gradients[wrt]


def find_gradients(call: RoiCall, names: list[str], places: Array | None = None) -> dict[str, Any]:
    """A list of maps for "x" and one array for any other name. `places` spares a search."""
    dtype, job = call.maps[0].dtype, call.job
    must_search = type(job.operator) is BinMax and places is None
    other = next((name for name in names if name != "x"), None)
    purpose = f"the gradient of {other}" if other else "finding each maximum"
    if other or must_search:
        for level in call.maps:
            level.values(purpose)

    gradients: dict[str, Any] = {}
    targets: list[Array] = []
    if "x" in names:
        pairs = [call.allocate(shape, mean_type(dtype)) for shape in job.shapes]
        gradients["x"] = [arrays.native(pair[0]) for pair in pairs]
        targets = [pair[1] for pair in pairs]
    if call.offsets is not None and other:
        slopes = call.scratch(call.offsets.shape, job.geometry, False)
        gradients[other] = arrays.native(slopes)
    elif other:
        columns = UPRIGHT + call.form.has_image_column
        slopes = call.scratch((job.box_count, columns), job.geometry, False)
        gradients[other] = arrays.native(slopes)

    if 0 in call.shape or job.shapes[0][0] == 0:
        for target in [*targets, slopes] if other else targets:
            call.zero(target)
    elif names:
        engine, grad = call.engine(), call.upstream(call.grad, dtype)
        if targets:
            if must_search:
                places = _find_maxima(call, engine)
            engine.backward(grad, targets, places)
        if other:
            engine.geometry_gradient(grad, call.dense_maps(purpose), slopes)
    return gradients


def _find_maxima(call: RoiCall, engine: RoiEngine[Any]) -> Array:
    types = call.result_type, INT64
    maxima, places = (call.scratch(call.shape, t, call.channels_last) for t in types)
    engine.forward(call.dense_maps(""), maxima, (places,))
    return places
