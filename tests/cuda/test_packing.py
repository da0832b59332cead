"""Which arrays of a played-back call share an allocation."""

import pytest

from roikernels._backends.cuda.packing import packed
from roikernels._device import Script
from roikernels._types import UINT8


@pytest.mark.parametrize(("workspace", "sizes"), [(256, [4608, 8]), (300, [4352, 8, 300])])
def test_only_a_small_workspace_joins_a_result(workspace, sizes):
    def layout(size):
        return (size,), UINT8, (1,)

    pointers = [(None, array, array, 4) for array in range(5)]
    script = Script(1, [[layout(4000), layout(256)], [layout(8)]], workspace, [], pointers)
    blocks, moved = packed(script)
    assert [block.size for block in blocks] == sizes
    scratch = (1, 4356) if len(sizes) == 2 else (3, 4)
    assert [p[2:] for p in moved.pointers] == [(0, 4), (1, 4), (1, 4100), (2, 4), scratch]
