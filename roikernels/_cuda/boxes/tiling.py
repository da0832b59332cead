"""Lists the boxes of each tile, for the kernels whose blocks own tiles. See boxes/tiles.cuh."""

import ctypes
import math
from typing import NamedTuple

from roikernels._core.device import Fields, Runtime, Shape
from roikernels._core.geometry import RoiGeometry
from roikernels._core.types import UINT8
from roikernels._cuda.boxes.normalise import MAX_LEVELS, Boxes, BoxList, Size
from roikernels._cuda.boxes.problem import Problem
from roikernels._cuda.launching import (
    Constant,
    Defines,
    Divisor,
    Plan,
    c_type,
    ceil_div,
    constant,
    divisor,
)
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import boxes as tuning
from roikernels._cuda.tuning import runtime as gpu

ENTRY_BYTES = 16  # of a ListedTile, and of a Share
TEAM = 8  # as in boxes/tile_lists.cu


class TileLists(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("tiles", "shares", "boxes", "arrivals", "partials")],
        ("tile_count", ctypes.c_int64),
        *[(name, ctypes.c_int32) for name in ("share_count", "capacity", "box_count")],
        ("slabs", Divisor),
    )


# What the parameters of a tiled kernel start with.
TILED_FIELDS = (("lists", TileLists), ("first_block", ctypes.c_int64))


class Reach(ctypes.Structure):
    _fields_ = (
        ("scales", Constant * MAX_LEVELS),
        ("offset_scale", Constant),
        *[(name, ctypes.c_float) for name in ("before", "after", "least_size")],
    )


class LevelTiles(ctypes.Structure):
    _fields_ = (
        ("first_tile", ctypes.c_int64),
        ("first_row", ctypes.c_int64),
        ("map", Size),
        ("down", ctypes.c_int32),
        ("across", ctypes.c_int32),
    )


class ListParams(ctypes.Structure):
    _fields_ = (
        ("lists", TileLists),
        ("boxes", BoxList),
        ("bounds", ctypes.c_void_p),
        ("largest_offsets", ctypes.c_void_p),
        ("images", ctypes.c_int32),
        *[(name, ctypes.c_int32) for name in ("block_rows", "block_columns", "blocks_across")],
        ("levels", LevelTiles * MAX_LEVELS),
        ("tile_height", Divisor),
        ("tile_width", Divisor),
        ("reach", Reach),
        *[(name, ctypes.c_int32) for name in ("first_level", "level_count", "bad_image")],
        *[(name, ctypes.c_int32) for name in ("most_shares", "box_weight", "least_unit")],
        ("bins_weight", ctypes.c_float),
    )


class Weights(NamedTuple):
    """A kernel's costs, in a unit of its own."""

    box: int  # of a box on each tile that it can touch
    least_heavy: int  # a lighter tile neither starts early nor is shared
    bins: int  # of a box, on all its tiles together


def reach_of(geometry: RoiGeometry, first_level: int) -> Reach:
    before, after, least_size, offset_scale = geometry.reach()
    scales = geometry.scales[first_level : first_level + MAX_LEVELS]
    return Reach(tuple(map(constant, scales)), constant(offset_scale), before, after, least_size)


class Tiling:
    """How one kernel cuts maps of any size into tiles of `slabs` blocks each.

    A block's sums take `block_bytes`. Without `weights` no tile is shared. An empty `tile` comes
    with each call. With `every_box`, a tile lists all boxes of its image, and the first tile
    the bad ones.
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
        geometry = problem.geometry
        params = ListParams(reach=reach_of(geometry, first_level), first_level=first_level)
        params.level_count = min(len(geometry.scales) - first_level, MAX_LEVELS)
        params.bad_image = 0 if every_box else -1
        if every_box:
            params.reach.before = params.reach.after = math.inf
        self.weights = weights = weights or Weights(0, 1, 0)
        params.box_weight, params.least_unit, params.bins_weight = weights
        params.most_shares = tuning.MOST_SHARES
        defines: Defines = {
            "REAL": c_type(problem.real),
            "THREADS": tuning.LIST_THREADS,
            "QUEUE": tuning.LIST_QUEUE,
        }
        self.plan = Plan("boxes/tile_lists.cu", "tile_lists", defines, params)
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
        places = at, at + tiles * ENTRY_BYTES, at + lists_at, at + arrivals_at, at + partials_at
        lists = *places, tiles, shares, capacity, count, divisor(self.slabs)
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
        """Whether tiles that are whole maps repay a launch that lists their boxes."""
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
        """As `launch`, for tiles that are whole maps and try every box."""
        lists = {"tile_count": images, "box_count": boxes.total, "slabs": divisor(self.slabs)}
        plan.launch_each(runtime, images * self.slabs, fields | {"lists": lists}, shared_bytes)


def has_long_sums(shape: Shape, boxes: int, terms_per_box: int) -> bool:
    """Whether so many terms can fall on one pixel that a float32 total would drift."""
    images, _, height, width = shape
    return (
        boxes > tuning.LONG_SUM
        or terms_per_box > tuning.LONG_SUM
        or boxes * terms_per_box > tuning.LONG_SUM * tuning.MOST_SHARES
        or boxes * terms_per_box > tuning.LONG_AVERAGE_SUM * images * height * width
    )
