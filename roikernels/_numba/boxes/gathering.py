"""Every RoI engine reads the features through this loop, which calls `visit_box` on each box.

The maps are (N, C * groups, H, W) and the crops (K, C, PH, PW). A thread owns, for a run of boxes,
one group and one block of channels of their crops.

Channels-last features are read in place. Channels-first ones are transposed, a block of channels
at a time and only where boxes lie, into a ring of rows that stays in cache as the boxes move down
the map. If that would move more than the boxes read, lanes are fetched one by one instead. A few
channels, or those of an odd view, are taken one at a time, in place.
"""

from typing import Any, NamedTuple

import numpy as np

from roikernels._core.backend import Batch
from roikernels._core.device import DType, HostArray
from roikernels._core.layout import has_channels_last
from roikernels._core.types import INT64
from roikernels._numba.boxes.slabs import (
    BOTTOM,
    LEFT,
    RIGHT,
    TOP,
    VECTOR_CHANNELS,
    Crop,
    Crops,
    Maps,
    Slab,
    Summary,
    bins_of_group,
    crop_of,
    crops_of,
    maps_of,
    slab_of,
)
from roikernels._numba.copying import AHEAD, in_order, transpose
from roikernels._numba.jit import as_int64, inline, kernel
from roikernels._numba.simd.memory import BLOCK, assign, get, workspace
from roikernels._numba.simd.vectors import Lanes, Vector, lanes_for, lanes_of, zeros
from roikernels._numba.threads import run_shared, threads_for

_STRETCH = 32  # Where boxes are sparse, this many pixels of a row are transposed together.
_RUN = 1024  # Where they are dense about this many are, since short runs defeat the prefetcher.
_STAGING_COST = 0.3  # Transposing an element costs this share of fetching it alone.


class GatherPlan(NamedTuple):
    """A work item is a run of boxes, one group or all, and `block` channels."""

    run: int
    image: HostArray
    extents: HostArray
    groups: int
    block: int
    ring_rows: int  # This is a power of two, or 0 to read in place.
    shift: int  # A stretch has 2**shift pixels.
    band: int  # This many rows are transposed together: a power of two if they are whole, else 1.
    writes_crops: bool


def visit_box(
    geometry: Any, k: int, part: int, slab: Slab, crop: Crop, zero: Vector, scratch: HostArray
) -> None:
    """Do an engine's work on one box. Each engine supplies its own version with `implements`.

    `part` numbers the group and the block of channels.
    """
    raise NotImplementedError


@inline
def _stage(
    x: Maps, source: Slab, plan: GatherPlan, k: int, ring: HostArray, held: HostArray, lanes: int
) -> Slab:
    """Bring a box's pixels into the ring.

    `held` has the offset of each stretch's source row plus 1, or 0 where the ring is empty.
    """
    extents, mask = plan.extents, max(plan.ring_rows - 1, 0)
    ahead = as_int64(AHEAD) if x.width >> plan.shift == 0 else 2 * x.per_row
    first, stop = extents[k, LEFT] >> plan.shift, -(-extents[k, RIGHT] >> plan.shift)
    for y in range(extents[k, TOP] & -plan.band, extents[k, BOTTOM], plan.band):
        for stretch in range(first, stop):
            row = source.base + y * x.per_row
            if held[y & mask, stretch] != row + 1:
                held[y & mask, stretch] = row + 1
                right = min((stretch + 1) << plan.shift, x.width)
                left = max(min(stretch << plan.shift, right - BLOCK), 0)
                at, to = row + left, ((y & mask) * x.width + left) * lanes
                pixels = (min(plan.band, x.height - y) - 1) * x.width + right - left
                transpose(
                    x.data, at, x.per_channel, ring, to, lanes, source.channels, pixels, ahead
                )
    return Slab(
        ring, as_int64(0), as_int64(0), mask, x.width * lanes, lanes, as_int64(1), source.channels
    )


