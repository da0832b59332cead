"""Every RoI operator takes these steps around its engine, forward and backward."""

from math import prod
from typing import Any

from roikernels._core.backend import RoiEngine, RoiJob
from roikernels._core.device import Array, Shape
from roikernels._core.geometry import RoiGeometry
from roikernels._core.layout import as_given
from roikernels._core.types import (
    FLOAT32,
    INT32,
    INT64,
    averaged_type,
    mean_type,
    native_type,
    sum_type,
)
from roikernels._inputs import arrays, options
from roikernels._inputs.box_checks import BoxWarning
from roikernels._inputs.box_forms import BoxArguments, gradient_in_form, read_form
from roikernels._inputs.boxes import read_boxes
from roikernels._inputs.features import (
    MAP_RANKS,
    Features,
    FeatureSpec,
    check_result_shape,
    order_of,
    read_features,
    read_features_or_shape,
    values_of,
    warn_if_picture,
)
from roikernels._ops.call import Call, check_result_size
from roikernels._ops.record import Operator


class RoiCall(Call):
    """This is one checked call of an RoI operator. A backward call also passes `grad_output`."""

    __slots__ = (
        "form",
        "grad",
        "job",
        "maps",
        "offsets",
        "operator",
        "result_type",
        "shape",
    )

    def __init__(
        self,
        operator: Operator,
        geometry: RoiGeometry,
        x: Any,
        regions: BoxArguments,
        channel_axis: int,
        *grad_output: Any,
    ) -> None:
        channel_axis = options.channel_axis(channel_axis)
        name, given = ("x[0]", x[0]) if operator.pyramid else ("x", x)
        first: Features
        if grad_output:
            self.grad = grad = read_features(grad_output[0], "grad_output", channel_axis, MAP_RANKS)
            first = read_features_or_shape(given, name, channel_axis, MAP_RANKS, grad)
            anchor = grad if isinstance(first, FeatureSpec) else first
        else:
            first = anchor = read_features(given, name, channel_axis, MAP_RANKS)
            if not regions.quiet and warn_if_picture(first, channel_axis, BoxWarning):
                regions = regions._replace(quiet=True)  # The boxes are not at fault.
        Call.__init__(self, anchor, channel_axis, order_of(first))
        self.operator, self.maps = operator, [first]
        shapes = self._read_pyramid(x, bool(grad_output)) if operator.pyramid else (first.shape,)

        images, channels, _, _ = first.shape
        self.form = form = read_form(regions, geometry.boxes, images, self.runtime)
        rows, columns = geometry.channel_groups()
        if channels % (rows * columns):
            raise ValueError(
                f"x must have a multiple of {rows * columns} channels for {geometry.groups_option} "
                f"{rows, columns}, got {channels} in shape {as_given(first.shape, channel_axis)} "
                f"with channel_axis={channel_axis}"
            )
        self.shape = shape = (form.total, channels // (rows * columns), *geometry.size)
        dtype = first.dtype
        self.result_type = native_type(dtype) if operator.maximum else mean_type(dtype)
        if grad_output:
            arrays.check_device(grad, "grad_output", self.runtime)
            check_result_shape(grad, "grad_output", shape, channel_axis)
        else:  # Check this first, since a broadcast array can hold billions of boxes in no memory.
            check_result_size(shape, self.result_type, channel_axis)
        self.offsets = None if regions.offsets is None else self._read_offsets(regions.offsets)

        real = FLOAT32 if operator.maximum and dtype.kind in "iu" else sum_type(dtype)
        boxes = read_boxes(form, geometry, shapes, real, self.runtime, regions.quiet)
        self.job = RoiJob(geometry, boxes, None, shapes, shape, real, self.channels_last)

    def _read_pyramid(self, x: Any, is_backward: bool) -> tuple[Shape, ...]:
        """Read the maps after the first, and return the shapes of all."""
        maps, axis = self.maps, self.channel_axis
        first, shapes = maps[0], [maps[0].shape]
        level: Features
        for number in range(1, len(x)):
            name = f"x[{number}]"
            if is_backward:
                level = read_features_or_shape(x[number], name, axis, MAP_RANKS, self.grad)
            else:
                level = read_features(x[number], name, axis, MAP_RANKS)
            if level.shape[:2] != first.shape[:2]:
                raise ValueError(
                    f"{name} must have the images and channels of x[0], {first.shape[:2]}, "
                    f"got {level.shape[:2]}"
                )
            if level.dtype != first.dtype and native_type(level.dtype) != native_type(first.dtype):
                raise TypeError(
                    f"{name} must have the type of x[0], {first.dtype}, got {level.dtype}"
                )
            if not isinstance(level, FeatureSpec):
                arrays.check_device(level, name, self.runtime, "x[0]")
            maps.append(level)
            shapes.append(level.shape)
        return tuple(shapes)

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
            job = job._replace(offsets=self.dense(self.offsets, job.real, False))
        return self.backend.roi_engine(job)

    def readable_maps(self) -> list[Array]:
        """Return the maps as the engines read them. The call must have their values."""
        maps: list[Any] = self.maps
        dtype = self.result_type if self.operator.maximum else averaged_type(maps[0].dtype)
        # Read integer maps in place, since boxes may cover too little to repay converting them.
        if self.backend.reads_views and maps[0].dtype.kind in "iu":
            dtype = native_type(maps[0].dtype)
        return [self.features(x, dtype) for x in maps]

    def forward(self, out: Any, extras: tuple[Array, ...] = ()) -> Any:
        """Return the pooled result, and let the engine also write `extras`."""
        if out is None:
            result, target = self.allocate(self.shape, self.result_type)
        else:
            inputs = [*self.maps, self.offsets, *self.form.parts, *self.form.per_box_arrays()]
            result, target = self.output(self.shape, self.result_type, out, inputs)
        if self.shape[0] and (self.shape[1] or self.operator.extras):
            self.engine().forward(self.readable_maps(), target, extras)
        if out is not None:
            self.deliver(result, target)
        return arrays.native(result)

    def results(self, out: Any) -> Any:
        """Return the pooled result, in a named tuple with the extras if there are any."""
        if not self.operator.extras:
            return self.forward(out)
        extras, targets = [], []
        for extra in self.operator.extras:
            shape, dtype = extra.shape(self.shape), extra.dtype(self.job.real)
            if extra.has_channel_axis:
                result, target = self.allocate(shape, dtype)
            else:
                result = target = self.scratch(shape, dtype, False)
            extras.append(arrays.native(result))
            targets.append(target)
        return self.operator.results(self.forward(out, tuple(targets)), *extras)

    def gradients(self, names: list[str], argmax: Array | None = None) -> dict[str, Any]:
        """Return each named gradient. That of "x" is a list of maps. `argmax` saves a search."""
        dtype, job = self.maps[0].dtype, self.job
        must_search = self.operator.maximum and argmax is None
        # An operator has a gradient of its boxes or of its offsets, never of both.
        other = next((name for name in names if name != "x"), None)
        if other or must_search:
            for level in self.maps:
                values_of(level, f"the gradient of {other}" if other else "finding each maximum")

        gradients: dict[str, Any] = {}
        targets: list[Array] = []
        if "x" in names:
            gradients["x"], grad_type = [], mean_type(dtype)
            for shape in job.shapes:
                result, target = self.allocate(shape, grad_type)
                gradients["x"].append(arrays.native(result))
                targets.append(target)
        if other:
            columns = job.geometry.boxes.numbers + self.form.has_image_column
            shape = (self.shape[0], columns) if self.offsets is None else self.offsets.shape
            geometry_grad = self.scratch(shape, job.real, False)
            gradients[other] = arrays.native(geometry_grad)

        if 0 in self.shape or job.shapes[0][0] == 0:
            for target in [*targets, geometry_grad] if other else targets:
                self.zero(target)
        elif names:
            engine, grad = self.engine(), self.upstream(self.grad, dtype)
            if targets:
                engine.backward(grad, targets, self._search(engine) if must_search else argmax)
            if other:
                engine.geometry_gradient(grad, self.readable_maps(), geometry_grad)
        return gradients

    def _search(self, engine: RoiEngine[Any]) -> Array:
        """Return the position of each maximum."""
        images, _, *sides = self.job.shapes[0]
        dtype = INT32 if images * prod(sides) < 2**31 else INT64
        argmax = self.scratch(self.shape, dtype, self.channels_last)
        engine.forward(self.readable_maps(), None, (argmax,))
        return argmax


def pool(
    operator: Operator,
    geometry: RoiGeometry,
    x: Any,
    regions: BoxArguments,
    channel_axis: Any,
    out: Any = None,
) -> Any:
    """Run an RoI operator forward, and return what its public function does."""
    return RoiCall(operator, geometry, x, regions, channel_axis).results(out)


def pool_backward(
    operator: Operator,
    geometry: RoiGeometry,
    grad_output: Any,
    x: Any,
    regions: BoxArguments,
    channel_axis: int,
    wrt: Any,
) -> Any:
    """Run an RoI operator backward, and return the gradients that `wrt` names."""
    names = options.gradient_names(wrt, operator.gradients)
    call = RoiCall(operator, geometry, x, regions, channel_axis, grad_output)
    gradients = call.gradients(names)
    if "x" in gradients and not operator.pyramid:
        gradients["x"] = gradients["x"][0]
    if "boxes" in gradients:
        gradients["boxes"] = gradient_in_form(gradients["boxes"], call.form)
    results = [gradients[name] for name in names]
    return tuple(results) if isinstance(wrt, tuple) else results[0]
