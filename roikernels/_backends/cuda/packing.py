"""Lays the arrays of a script out in few allocations, since each costs half as much as a launch."""

from math import prod
from typing import NamedTuple

from roikernels._backends.cuda.launching import aligned
from roikernels._device import DType, Script, Shape
from roikernels._layout import dense_strides

# A workspace that joins a result lives as long as that does, so it must be this much smaller.
_RESULT_OVER_WORKSPACE = 16


class Block(NamedTuple):
    """One allocation, with the start, shape, type and strides of each result in it."""

    size: int
    arrays: list[tuple[int, Shape, DType, Shape | None]]  # CuPy is quicker with None for C order


def packed(script: Script) -> tuple[list[Block], Script]:
    """The allocations, and the script whose arrays are its inputs and then those."""
    blocks: list[Block] = []
    homes = [(number, 0) for number in range(script.input_count)]
    for layouts in script.results:
        size, arrays = 0, []
        for shape, dtype, strides in layouts:
            start = aligned(size)
            is_plain = 0 not in shape and strides == dense_strides(shape, dtype.itemsize, False)
            arrays.append((start, shape, dtype, None if is_plain else strides))
            homes.append((script.input_count + len(blocks), start))
            size = start + prod(shape) * dtype.itemsize
        blocks.append(Block(size, arrays))

    if workspace := script.workspace_bytes:
        if blocks and blocks[0].size >= workspace * _RESULT_OVER_WORKSPACE:
            start = aligned(blocks[0].size)
            homes.append((script.input_count, start))
            blocks[0] = Block(start + workspace, blocks[0].arrays)
        else:
            homes.append((script.input_count + len(blocks), 0))
            blocks.append(Block(workspace, []))

    pointers = [
        (words, word, homes[array][0], homes[array][1] + offset)
        for words, word, array, offset in script.pointers
    ]
    return blocks, script._replace(pointers=pointers)
