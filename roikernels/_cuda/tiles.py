"""This module lists the boxes that touch each tile of a map, as boxes/tiles.cuh describes.

A backward kernel needs no atomics because each of its blocks owns a tile and adds up those boxes.
"""

import math
from typing import NamedTuple

from roikernels._core.device import Fields, Runtime, Shape
from roikernels._core.types import UINT8
from roikernels._cuda.boxes import MAX_LEVELS, Boxes, Problem
from roikernels._cuda.launching import (
    Defines,
    Plan,
    c_type,
    ceil_div,
    constant,
    divisor,
)
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import boxes as tuning
from roikernels._cuda.tuning import runtime as gpu

ENTRY_BYTES = 16  # A ListedTile and a Share each take this much.
TEAM = 8  # This many lanes list one tile, as in boxes/tile_lists.cu.


class Weights(NamedTuple):
    """This holds a kernel's costs, in any one unit, by which work is balanced among blocks."""

    box: int  # A box costs this on each tile that it can touch.
    least_heavy: int  # A tile that costs less neither starts early nor is shared among blocks.
    bins: int  # A box's bins cost this on all its tiles together.


class Tiling:
    """This says how one kernel cuts maps of any size into tiles, and launches that kernel.

    A tile takes `slabs` blocks, one for each run of channels, and a block's sums take
    `block_bytes`. Without `weights` no tile's boxes are shared among blocks. If `tile` is empty,
    each launch gives its own. With `every_box`, a tile lists all boxes of its image, and the first
    tile also lists the invalid ones.
    """

    __slots__ = ("block_bytes", "most_blocks", "plan", "slabs", "tile", "weights")

    def __init__(
        self,
        problem: Problem,
        tile: Shape,
        slabs: int,
        block_bytes: int,
        weights: Weights | None,
        first_level: int = 0,
        every_box: bool = False,
    ) -> None:
        self.tile, self.slabs, self.block_bytes = tile, slabs, block_bytes
        self.weights = weights = weights or Weights(0, 1, 0)
        before, after, least_size, offset_scale = problem.geometry.reach()
        if every_box:
            before = after = math.inf
        scales = problem.geometry.scales[first_level : first_level + MAX_LEVELS]
        defines: Defines = {
            "REAL": c_type(problem.real),
            "THREADS": tuning.LIST_THREADS,
            "QUEUE": tuning.LIST_QUEUE,
        }
        self.plan = Plan(
            "boxes/tile_lists.cu",
            "tile_lists",
            defines,
            reach=(tuple(map(constant, scales)), constant(offset_scale), before, after, least_size),
            first_level=first_level,
            level_count=len(scales),
            bad_image=0 if every_box else -1,
            most_shares=tuning.MOST_SHARES,
            box_weight=weights.box,
            least_unit=weights.least_heavy,
            bins_weight=weights.bins,
        )
        self.most_blocks = min(
            tuning.LIST_BLOCKS_PER_MULTIPROCESSOR * gpu.MULTIPROCESSORS, gpu.MAX_GRID
        )

    def launch(
        self,
        runtime: Runtime,
        plan: Plan,
        fields: Fields,
        boxes: Boxes,
        shapes: tuple[Shape, ...],
        bounds: int = 0,
        largest_offsets: int = 0,
        tile: Shape = (),
        shared_bytes: int = 0,
    ) -> None:
        """List the boxes, and launch `plan` with those lists and its other `fields`."""
        tile_height, tile_width = tile or self.tile
        images, channels, _, _ = shapes[0]
        levels = []
        rows = tiles = pixels = widest = 0
        for _, _, height, width in shapes:
            down, across = ceil_div(height, tile_height), ceil_div(width, tile_width)
            levels.append((tiles, rows, (height, width), down, across))
            rows += images * down
            tiles += images * down * across
            pixels += height * width
            widest = largest(widest, across)
        count, elements, shares = boxes.total, images * channels * pixels, 0
        box_weight, least_heavy, bins = self.weights
        if count * (box_weight + bins) >= least_heavy:
            fitting = (tuning.PARTIAL_BYTES + elements) // self.block_bytes
            wanted = 2 * (smallest(fitting, tuning.SHARING_BLOCKS) // self.slabs)
            shares = smallest(count * (tiles // images * box_weight + bins) // least_heavy, wanted)
        entries = tuning.LIST_ENTRIES + tuning.LIST_ENTRIES_PER_BOX * count
        entries += elements // tuning.ELEMENTS_PER_LIST_ENTRY
        capacity = smallest(entries // tiles + 1, count)

        partials = shares // 2 * self.slabs
        partials_at = (tiles + shares) * ENTRY_BYTES
        arrivals_at = partials_at + partials * self.block_bytes
        lists_at = arrivals_at + 4 * partials
        memory = runtime.empty((lists_at + 4 * tiles * capacity,), UINT8, (1,))
        at = memory.pointer
        pointers = at, at + tiles * ENTRY_BYTES, at + lists_at, at + arrivals_at, at + partials_at
        lists = *pointers, tiles, shares, capacity, count, divisor(self.slabs)
        # Blocks take whole rows, unless there are so few that each team could have a tile.
        teams = self.plan.block[0] // TEAM
        across = largest(smallest(self.most_blocks // rows, ceil_div(widest, teams)), 1)
        block_rows = ceil_div(rows, self.most_blocks)
        listing = {
            "lists": lists,
            "boxes": boxes,
            "bounds": bounds,
            "largest_offsets": largest_offsets,
            "images": images,
            "block_rows": block_rows,
            "block_columns": ceil_div(widest, across),
            "blocks_across": across,
            "levels": tuple(levels),
            "tile_height": divisor(tile_height),
            "tile_width": divisor(tile_width),
        }
        self.plan.launch(runtime, ceil_div(rows, block_rows) * across, listing)
        blocks = (shares + tiles) * self.slabs
        plan.launch_each(runtime, blocks, fields | {"lists": lists}, shared_bytes)

    def needs_lists(self, boxes: Boxes, images: int) -> bool:
        """Return whether tiles that are whole maps repay a launch that lists their boxes."""
        return images > 1 and boxes.total > tuning.BOXES_TRIED_UNLISTED

    def launch_unlisted(
        self,
        runtime: Runtime,
        plan: Plan,
        fields: Fields,
        boxes: Boxes,
        images: int,
        shared_bytes: int,
    ) -> None:
        """Launch `plan` on tiles that are whole maps, each of which tries every box."""
        lists = {"tile_count": images, "box_count": boxes.total, "slabs": divisor(self.slabs)}
        plan.launch_each(runtime, images * self.slabs, fields | {"lists": lists}, shared_bytes)


def has_long_sums(shape: Shape, boxes: int, terms_per_box: int) -> bool:
    """Return whether so many terms can fall on one pixel that a float32 total would drift."""
    images, _, height, width = shape
    return (
        boxes > tuning.LONG_SUM
        or terms_per_box > tuning.LONG_SUM
        or boxes * terms_per_box > tuning.LONG_SUM * tuning.MOST_SHARES
        or boxes * terms_per_box > tuning.LONG_AVERAGE_SUM * images * height * width
    )
