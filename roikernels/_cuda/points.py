"""This engine runs deformable attention and convolution with the kernels of kernels_cu/points/.

The value's gradient is gathered in one of two ways. With few points, as under a decoder, each tile
of pixels tries them all. With many, they are first sorted into buckets, which are patches of a
level. A convolution's are always sorted, since only that way shares its many channels among blocks.
"""

from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from roikernels._core.device import DeviceArray, DType, Fields, Runtime
from roikernels._core.points import ColumnsJob, PointGradients, PointsJob
from roikernels._core.types import INT32
from roikernels._cuda import copying
from roikernels._cuda.launching import (
    VECTOR_BYTES,
    WARP,
    Defines,
    Plan,
    alignment,
    c_type,
    ceil_div,
    divisor,
    planned,
    power_of_two_at_least,
    type_code,
    vector_width,
)
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import points as tuning
from roikernels._cuda.tuning import runtime as gpu

_DIGIT_BITS = 8
_DIGITS = 2**_DIGIT_BITS
# points/buckets.cuh fixes a bucket's cells, and so a block's threads and their groups of lanes.
_HEIGHT, _WIDTH = 8, 16
_LANES, _THREADS = 8, 256
_CELLS, _PIXELS = _HEIGHT * _WIDTH, (_HEIGHT + 1) * (_WIDTH + 1)


