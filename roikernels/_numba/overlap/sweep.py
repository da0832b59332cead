"""In the greedy sweep, each box that is kept drops those near it that it overlaps too much.

Boxes lie in a table by group and along a Z curve, so a run of them is close together. A tree holds
the bounds of the boxes, of their runs, of runs of those, and so on. Node `n` has the children
`16 n + 1` and on. Its six vectors are their least x, y and group and their greatest, and its bits
in `left` say which of them still hold a box that has been neither visited nor dropped.
"""

from typing import Any

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.overlap import SLACK
from roikernels._numba.jit import inline, kernel
from roikernels._numba.overlap.records import (
    LANES,
    RUN,
    address_of,
    bits_of,
    overlap,
    repeated,
    run_at,
    write_record,
)
from roikernels._numba.private import trailing_zeros
from roikernels._numba.simd.memory import assign, get
from roikernels._numba.simd.vectors import Lanes, zeros

STACK = 8 * LANES  # The most boxes allowed, 2**30, make eight levels.
_HIGH = 3 * LANES  # A greatest value is this far after the least one.


@inline
def _centre(boxes: HostArray, box: int, axis: int, turn: Any) -> Any:
    if turn is None:
        return get(boxes, 4 * box + axis) * 0.25 + get(boxes, 4 * box + 2 + axis) * 0.25
    return get(boxes, 5 * box + axis) * 0.5


@kernel
def write_keys(
    boxes: HostArray, turn: Any, labels: HostArray, cell_bits: int, box_bits: int, keys: HostArray
) -> None:
    """Pack each box's label, its cell on the curve and its index into one number."""
    least, most = np.inf, -np.inf
    for at in range(2 * len(keys)):
        centre = _centre(boxes, at >> 1, at & 1, turn)
        least, most = centre if centre < least else least, centre if centre > most else most
    scale = 65535 / (most - least + 1e-30)
    for box in range(len(keys)):
        x = np.int64((_centre(boxes, box, 0, turn) - least) * scale)
        both = x | np.int64((_centre(boxes, box, 1, turn) - least) * scale) << 32
        both = (both | both << 8) & 0x00FF00FF00FF00FF
        both = (both | both << 4) & 0x0F0F0F0F0F0F0F0F
        both = (both | both << 2) & 0x3333333333333333
        both = (both | both << 1) & 0x5555555555555555
        cell = ((both | both >> 31) & 0xFFFFFFFF) >> 32 - cell_bits
        assign(keys, box, (get(labels, box) << cell_bits | cell) << box_bits | box)


@inline
def _write_bounds(tree: HostArray, to: int, table: HostArray, at: int, turn: Any) -> bool:
    """Write the upright bounds of one box, and return whether it has an area."""
    has_area = True
    for axis in range(2):
        low, high = get(table, at + axis * LANES), get(table, at + (2 + axis) * LANES)
        if turn is None:
            has_area &= high > low
        else:
            has_area &= high > 0
            cos, sin = abs(get(table, at + 4 * LANES)), abs(get(table, at + 5 * LANES))
            reach = (high * cos + get(table, at + (3 - axis) * LANES) * sin) * (1 + SLACK)
            low, high = low - reach, low + reach
        assign(tree, to + axis * LANES, low)
        assign(tree, to + axis * LANES + _HIGH, high)
    return has_area


@inline
def _join(tree: HostArray, left: HostArray, node: int) -> None:
    """Give a node's parent its bounds."""
    to = address_of(node - 1)
    for field in range(0, _HIGH, LANES):
        low, high, bits = np.inf, -np.inf, get(left, node)
        while bits:
            at = node * RUN + field + trailing_zeros(bits)
            own_low, own_high = get(tree, at), get(tree, at + _HIGH)
            low, high = own_low if own_low < low else low, own_high if own_high > high else high
            bits &= bits - 1
        assign(tree, to + field, low)
        assign(tree, to + field + _HIGH, high)
    assign(left, node - 1 >> 4, get(left, node - 1 >> 4) | 1 << (node - 1 & 15))


@inline
def _remove(left: HostArray, node: int, bits: int) -> None:
    """Clear some children's bits in a node, and those of any ancestors that this empties."""
    while True:
        rest = get(left, node) & ~bits
        assign(left, node, rest)
        if rest or not node:
            return
        node, bits = node - 1 >> 4, 1 << (node - 1 & 15)


@kernel
def sweep(
    boxes: HostArray,
    turn: Any,
    labels: HostArray,
    keys: HostArray,  # sorted
    box_bits: int,
    order: HostArray,
    threshold: float,
    first_leaf: int,
    reals: HostArray,  # scratch: a run for each node, then one for each leaf's records
    integers: HostArray,  # zeros: one for each node, one for each box, and the stack
    kept: HostArray,
    lanes: Lanes,
) -> int:
    """Build the tree, visit the boxes in `order`, and return how many it wrote to `kept`."""
    count, zero = len(keys), zeros(lanes)
    nodes = first_leaf + (count + 15 >> 4)
    tree, left, records, places, stack = reals, integers, nodes * RUN, nodes, nodes + count
    for position in range(count):
        box, at = get(keys, position) & (1 << box_bits) - 1, address_of(position)
        leaf, to = first_leaf + (position >> 4), first_leaf * RUN + at
        write_record(reals, records + at, boxes, box, turn)
        has_area = _write_bounds(tree, to, reals, records + at, turn)
        # Each label is a distinct float.
        group = np.int32(get(labels, box) + 2**23).view(np.float32)
        assign(tree, to + 2 * LANES, group)
        assign(tree, to + 2 * LANES + _HIGH, group)
        assign(integers, places + box, position if has_area else -1)
        assign(left, leaf, get(left, leaf) | has_area << (position & 15))
    for node in range(nodes - 1, 0, -1):
        if get(left, node):
            _join(tree, left, node)

    found = 0
    for visit in range(count):
        box = get(order, visit)
        position = get(integers, places + box)
        leaf, bit = first_leaf + (position >> 4), 1 << (position & 15)
        if position >= 0 and not get(left, leaf) & bit:
            continue
        assign(kept, found, box)
        found += 1
        if found == len(kept):
            break
        if position < 0:
            continue
        _remove(left, leaf, bit)
        own = repeated(reals, records + address_of(position), zero)
        x1, y1, groups, x2, y2, _ = repeated(tree, first_leaf * RUN + address_of(position), zero)
        # To be dropped, a box must share over the threshold's fraction of each side.
        if turn is None:
            across, down = (
                (x2 - x1) * (threshold * (1 - SLACK)),
                (y2 - y1) * (threshold * (1 - SLACK)),
            )
            x1, y1, x2, y2 = x1 + across, y1 + down, x2 - across, y2 - down
        top = stack + 1
        assign(integers, stack, 0)
        while top > stack:
            top -= 1
            node = get(integers, top)
            b = run_at(tree, node * RUN, zero)
            meet = (x1 <= b[3]) & (x2 >= b[0]) & (y1 <= b[4]) & (y2 >= b[1])
            near = bits_of(meet & (groups <= b[5]) & (groups >= b[2])) & get(left, node)
            if node < first_leaf:
                while near:
                    assign(integers, top, node * LANES + 1 + trailing_zeros(near))
                    top, near = top + 1, near & near - 1
            elif near:
                others = run_at(reals, records + (node - first_leaf) * RUN, zero)
                overlaps = overlap(own, others, turn, False, zero)
                _remove(left, node, near & bits_of(overlaps > threshold))
    for rest in range(found, len(kept)):
        assign(kept, rest, -1)
    return found