@kernel
def _gather(
    first: int,
    stop: int,
    geometry: Any,
    plan: GatherPlan,
    x: Maps,
    crops: Crops,
    lanes: Lanes,
    ring: HostArray | None,
    held: HostArray,
    buffer: HostArray | None,
    scratch: HostArray,
) -> None:
    """Visit each item's boxes. Without a ring or a buffer, maps or crops are used in place."""
    step, bins = as_int64(len(lanes)), crops.rows * crops.columns
    block = plan.block if ring is None else step
    blocks = -(-x.channels // block)
    # `held` is reset when the number of channels changes, since a view's blocks can share an
    # address.
    staged = 0
    for item in range(first, stop):
        run, part = divmod(item, x.groups // plan.groups * blocks)
        group, channel = part // blocks, part % blocks * block
        count, own_bins = (
            min(block, x.channels - channel),
            bins_of_group(crops, x, group, plan.groups),
        )
        for n in range(held.size if count != staged else 0):
            assign(held, n, 0)
        staged = count
        for k in range(run * plan.run, min((run + 1) * plan.run, len(plan.image))):
            slab = slab_of(x, get(plan.image, k), group, plan.groups, channel, count)
            if ring is not None and plan.ring_rows:
                slab = _stage(x, slab, plan, k, ring, held, step)
            crop = crop_of(crops, x, k, own_bins, channel, buffer, step, k)
            planes = (crops.box[k] * x.channels + channel) * bins
            if buffer is not None and not plan.writes_crops:
                transpose(
                    crops.data,
                    planes,
                    bins,
                    buffer,
                    as_int64(0),
                    step,
                    count,
                    bins,
                    as_int64(AHEAD),
                )
            visit_box(geometry, k, part, slab, crop, zeros(lanes), scratch)
            if buffer is not None and plan.writes_crops:
                transpose(
                    buffer, as_int64(0), step, crops.data, planes, bins, bins, count, as_int64(0)
                )


class Gathering:
    """This plans one batch. Position-sensitive crops of many channels must be channels-last."""

    def __init__(
        self, batch: Batch[Any], x: HostArray, crops: HostArray, summary: Summary, dtype: DType
    ) -> None:
        maps, image = maps_of(x, crops.shape[1]), batch.image
        # This bound on the images in use only feeds an estimate of cost.
        images = min(image.item(-1) - image.item(0) + 1, len(image))
        whole, reads = images * maps.height * maps.width, summary.reads / maps.groups
        is_wide = maps.channels >= VECTOR_CHANNELS
        if is_wide and 1 not in (maps.per_channel, maps.per_pixel) and reads > x[:, 0].size / 4:
            is_last = maps.groups == 1 and has_channels_last(x.shape, x.strides)
            maps = maps_of(in_order(x, is_last), maps.channels)
        self.maps, self.crops, self.batch = maps, crops_of(crops, batch.box), batch
        self.reads, self.ring_rows, self.shift, self.band = (
            summary.reads,
            0,
            maps.width.bit_length(),
            1,
        )
        is_direct = maps.per_channel == 1 < maps.channels and self.crops.channels_last
        self.has_ring = is_wide and not is_direct and 1 in (maps.per_channel, maps.per_pixel)
        self.lanes = (
            lanes_for(dtype, maps.channels) if is_direct or self.has_ring else lanes_of(dtype, 1)
        )
        self.block = len(self.lanes) if self.has_ring else maps.channels
        self.groups = 1 if self.has_ring else maps.groups
        self.parts = maps.groups // self.groups * -(-maps.channels // self.block)
        covered = summary.area + _STRETCH * summary.rows
        if self.has_ring and maps.per_pixel == 1 and reads > _STAGING_COST * min(covered, whole):
            if covered <= whole:
                self.shift = _STRETCH.bit_length() - 1
            elif maps.per_row == maps.width:
                self.band = 1 << (_RUN // maps.width).bit_length()
            # A box can meet this many bands.
            bands = (summary.tallest + 2 * self.band - 2) // self.band
            self.ring_rows = self.band << max(bands - 1, 0).bit_length()

    def run(self, geometry: Any, writes_crops: bool = True, scratch: Any = (0, np.int8)) -> None:
        """Visit every box. `scratch` is the shape and type of each thread's scratch."""
        maps, crops, lanes, image = self.maps, self.crops, len(self.lanes), self.batch.image
        bins = len(image) * crops.rows * crops.columns
        work = (self.reads / 4 + bins) * max(maps.channels * (1 if lanes > 1 else 8), 8)
        # A run that is split transposes some rows twice, so do that only to feed the threads.
        wanted = threads_for(work) * (4 if self.ring_rows else 32)
        run = -(-len(image) // -(-wanted // self.parts))
        staging = self.groups, self.block, self.ring_rows, self.shift, self.band
        plan = GatherPlan(run, image, self.batch.geometry.extents, *staging, writes_crops)
        rows = min(self.ring_rows, maps.height)
        ring_size = rows * maps.width * lanes + self.has_ring  # A size of 0 would mean no ring.
        buffer_size = crops.rows * crops.columns * lanes * (lanes > 1 and not crops.channels_last)

        def allocate() -> tuple[HostArray | None, ...]:
            ring = workspace(ring_size, maps.data.dtype)
            held = np.empty((rows, -(-maps.width >> self.shift)), INT64)
            return ring, held, workspace(buffer_size, crops.data.dtype), np.zeros(*scratch)

        items = -(-len(image) // run) * self.parts
        most = (maps.data.size + crops.data.size + 2**22) // (ring_size + buffer_size + 1)
        arguments = geometry, plan, maps, crops, self.lanes
        run_shared(_gather, items, work, *arguments, scratch=allocate, most_threads=most)
