"""In the greedy sweep, each box that is kept drops those near it that it overlaps too much.

Boxes lie in a table by group and along a Z curve, so a run of them is close together. A tree holds
the bounds of the boxes, of their runs, of runs of those, and so on. Node `n` has the children
`16 n + 1` and on, one in each lane. Its bits in `left` say which of them still hold a box that has
been neither visited nor dropped.

A node has two vectors for each axis: the greatest value and minus the least, so that joining nodes
only takes maxima. The axes are the group, the x and y of the boxes' cores (`_core/overlap.py`), and
for rotated boxes the x and y of their centres.
"""

from typing import Any, NamedTuple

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
from roikernels._numba.simd.maxima import greatest
from roikernels._numba.simd.memory import assign, get, load
from roikernels._numba.simd.vectors import Lanes, Vector, at_least, zeros

_GROUP, _X, _Y, _CENTRE_X, _CENTRE_Y, _END = range(0, 12 * LANES, 2 * LANES)
_STACK = 8 * LANES  # The most boxes allowed, 2**30, make eight levels.
_VISITED, _FOUND = -1, -2  # These count the work so far, at the end of `Tree.stack`.
_NODES_PER_CALL = 2**21  # These take about a tenth of a second, after which Ctrl-C is noticed.


class Tree(NamedTuple):
    """This holds the boxes of some groups, and the state of their sweep."""

    keys: HostArray
    first_leaf: int
    bounds: HostArray
    records: HostArray
    left: HostArray
    positions: HostArray  # This is 1 more than each rank's position in the table, or 0 if absent.
    stack: HostArray
    kept: HostArray  # This gets the ranks of the boxes that are kept, for as long as it has room.

    def is_finished(self) -> bool:
        return bool(self.stack[_VISITED] == len(self.positions))

    def kept_ranks(self) -> HostArray:
        return self.kept[: self.stack[_FOUND]]


