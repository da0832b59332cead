"""Which arrays of a played-back call share an allocation."""

import pytest

from roikernels._backends.cuda.packing import packed
from roikernels._device import Script
from roikernels._types import UINT8

MB = 1 << 20


@pytest.mark.parametrize(
    ("results", "workspace", "sizes", "homes"),
    [
        ([[MB - 9, 5]], 0, [MB + 256], [(1, 0), (1, MB)]),
        ([[MB], [MB]], 0, [MB, MB], [(1, 0), (2, 0)]),
        ([[MB], [9216], [2048]], 0, [MB, 11264], [(1, 0), (2, 0), (2, 9216)]),
        ([[9216], [256]], 0, [9216, 256], [(1, 0), (2, 0)]),
        ([[256], [2048], [2048]], 0, [2304, 2048], [(1, 0), (1, 256), (2, 0)]),
        ([[MB], [8]], MB // 16, [MB + MB // 16, 256], [(1, 0), (2, 0), (1, MB)]),
        ([[MB]], MB // 8, [MB, MB // 8], [(1, 0), (2, 0)]),
        ([], 256, [256], [(1, 0)]),
    ],
    ids=["list", "large", "small", "unequal", "grown", "workspace", "large workspace", "out"],
)
def test_no_array_holds_on_to_much_more_than_itself(results, workspace, sizes, homes):
    layouts = [[((size,), UINT8, (1,)) for size in group] for group in results]
    pointers = [(None, 0, array, 4) for array in range(1 + len(homes))]
    blocks, script = packed(Script(1, layouts, workspace, [], pointers))
    assert [block.size for block in blocks] == sizes
    assert [(block, at - 4) for _, _, block, at in script.pointers] == [(0, 0), *homes]
    placed = [(1 + n, array[0]) for n, block in enumerate(blocks) for array in block.arrays]
    assert placed == homes[: sum(map(len, results))]
