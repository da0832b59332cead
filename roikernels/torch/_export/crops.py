"""This module composes `crop` from PyTorch's own operators, all in the type of the sums.

The number of samples depends on the regions, and all of them together can outgrow any memory. So a
loop takes a batch of regions at a time, which share their image and their numbers of samples.
`torch.onnx.export(dynamo=False)` can only keep a loop that is in TorchScript, so the functions that
the loop calls keep to that subset of Python.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]

from roikernels._core.crop import Cropping
from roikernels._geometry import crops, quads
from roikernels.torch._export.axes import TensorMath, constants, numbers
from roikernels.torch._export.compose import read_regions, spoiled
from roikernels.torch._export.warps import as_matrices
from roikernels.torch._ops.library import is_jit_tracing
from roikernels.torch._ops.memory import torch_type
from roikernels.torch._ops.private import while_loop

# A batch takes this many samples, which is about 100 MB of scratch, unless one region has more.
_BATCH_SAMPLES = 2**21


class _Job(NamedTuple):
    """This holds what the loop reads. Positions count from the picture's centre."""

    pictures: Tensor  # (N, C, H, W)
    regions: (
        Tensor  # (K, 14): the image, Sy, Sx, the used width, the value beyond it, and the matrix
    )
    rows: Tensor  # (h, 1)
    columns: Tensor  # (w,)
    edges: Tensor  # (3,): the x and y of the last pixel's centre, and the margin beyond it
    norms: Tensor  # (3, C, 1, 1, 1): the fill, the mean and the gain
    most_regions: Tensor  # A batch holds this many regions that take one sample per pixel.


_Tensors = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


class _Rule(NamedTuple):
    """This holds the choices that are made once, when the graph is built."""

    divides: bool
    replicate: bool
    fades: bool
    is_floating: bool