class Problem(NamedTuple):
    """This holds all that a plan may know of a job, which is no size that varies by step."""

    types: tuple[DType, DType, DType, DType]  # They are of the value, grad, locations and weights.
    channels: int
    aligned_to: int
    is_convolution: bool = False

    def defines(self, threads: int, unroll: int, blocks: int) -> Defines:
        """Return the macros of points.cuh, and those of a kernel's loads and registers."""
        value, grad = self.types[:2]
        width = vector_width(max(value.itemsize, grad.itemsize), self.aligned_to, self.channels)
        most = WARP if self.is_convolution else tuning.MOST_LANES
        lanes = min(power_of_two_at_least(self.channels // width), most)
        names = "VALUE", "GRAD", "LOCATION", "WEIGHT"
        defines: Defines = dict(zip(names, map(c_type, self.types), strict=True))
        defines.update(THREADS=threads, LANES=lanes, WIDTH=width, UNROLL=unroll)
        defines["COLUMNS"] = int(self.is_convolution)
        # Sums of doubles or of eight halves take twice the registers.
        is_heavy = value.itemsize == 8 or width == 8
        defines["BLOCKS"] = max(blocks * 3 // 4 if is_heavy else blocks, 1)
        return defines | {"ONE_SLICE": int(lanes * width == self.channels)}


class Step(NamedTuple):
    """This holds a plan and says how its blocks divide the work of one head."""

    plan: Plan
    run: int = 1  # A block takes this many queries, entries or tiles.
    slices: int = 1  # This many blocks share their channels.

    def launch(self, runtime: Runtime, job: PointsJob, rows: int, fields: Fields) -> None:
        """Launch enough blocks for `rows` queries, entries or tiles on every head."""
        runs = ceil_div(rows, self.run)
        fields.update(slices=divisor(self.slices), runs=divisor(runs))
        self.plan.launch_each(runtime, job.images * runs * job.heads * self.slices, fields)


@planned
def plan_queries(problem: Problem, backward: bool, are_few: bool) -> Step:
    """Plan forward, or the gradients of the locations and weights."""
    defines = problem.defines(*(tuning.FEW_QUERIES if are_few else tuning.MANY_QUERIES))
    threads, lanes, width = [int(defines[name]) for name in ("THREADS", "LANES", "WIDTH")]
    defines["UNROLL"] = min(int(defines["UNROLL"]), lanes)
    if backward:
        plan = Plan("points/point_gradients.cu", "point_gradients", defines)
        return Step(plan, threads // lanes)
    plan = Plan("points/forward.cu", "points_forward", defines)
    return Step(plan, threads // lanes, ceil_div(problem.channels, lanes * width))


def shared_fields(job: PointsJob, locations: DeviceArray, weights: DeviceArray | None) -> Fields:
    """Return the fields that every kernel takes."""
    shapes: Fields = {"levels": len(job.points), "end_point": tuple(accumulate(job.points))}
    if isinstance(table := job.shapes, DeviceArray):
        shapes.update(table=table.pointer, type_code=type_code(table.dtype))
        shapes["row_stride"], shapes["column_stride"] = table.strides
    else:
        shapes["sizes"] = tuple([n for size in table for n in size])
    return {
        "locations": locations.pointer,
        "weights": weights and weights.pointer,
        "heads": divisor(job.heads),
        "points": divisor(sum(job.points)),
        "pixels": job.pixels,
        "channels": job.channels,
        "queries": job.queries,
        "shapes": shapes,
    }


@planned
def plan_gather(problem: Problem) -> tuple[Step, int, int]:
    """Plan the unsorted gather, and return it with the most points and pixels of a tile."""
    threads = tuning.GATHER[0]
    # A tap of doubles takes twice the shared memory.
    rounds = max(tuning.GATHER_ROUNDS * 4 // max(problem.types[0].itemsize, 4), 1)
    points = int(rounds * threads * tuning.TILE_FULLNESS)
    pixels = tuning.PIXELS_PER_THREAD * threads
    defines = problem.defines(*tuning.GATHER)
    defines.update(TILE_POINTS=points, LEAST_PIXELS=tuning.LEAST_PIXELS, MOST_PIXELS=pixels)
    defines.update(AHEAD=tuning.AHEAD, ROUNDS=rounds)
    return Step(Plan("points/few.cu", "points_gather", defines)), points, pixels


def _value_gradient_unsorted(
    runtime: Runtime, job: PointsJob, problem: Problem, out: DeviceArray, fields: Fields
) -> None:
    """Write all of `out` in one launch. `fields` has the other arrays."""
    step, tile_points, tile_pixels = plan_gather(problem)
    size, real = job.images * job.pixels * job.heads * job.channels, job.real
    sums = out if out.dtype == real else runtime.empty((size,), real, (real.itemsize,))
    fields.update(out=out.pointer, sums=sums.pointer)
    # Only the GPU knows the tiles. Nothing but speed depends on this estimate of them.
    dense = smallest(
        job.queries * sum(job.points) // tile_points, job.pixels // tuning.LEAST_PIXELS
    )
    tiles = (job.pixels // tile_pixels + dense) * 3 // 2 + len(job.points)
    step.launch(runtime, job, tiles, fields)


@planned
def plan_sort(step: str) -> Plan:
    defines: dict[str, str | int] = {"OWNED": tuning.SORTED_PER_THREAD, "THREADS": _DIGITS}
    return Plan("points/sort.cu", f"points_{step}", defines)


def integers(runtime: Runtime, count: int) -> DeviceArray:
    return runtime.empty((count,), INT32, (4,))


class Sort:
    """This holds the arrays that sort `count` entries of each head, and launches the sort.

    The caller fills in `unsorted`, and `counts` for the lowest digit. `buckets` is a multiple of 8
    above every entry's bucket. `spare` has room for the entries, and is free again afterwards.
    """

    def __init__(
        self, runtime: Runtime, heads: int, count: int, buckets: int, spare: DeviceArray
    ) -> None:
        self.runtime, self.heads, self.count, self.buckets = runtime, heads, count, buckets
        self.tiles = ceil_div(count, _DIGITS * tuning.SORTED_PER_THREAD)
        self.passes = int(ceil_div((buckets - 1).bit_length(), _DIGIT_BITS))
        self.counts = integers(runtime, heads * (self.tiles + 1) * _DIGITS)
        self.starts = integers(runtime, heads * buckets)
        self.entries = integers(runtime, 2 * heads * count)
        self._lists = self.entries, spare
        self.unsorted = self._lists[self.passes % 2]

    def launch(self) -> None:
        """Fill in the sorted `entries`, and the `starts` of the buckets."""
        fields: Fields = {"counts": self.counts.pointer, "starts": self.starts.pointer}
        fields.update(tiles=divisor(self.tiles), count=self.count, buckets=self.buckets)

        def launch(step: str, blocks_per_head: int, passes_left: int) -> None:
            source, target = self._lists[:: -1 if passes_left % 2 else 1]
            fields.update(source=source.pointer, target=target.pointer)
            plan_sort(step).launch_each(self.runtime, self.heads * blocks_per_head, fields)

        steps = [("count", self.tiles), ("scan", 1), ("sort", self.tiles)]
        for digit in range(self.passes):
            fields["shift"] = digit * _DIGIT_BITS
            for step, blocks in steps[digit == 0 :]:
                launch(step, blocks, self.passes - digit)
        launch("starts", self.buckets * WARP // _DIGITS, 0)


class Steps(NamedTuple):
    """This holds the kernels that list the points, sum pieces of each bucket and merge the sums."""

    listing: Step
    pieces: Step
    merge: Step
    piece: int  # A block of `pieces` takes at most this many points.
    slice: int  # A block takes this many channels.


@planned
def plan_steps(problem: Problem, strides: bool) -> Steps:
    """Plan the sorted gather. With `strides`, its blocks loop, since their count is a guess."""
    itemsize, channels = max(problem.types[0].itemsize, 4), problem.channels
    width = vector_width(
        itemsize, VECTOR_BYTES, channels, power_of_two_at_least(ceil_div(channels, _LANES))
    )
    rounds = max(tuning.PIECE_ROUNDS * 4 // itemsize, 1)
    unroll, blocks = tuning.PIECES
    defines = problem.defines(_THREADS, unroll, blocks) | {"LANES": _LANES, "WIDTH": width}
    listing = defines | {"LANES": 1, "WIDTH": 1, "OWNED": tuning.SORTED_PER_THREAD}
    row = min(_LANES * width, channels)
    defines["STRIDES"] = int(strides)
    defines.update(ROW=row, BLOCKS=blocks, ROUNDS=rounds, MERGED=tuning.MERGED_PER_GROUP)

    def step(file: str, name: str, run: int) -> Step:
        own = listing if file == "list" else defines
        return Step(Plan(f"points/{file}.cu", f"points_{name}", own), run)

    return Steps(
        step("list", "list", _THREADS * tuning.SORTED_PER_THREAD),
        step("many", "pieces", 1),
        step("many", "merge", _THREADS // _LANES * tuning.MERGED_PER_GROUP),
        rounds * _THREADS,
        row,
    )


def _buckets(job: PointsJob) -> tuple[int, int]:
    """Return an estimate of the levels' buckets, and a bound. Thin levels have the most."""
    if isinstance(job.shapes, DeviceArray):
        square = job.pixels // _CELLS + 2 * len(job.points)
        return square + square // 4, square + job.pixels // _HEIGHT
    count = sum([(height // _HEIGHT + 1) * (width // _WIDTH + 1) for height, width in job.shapes])
    return count, count


def _value_gradient_sorted(
    runtime: Runtime, job: PointsJob, problem: Problem, out: DeviceArray, fields: Fields
) -> None:
    """Sort the points, and then write all of `out`. `fields` has the other arrays."""
    steps = plan_steps(problem, isinstance(job.shapes, DeviceArray))
    heads, count = job.images * job.heads, job.queries * sum(job.points)
    likely, most = _buckets(job)
    buckets, slots = most + 8 & -8, ceil_div(count, steps.piece)
    rows = job.pixels * _PIXELS // _CELLS + slots * _PIXELS

    # As many slices of channels go at once as the limit on scratch allows.
    itemsize, slices = job.real.itemsize, ceil_div(job.channels, steps.slice)
    allowed = 16 * count + 2 * (job.queries + job.pixels) * job.channels * itemsize
    at_once = largest(smallest(allowed // (rows * steps.slice * itemsize), slices), 1)
    # The sums take the place of the list that the sort leaves behind.
    sums = integers(
        runtime, heads * largest(rows * at_once * steps.slice * itemsize // 4, 2 * count)
    )
    sort = Sort(runtime, heads, count, buckets, sums)
    fields.update(entries=sort.unsorted.pointer, counts=sort.counts.pointer)
    steps.listing.launch(runtime, job, count, fields)
    sort.launch()
    fields.update(entries=sort.entries.pointer, starts=sort.starts.pointer, buckets=buckets)
    fields.update(sums=sums.pointer, rows=rows, out=out.pointer)
    for first in range(0, slices, at_once):
        fields["first_channel"], own = first * steps.slice, min(at_once, slices - first)
        steps.pieces._replace(slices=own).launch(runtime, job, slots + likely, fields)
        steps.merge._replace(slices=own).launch(runtime, job, job.pixels, fields)


def _aligned(runtime: Runtime, array: DeviceArray, to: int) -> DeviceArray:
    """Return the array, or a copy if its address is not a multiple of `to`."""
    if not array.pointer % to:
        return array
    copy = runtime.empty(array.shape, array.dtype, array.strides)
    copying.copy(runtime, array, copy)
    return copy


def _has_few_queries(job: PointsJob) -> bool:
    return job.images * job.queries * job.heads <= gpu.MULTIPROCESSORS * tuning.FEW_HEADS


@planned
def plan_samples(problem: Problem, name: str) -> Step:
    """Plan a convolution's columns, or the gradients of its offsets and mask."""
    defines = problem.defines(*tuning.SAMPLES)
    lanes = int(defines["LANES"])
    defines["UNROLL"] = unroll = min(int(defines["UNROLL"]), lanes)
    return Step(Plan("points/columns.cu", name, defines), tuning.SAMPLES[0] // lanes * unroll)


def _as_points(
    job: ColumnsJob, value: DeviceArray, moves: list[Any], columns: DeviceArray
) -> tuple[PointsJob, Problem, Fields]:
    """Describe a tile of a convolution as attention on one level."""
    (offsets, mask), grid = moves, job.grid
    sizes = job.images, prod(job.sides), job.heads, job.channels, job.queries
    points = PointsJob(*sizes, (prod(grid.kernel),), (job.sides,), job.real)
    types = value.dtype, columns.dtype, offsets.dtype, (mask or offsets).dtype
    fields = shared_fields(points, offsets, mask)
    divisors = divisor(grid.size[1]), divisor(grid.kernel[1])
    fields["grid"] = *divisors, grid.stride, grid.padding, grid.dilation, job.first, prod(grid.size)
    # The vectors' width sets the order of a dot, so it must not depend on an address.
    return points, Problem(types, job.channels, VECTOR_BYTES, True), fields


class PointsEngine:
    """This runs both operators' sampling and its gradients on one runtime."""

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
            are_few = job.queries * max(job.points) <= tuning.FEW_POINTS
            launch = _value_gradient_unsorted if are_few else _value_gradient_sorted
            launch(self.runtime, job, problem, gradients.value, fields)

    def sample(
        self, job: ColumnsJob, value: DeviceArray, moves: list[Any], columns: DeviceArray
    ) -> None:
        self._each_sample("points_sample", job, value, moves, columns, {"out": columns.pointer})

    def sample_gradients(
        self,
        job: ColumnsJob,
        value: DeviceArray,
        moves: list[Any],
        grad: DeviceArray,
        gradients: list[Any],
    ) -> None:
        offsets, mask = [array and array.pointer for array in gradients]
        own = {"grad": grad.pointer, "grad_locations": offsets, "grad_weights": mask}
        self._each_sample("points_sample_gradients", job, value, moves, grad, own)

    def _each_sample(
        self,
        name: str,
        job: ColumnsJob,
        value: DeviceArray,
        moves: list[Any],
        columns: DeviceArray,
        own: Fields,
    ) -> None:
        """Launch a kernel of columns.cu, with its `own` fields."""
        value = _aligned(self.runtime, value, alignment(job.channels * value.dtype.itemsize))
        points, problem, fields = _as_points(job, value, moves, columns)
        fields.update(own, value=value.pointer)
        plan_samples(problem, name).launch(
            self.runtime, points, job.queries * points.points[0], fields
        )

    def spread(
        self, job: ColumnsJob, moves: list[Any], grad: DeviceArray, sums: DeviceArray
    ) -> None:
        points, problem, fields = _as_points(job, sums, moves, grad)
        _value_gradient_sorted(self.runtime, points, problem, sums, fields | {"grad": grad.pointer})
