"""This module composes the operators on rotated boxes and quads from PyTorch's own.

`x` is (N, C, H, W), and the crops are (K, C, PH, PW).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from roikernels._geometry import quads
from roikernels._geometry.warps import Perspective, Rotated
from roikernels.torch._export import tables
from roikernels.torch._export.axes import (
    Regions,
    Samples,
    TensorMath,
    broadcast,
    enumerated,
    locate,
    numbers,
    numbers_along,
    side_of,
)
from roikernels.torch._ops.library import is_jit_tracing
from roikernels.torch._ops.private import embedding_bag


def _lasts(maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """Return the map's last row and last column, as (K, 1, 1, 1)."""
    return [side_of(maps, axis, regions.level).to(regions.boxes.dtype) - 1 for axis in (0, 1)]


def _turned(bins: Sequence[Tensor], row: Tensor, column: Tensor) -> tuple[Samples, Samples, Tensor]:
    """Place the sample in that row and column of each rotated bin, and give its weight."""
    rows, top, tall, columns, left, wide, x, y, cos, sin, last_row, last_column = bins
    v, u = top + (row + 0.5) * tall / rows, left + (column + 0.5) * wide / columns
    down, across = y - u * sin + v * cos, x + u * cos + v * sin
    return locate(down, last_row, 1), locate(across, last_column, 1), 1 / (rows * columns)


def _sum_adaptive(table: tables.Table, bins: Sequence[Tensor]) -> Tensor:
    """Pool rotated bins that each have their own number of samples."""
    if is_jit_tracing() or torch.compiler.is_compiling():  # A box could ask for any number.
        raise NotImplementedError(
            "roi_align_rotated cannot be put in a graph of standard operators with adaptive "
            "sampling: set sampling_ratio, to 2 for example"
        )
    first, width, *bins = (a.flatten() for a in broadcast(table.first, table.width, *bins))
    columns, sums = bins[3].long(), []
    counts = bins[0].long() * columns
    for run in tables.runs(4 * counts):
        own, sample, starts = enumerated(counts[run])
        own, sample = run[own, None], sample[:, None]
        cell = [a.to(table.rows.dtype) for a in (sample // columns[own], sample % columns[own])]
        samples = _turned([a[own] for a in bins], *cell)
        weights, rows = tables.bilinear_taps(first[own], width[own], *samples)
        sums.append(embedding_bag(table.rows, rows.flatten(), 4 * starts, weights.flatten())[0])
    return tables.join_runs(sums, table)


def rotated(geometry: Rotated, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    x, y, *sizes, angle = regions.boxes.detach()[..., None, None, None].unbind(1)
    scale, count, bins = geometry.scales[0], geometry.samples, []
    for axis, total in enumerate(geometry.size):
        size = sizes[1 - axis] * scale
        size = size if geometry.aligned else size.clamp(min=1)
        width = TensorMath.divide(size, total)
        samples = torch.full_like(size, count) if count else width.ceil().clamp(min=0)
        bins += [samples, numbers_along(total, axis, x) * width - size / 2, width]
    bins += [centre * scale - (0.5 if geometry.aligned else 0.0) for centre in (x, y)]
    angle, table = -angle if geometry.clockwise else angle, tables.table_of(geometry, maps, regions)
    bins += [angle.cos(), angle.sin(), *_lasts(maps, regions)]
    if not count:
        return [_sum_adaptive(table, bins)]
    cell = [numbers_along(count, axis, x) for axis in (0, 1)]
    return [
        tables.sum_samples(table, *_turned([a[..., None, None] for a in bins], *cell), count**2)
    ]


def as_matrices(matrix: Sequence[Tensor], is_valid: Tensor) -> Tensor:
    """Stack eight vectors into (K, 3, 3) matrices, which are 0 where they are not valid."""
    stacked = torch.stack([*matrix, torch.ones_like(matrix[0])], 1)
    return torch.where(is_valid[:, None], stacked, 0.0).reshape(-1, 3, 3)


def perspective(geometry: Perspective, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """Return the crops, their masks, their matrices and their used widths."""
    height, width = geometry.size
    corners = (regions.boxes.detach() * geometry.scales[0]).unbind(1)
    steps, is_valid = torch.full_like(corners[0], width - 1), quads.is_convex(corners)
    if geometry.keep_aspect:
        steps = quads.steps_across(TensorMath, corners, height - 1, steps)
    matrix = as_matrices(quads.homography(corners, steps, height - 1), is_valid)
    used = torch.where(is_valid, steps + 1, 0.0)

    u, v = numbers(width, used), numbers(height, used)[:, None]
    points = quads.project(matrix.flatten(1)[:, :8, None, None, None].unbind(1), u, v)
    lasts = _lasts(maps, regions)
    margin = quads.edge_margin(torch.maximum(*lasts) + 1)
    down, across = (locate(points[1 - n], lasts[n], margin) for n in (0, 1))
    mask = down.kept & across.kept & (u < used[:, None, None, None])
    down, across = (
        Samples(*[a[..., None, None] for a in own]) for own in (down._replace(kept=mask), across)
    )
    crops = tables.sum_samples(tables.table_of(geometry, maps, regions), down, across, 1, 1)
    return [crops, mask, matrix, used.long()]