def _warps(cropping: Cropping, given: Tensor, sides: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the matrices, the used widths, and the samples per pixel down and across."""
    (height, width), corners = cropping.size, given.unbind(1)
    used = torch.full_like(corners[0], width)
    if cropping.kind.is_matrix:
        nine, least = crops.nine_numbers(corners), torch.finfo(given.dtype).eps
        matrix, corners, is_valid = crops.from_matrix(nine, height, width, least)
    else:
        if cropping.kind is crops.BOXES:
            corners = tuple([corners[n] for n in crops.BOX_CORNERS])
        if cropping.keep_aspect:
            used = quads.steps_across(TensorMath, corners, height, used)
        matrix, is_valid = crops.fit_to_corners(corners, height, used), quads.is_convex(corners)
    samples = [torch.ones_like(used)] * 2
    if cropping.antialias:
        counts = crops.sample_counts(TensorMath, corners, height, used, sides)
        samples = [torch.where(is_valid, count, 1.0) for count in counts]
    return as_matrices(matrix, is_valid), torch.where(is_valid, used, 0.0), samples


def _offsets(count: Tensor) -> Tensor:
    """Return where `count` samples lie along a pixel, from its centre."""
    whole = count.long().item()
    if not is_scripting():
        torch._check(whole >= 1)
    return (torch.arange(whole, device=count.device).to(count.dtype) + 0.5) / count - 0.5


def _coverage(position: Tensor, edge: Tensor, margin: Tensor, fades: bool) -> Tensor:
    """Return how much of each sample lies on the picture along one axis."""
    if fades:
        return (edge + 1 - position.abs()).clamp(0.0, 1.0)
    return (position.abs() <= edge + margin).to(position.dtype)


def _grid_sample(picture: Tensor, grid: Tensor) -> Tensor:
    if not is_scripting():  # noqa: SIM102 - TorchScript skips only this form of test
        if torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export():
            # Opset 20 renamed the bilinear mode, and the exporter keeps the old name inside a loop.
            shape = *picture.shape[:2], *grid.shape[1:3]
            return torch.onnx.ops.symbolic(
                "GridSample", (picture, grid), {"align_corners": 1}, dtype=grid.dtype, shape=shape
            )
    return torch.nn.functional.grid_sample(picture, grid, align_corners=True)


def _crops(
    job: _Job, rule: _Rule, picture: Tensor, regions: Tensor, down: Tensor, across: Tensor
) -> Tensor:
    """Return the (k, C, h, w) crops of some regions, sampled at the offsets `down` and `across`.

    The samples have the axes (Sy, Sx, k, h, w).
    """
    m = regions[:, 5:].reshape(-1, 3, 3, 1, 1)
    v, u = job.rows + down[:, None, None, None, None], job.columns + across[:, None, None, None]
    x = m[:, 0, 0] * u + (m[:, 0, 1] * v + m[:, 0, 2])
    y = m[:, 1, 0] * u + (m[:, 1, 1] * v + m[:, 1, 2])
    if rule.divides:
        depth = (m[:, 2, 0] * u + (m[:, 2, 1] * v + 1)).clamp(min=1e-20)
        x, y = x / depth, y / depth
    halves = job.edges[:2].clamp(min=0.5)
    grid = torch.stack([x / halves[0], y / halves[1]]).clamp(-1.0, 1.0).flatten(1).t()
    values = _grid_sample(picture, grid[None, None])
    values = values.reshape(picture.size(1), x.size(0), x.size(1), x.size(2), x.size(3), x.size(4))
    if rule.replicate:
        means = values.mean(1).mean(1)
    else:
        on = _coverage(x, job.edges[0], job.edges[2], rule.fades)
        on = on * _coverage(y, job.edges[1], job.edges[2], rule.fades)
        if rule.is_floating:  # An infinity at the edge must not reach the samples beyond it.
            values = values.masked_fill(on == 0, 0.0)
        means = (values * on).mean(1).mean(1) + (1 - on).mean(0).mean(0) * job.norms[0]
    is_used, blank = job.columns < regions[:, 3, None, None], regions[:, 4, None, None]
    return torch.where(is_used, (means - job.norms[1]) * job.norms[2], blank).transpose(0, 1)


def _add_batch(job: _Job, rule: _Rule, left: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """Crop the first region that is `left` and some that are like it, and strike them off."""
    first = job.regions.index_select(0, left.argmax(0, keepdim=True))[0]
    alike = left * ((job.regions[:, :3] - first[:3]).abs().sum(1) == 0).long()
    taken = alike * ((alike.cumsum(0) - 1) * first[1] * first[2] < job.most_regions).long()
    chosen = taken.nonzero()[:, 0]
    if not is_scripting():
        torch._check(chosen.size(0) >= 1)
    picture = job.pictures.index_select(0, first[:1].long()).to(output.dtype)
    regions, down, across = (
        job.regions.index_select(0, chosen),
        _offsets(first[1]),
        _offsets(first[2]),
    )
    return left - taken, output.index_put(
        [chosen], _crops(job, rule, picture, regions, down, across)
    )


def _add_batches(
    tensors: _Tensors,
    left: Tensor,
    output: Tensor,
    divides: bool,
    replicate: bool,
    fades: bool,
    is_floating: bool,
) -> Tensor:
    """Call `_add_batch` until no region is left. The tracer cannot pass a named tuple."""
    job, rule = _Job(*tensors), _Rule(divides, replicate, fades, is_floating)
    while bool(left.sum() > 0):
        left, output = _add_batch(job, rule, left, output)
    return output


def _loop(job: _Job, rule: _Rule, output: Tensor) -> Tensor:
    """Run `_add_batches`, in the form of loop that whatever is tracing can record."""
    left = torch.ones_like(job.regions[:, 0]).long()
    if is_jit_tracing():
        with warnings.catch_warnings(action="ignore"):  # The user did not ask for TorchScript.
            scripted: Callable[..., Tensor] = torch.jit.script(_add_batches)
            return scripted(job, left, output, *rule)
    if not torch.compiler.is_compiling():
        return _add_batches(job, left, output, *rule)
    return while_loop(
        lambda left, *_: left.sum() > 0,
        lambda left, output, *tensors: _add_batch(_Job(*tensors), rule, left, output),
        (left, output),
        tuple(job),
    )[1]


def crop(cropping: Cropping, picture: Tensor, named: dict[str, Any]) -> list[Tensor]:
    """Return the output, the matrices and the widths. `picture` has two to four axes."""
    real, (height, width) = torch_type(cropping.real), cropping.size
    # Without antialiasing one picture needs no loop, so that its graph has only static shapes.
    is_static, is_floating = (
        picture.dim() < 4 and not cropping.antialias,
        picture.is_floating_point(),
    )
    picture = picture.to(real) if is_static else picture
    picture = picture if picture.dim() > 2 else picture[..., None]
    picture = picture if picture.dim() > 3 else picture[None]
    regions, is_usable = read_regions(cropping, named, picture, real)
    like = regions.boxes
    lasts = torch.stack([numbers(picture.shape[axis], like)[-1] for axis in (2, 1)])
    matrix, used, samples = _warps(cropping, like, lasts.sum() + 2)

    output = like.new_zeros((like.shape[0], len(cropping.channels), height, width))
    if cropping.channels:
        edges, blank = lasts / 2, spoiled(torch.zeros_like(used), is_usable)
        centred = torch.cat([matrix[:, :2] - edges[:, None] * matrix[:, 2:], matrix[:, 2:]], 1)
        scalars = torch.stack([regions.image.to(real), *samples, used, blank], 1)
        norms = constants(cropping.fill + cropping.mean + cropping.gain, like)
        job = _Job(
            picture.permute(0, 3, 1, 2).index_select(1, constants(cropping.channels, like).long()),
            torch.cat([scalars, centred.flatten(1)], 1),
            numbers(height, like)[:, None],
            numbers(width, like),
            torch.cat([edges, quads.edge_margin(lasts.max() + 1)[None]]),
            norms.reshape(3, -1, 1, 1, 1),
            # Every batch copies the output, so a large output takes larger batches.
            (torch.ones_like(used).sum() / 16).clamp(min=_BATCH_SAMPLES / (height * width)),
        )
        fades, centre = crops.edge_rule(cropping, 0)[0], like.new_zeros(1)
        rule = _Rule(cropping.kind.numbers > 6, cropping.replicate, fades, is_floating)
        if is_static:
            output = _crops(job, rule, job.pictures, job.regions, centre, centre)
        else:
            output = _loop(job, rule, output)

    if cropping.dtype.kind == "u":
        output = torch.where(output > 0, output.clamp(max=255) + 0.5, 0.0)
    output = output if cropping.channels_first else output.permute(0, 2, 3, 1)
    extras = [spoiled(each, is_usable) for each in (matrix.float(), used.long())]
    return [output.to(torch_type(cropping.dtype)).contiguous(), *extras]
