"""Lays the arrays of a script out in few allocations, since each costs as much as a launch."""

from math import prod
from typing import NamedTuple

from roikernels._backends.cuda.launching import aligned
from roikernels._device import Script, Shape
from roikernels._layout import dense_strides

# Memory lives as long as any array in its block, so these bound what one array can hold on to.
_WORKSPACE_SHARE = 1 / 16  # of the result that it joins
_SMALL_BYTES = 256 << 10  # of a block whose results have separate lives
_SMALL_SHARE = 1 / 16  # of such a block, for the least of them


class Block(NamedTuple):
    """One allocation, with the start, shape, type and strides of each result in it.

    CuPy makes an array soonest from a scalar type, and with None for the strides of C order.
    """

    size: int
    arrays: list[tuple[int, Shape, type, Shape | None]]


def packed(script: Script) -> tuple[list[Block], Script]:
    """The allocations, and the script whose arrays are its inputs and then those."""
    blocks: list[Block] = []
    homes = [(number, 0) for number in range(script.input_count)]
    least = 0  # the size of the smallest group of results in the last block
    for layouts in script.results:
        sizes = [aligned(prod(shape) * dtype.itemsize) for shape, dtype, _ in layouts]
        least = min(least, sum(sizes))
        if not blocks or not _may_share(blocks[-1].size + sum(sizes), least):
            blocks.append(Block(0, []))
            least = sum(sizes)
        for (shape, dtype, strides), size in zip(layouts, sizes, strict=True):
            start, arrays = blocks[-1]
            is_plain = 0 not in shape and strides == dense_strides(shape, dtype.itemsize, False)
            arrays.append((start, shape, dtype.type, None if is_plain else strides))
            homes.append((script.input_count + len(blocks) - 1, start))
            blocks[-1] = Block(start + size, arrays)

    if workspace := script.workspace_bytes:
        if blocks and workspace <= blocks[0].size * _WORKSPACE_SHARE:
            homes.append((script.input_count, blocks[0].size))
            blocks[0] = Block(blocks[0].size + workspace, blocks[0].arrays)
        else:
            homes.append((script.input_count + len(blocks), 0))
            blocks.append(Block(workspace, []))

    pointers = [
        (words, word, homes[array][0], homes[array][1] + offset)
        for words, word, array, offset in script.pointers
    ]
    return blocks, script._replace(pointers=pointers)


def _may_share(size: int, least: int) -> bool:
    return size <= _SMALL_BYTES and least >= size * _SMALL_SHARE