def empty_tree(keys: HostArray, boxes: HostArray, most_kept: int) -> Tree:
    """Allocate a tree for a run of the sorted keys of `boxes`."""
    leaves = -(-len(keys) // LANES)
    first_leaf = (LANES ** (((leaves - 1).bit_length() + 3) // 4) - 1) // (LANES - 1)
    node = _CENTRE_X if boxes.shape[1] == 4 else _END
    return Tree(
        keys,
        first_leaf,
        np.full((first_leaf + leaves) * node, -np.inf, boxes.dtype),
        np.zeros(leaves * RUN, boxes.dtype),
        np.zeros(first_leaf + leaves, np.int64),
        np.zeros(len(boxes), np.int32),
        np.zeros(_STACK + 2, np.int64),
        np.empty(min(len(keys), most_kept), np.int32),
    )


@inline
def _centre(boxes: HostArray, box: int, axis: int, turn: Any) -> Any:
    """Return half of a box's centre, so that no difference of two can overflow."""
    if turn is None:
        return get(boxes, 4 * box + axis) * 0.25 + get(boxes, 4 * box + 2 + axis) * 0.25
    return get(boxes, 5 * box + axis) * 0.5


@kernel
def write_keys(
    boxes: HostArray, turn: Any, labels: HostArray, cell_bits: int, rank_bits: int, keys: HostArray
) -> None:
    """Pack each box's label, its cell on the curve and its rank into one number."""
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
        assign(keys, box, (get(labels, box) << cell_bits | cell) << rank_bits | box)


@inline
def _write_range(bounds: HostArray, to: int, low: Any, high: Any) -> None:
    assign(bounds, to, high)
    assign(bounds, to + LANES, -low)


@inline
def _write_bounds(tree: Tree, to: int, at: int, turn: Any, margin: float) -> None:
    """Write the core of the box at `at` in the records. That of a box without area stays empty."""
    records = tree.records
    for axis in range(2):
        low, high = get(records, at + axis * LANES), get(records, at + (2 + axis) * LANES)
        field = to + 2 * axis * LANES
        if turn is None:
            if high > low:
                inset = high * margin - low * margin
                _write_range(tree.bounds, field + _X, low + inset, high - inset)
        elif high > 0:
            cos, sin = abs(get(records, at + 4 * LANES)), abs(get(records, at + 5 * LANES))
            reach = high * cos + get(records, at + (3 - axis) * LANES) * sin
            reach *= 1 + SLACK - 2 * margin
            _write_range(tree.bounds, field + _X, low - reach, low + reach)
            _write_range(tree.bounds, field + _CENTRE_X, low * 0.5, low * 0.5)


@inline
def _build(
    tree: Tree, boxes: HostArray, turn: Any, labels: HostArray, margin: float, zero: Vector
) -> None:
    """Fill the leaves from the keys, and then each node from its children."""
    bounds, left, size = tree.bounds, tree.left, _CENTRE_X if turn is None else _END
    rank_mask = 1
    while rank_mask < len(labels):
        rank_mask += rank_mask + 1
    for position in range(len(tree.keys)):
        rank, leaf = get(tree.keys, position) & rank_mask, tree.first_leaf + (position >> 4)
        to = leaf * size + (position & 15)
        write_record(tree.records, address_of(position), boxes, rank, turn)
        _write_bounds(tree, to, address_of(position), turn, margin)
        group = np.int32(get(labels, rank) + 2**23).view(
            np.float32
        )  # Each label is a distinct float.
        _write_range(bounds, to + _GROUP, group, group)
        assign(tree.positions, rank, position + 1)
        assign(left, leaf, (2 << (position & 15)) - 1)
    for node in range(len(left) - 1, 0, -1):
        if get(left, node):
            parent, lane = node - 1 >> 4, node - 1 & 15
            for field in range(0, size, LANES):
                value = greatest(load(bounds, node * size + field, zero))
                assign(bounds, parent * size + field + lane, value)
            assign(left, parent, get(left, parent) | 1 << lane)


@inline
def _remove(left: HostArray, node: int, bits: int) -> None:
    """Clear some children's bits in a node, and those of any ancestors that this empties."""
    while True:
        rest = get(left, node) & ~bits
        assign(left, node, rest)
        if rest or not node:
            return
        node, bits = node - 1 >> 4, 1 << (node - 1 & 15)


@inline
def _meets(bounds: HostArray, node: int, box: int, zero: Vector) -> Vector:
    """Return a mask of a node's children whose range on one axis meets that of a box."""
    above = load(bounds, node, zero) >= -get(bounds, box + LANES)
    return above & (load(bounds, node + LANES, zero) >= -get(bounds, box))


@inline
def _crosses_strip(tree: Tree, node: int, at: int, stretch: float, zero: Vector) -> Vector:
    """Return a mask of a node's children that may have a centre near a box's long axis.

    The core of a long, slanted box is far larger than the box. But the centre of any box that it
    drops lies within `stretch` of its short half-sides from that axis.
    """
    records, bounds = tree.records, tree.bounds
    half_width, half_height = get(records, at + 2 * LANES), get(records, at + 3 * LANES)
    cos, sin = get(records, at + 4 * LANES), get(records, at + 5 * LANES)
    nx, ny = (cos, sin) if half_width < half_height else (-sin, cos)
    # The second term covers rounding, and all lengths are halved as the centres are.
    limit = (min(half_width, half_height) + (half_width + half_height) * 2.0**-18) * stretch * 0.5
    x, y = get(records, at) * 0.5, get(records, at + LANES) * 0.5
    right = (load(bounds, node + _CENTRE_X, zero) - x) * nx
    left = (load(bounds, node + _CENTRE_X + LANES, zero) + x) * nx
    bottom = (load(bounds, node + _CENTRE_Y, zero) - y) * ny
    top = (load(bounds, node + _CENTRE_Y + LANES, zero) + y) * ny
    furthest = at_least(right, zero - left) + at_least(bottom, zero - top)
    minus_nearest = at_least(zero - right, left) + at_least(zero - bottom, top)
    return (furthest >= -limit) & (minus_nearest >= -limit)


@kernel
def sweep(
    tree: Tree,
    boxes: HostArray,
    turn: Any,
    labels: HostArray,
    threshold: float,
    margin: float,
    lanes: Lanes,
) -> None:
    """Go on visiting a tree's boxes by rank, for a while. The first call builds the tree."""
    bounds, left, stack, zero = tree.bounds, tree.left, tree.stack, zeros(lanes)
    size, stretch = _CENTRE_X if turn is None else _END, max(1 / threshold - 1, 1) * (1 + SLACK)
    rank, found, searched = stack[_VISITED], stack[_FOUND], 0
    if not rank:
        _build(tree, boxes, turn, labels, margin, zero)
    while rank < len(tree.positions) and searched < _NODES_PER_CALL:
        position, rank = get(tree.positions, rank) - 1, rank + 1
        leaf, lane = tree.first_leaf + (position >> 4), position & 15
        if position < 0 or not get(left, leaf) >> lane & 1:
            continue
        assign(tree.kept, found, rank - 1)
        found += 1
        if found == len(tree.kept):
            rank = len(tree.positions)
            break
        _remove(left, leaf, 1 << lane)
        box, own = leaf * size + lane, repeated(tree.records, address_of(position), zero)
        top = 1
        assign(stack, 0, 0)
        while top:
            top, searched = top - 1, searched + 1
            node = get(stack, top)
            meet = _meets(bounds, node * size + _GROUP, box + _GROUP, zero)
            meet = meet & _meets(bounds, node * size + _X, box + _X, zero)
            meet = meet & _meets(bounds, node * size + _Y, box + _Y, zero)
            if turn is not None:
                meet = meet & _crosses_strip(tree, node * size, address_of(position), stretch, zero)
            near = bits_of(meet) & get(left, node)
            if node < tree.first_leaf:
                while near:
                    assign(stack, top, node * LANES + 1 + trailing_zeros(near))
                    top, near = top + 1, near & near - 1
            elif near:
                others = run_at(tree.records, (node - tree.first_leaf) * RUN, zero)
                overlaps = overlap(own, others, turn, False, zero)
                _remove(left, node, near & bits_of(overlaps > threshold))
    stack[_VISITED], stack[_FOUND] = rank, found
