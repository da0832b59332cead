"""Deformable attention: launches the kernels of points/."""

from roikernels._core.device import DeviceArray, Runtime
from roikernels._core.points import PointGradients, PointsJob
from roikernels._cuda.copying import engine as copying
from roikernels._cuda.launching import VECTOR_BYTES, alignment
from roikernels._cuda.points import few, many
from roikernels._cuda.points.plans import Problem, plan_queries, shared_fields
from roikernels._cuda.tuning import points as tuning
from roikernels._cuda.tuning import runtime as gpu


def _aligned(runtime: Runtime, array: DeviceArray, to: int) -> DeviceArray:
    if not array.pointer % to:
        return array
    copy = runtime.empty(array.shape, array.dtype, array.strides)
    copying.copy(runtime, array, copy)
    return copy


def _has_few_queries(job: PointsJob) -> bool:
    return job.images * job.queries * job.heads <= gpu.MULTIPROCESSORS * tuning.FEW_HEADS


class Points:
    """The `PointsEngine` protocol on one runtime."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def forward(
        self,
        job: PointsJob,
        value: DeviceArray,
        locations: DeviceArray,
        weights: DeviceArray,
        out: DeviceArray,
    ) -> None:
        types = value.dtype, value.dtype, locations.dtype, weights.dtype
        problem = Problem(types, job.channels, alignment(value.pointer | out.pointer))
        locations = _aligned(self.runtime, locations, 2 * locations.dtype.itemsize)
        fields = shared_fields(job, locations, weights)
        fields.update(value=value.pointer, out=out.pointer)
        step = plan_queries(problem, False, _has_few_queries(job))
        step.launch(self.runtime, job, job.queries, fields)

    def backward(
        self,
        job: PointsJob,
        grad: DeviceArray,
        value: DeviceArray | None,
        locations: DeviceArray,
        weights: DeviceArray,
        gradients: PointGradients,
    ) -> None:
        like = value or gradients.value
        types = like.dtype, grad.dtype, locations.dtype, weights.dtype
        # The vectors' width sets the order of a dot, so it must not depend on an address.
        problem = Problem(types, job.channels, VECTOR_BYTES)
        grad = _aligned(self.runtime, grad, VECTOR_BYTES)
        value = value and _aligned(self.runtime, value, VECTOR_BYTES)
        locations = _aligned(self.runtime, locations, 2 * locations.dtype.itemsize)
        fields = shared_fields(job, locations, weights) | {"grad": grad.pointer}
        if value:
            fields["value"] = value.pointer
            fields["grad_locations"] = gradients.locations and gradients.locations.pointer
            fields["grad_weights"] = gradients.weights and gradients.weights.pointer
            step = plan_queries(problem, True, _has_few_queries(job))
            step.launch(self.runtime, job, job.queries, fields)
        if gradients.value and job.pixels:
            launch = few.launch if few.suits(job) else many.launch
            launch(self.runtime, job, problem, gradients.value, fields)
