"""Launches points/few.cu: the gradient of the value in one kernel, as under a decoder."""

from roikernels._core.device import DeviceArray, Fields, Runtime
from roikernels._core.points import PointsJob
from roikernels._cuda.launching import Plan, planned
from roikernels._cuda.points.plans import PointsParams, Problem, Step
from roikernels._cuda.replay.symbols import smallest
from roikernels._cuda.tuning import points as tuning


def suits(job: PointsJob) -> bool:
    return job.queries * max(job.points) <= tuning.FEW_POINTS


@planned
def plan_gather(problem: Problem) -> tuple[Step, int, int]:
    """Return the step, and the most points and pixels that it puts in a tile."""
    threads = tuning.GATHER[0]
    # A tap of doubles takes twice the shared memory.
    rounds = max(tuning.GATHER_ROUNDS * 4 // max(problem.types[0].itemsize, 4), 1)
    points, pixels = (
        int(rounds * threads * tuning.TILE_FULLNESS),
        tuning.PIXELS_PER_THREAD * threads,
    )
    defines = problem.defines(*tuning.GATHER)
    defines.update(TILE_POINTS=points, LEAST_PIXELS=tuning.LEAST_PIXELS, MOST_PIXELS=pixels)
    defines.update(AHEAD=tuning.AHEAD, ROUNDS=rounds)
    return Step(Plan("points/few.cu", "points_gather", defines, PointsParams())), points, pixels


def launch(
    runtime: Runtime, job: PointsJob, problem: Problem, out: DeviceArray, fields: Fields
) -> None:
    """Write all of `out`. `fields` has the other arrays."""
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
