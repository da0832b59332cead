"""Under these settings of the emulator, tiny inputs reach the seams of the CUDA kernels."""

from contextlib import contextmanager
from unittest.mock import patch

from tests.attention import kernels as attention
from tests.crops import kernels as crops
from tests.emulator import RUNTIME, emulate_cuda
from tests.overlaps import kernels as overlaps

USUAL = {}
SMALL_TILE = (4, 16, 4)
# Few blocks that stride over the work, 64-bit offsets, small tiles, short lists and queues.
SMALL = {
    "runtime": {"MAX_GRID": 2, "NARROW_OFFSETS": 0},
    "copying": {"TILE": 32},
    "boxes": {
        "LIST_THREADS": 64,
        "LIST_QUEUE": 96,
        "LIST_ENTRIES": 100,
        "LIST_ENTRIES_PER_BOX": 0,
        "ELEMENTS_PER_LIST_ENTRY": 2**62,
        "BOXES_TRIED_UNLISTED": 4,
        "SHARING_BLOCKS": 100,
    },
    "separable": {
        "PATCH_BINS": 3,
        "SLAB_GROUPS": 3,
        "MAX_TAPS": 8,
        "STAGE_SLOTS": 128,
        "SMALL_MAP_ELEMENTS": 0,
        "FEW_CHANNELS_TILE": SMALL_TILE,
        "ONE_CHANNEL_TILE": SMALL_TILE,
        "WEIGHTS": (6, 1),
        "CHUNKS_PER_TOTAL": 3,
    },
    "planes": {
        "ROWS_PER_MEMBER": 1,
        "BINS_PER_TURN": 4,
        "GATHER_TILE": (8, 8),
        "GATHER_SUM_BYTES": 16,
        "GATHER_ENTRIES": 32,
        "LEAST_HEAVY_GATHER": 1,
        "SCATTER_TILE_BYTES": 240,
        "WIDEST_SCATTER_TILE": 6,
        "UNCOMPENSATED_TERMS": 16,
    },
    "warp": {
        "BACKWARD_TILE": (4, 4),
        "BACKWARD_TILE_FEW_CHANNELS": (4, 8),
        "BACKWARD_SUM_BYTES": 16,
        "QUEUED_BOXES": 4,
        "BACKWARD_WEIGHTS": (4, 1),
    },
    "bin_max": {
        "CHANNELS_FIRST_TILE": (4, 8, 1),
        "CHANNELS_LAST_TILE": (4, 8, 8),
        "WEIGHTS": (16, 1),
    },
    "window": {
        "LEAST_TAPS_PER_WORKER": 1,
        "LEAST_TAPS_PER_SPLIT_WORKER": 1,
        "MOST_LANES": 4,
        "MOST_SPLITS": 8,
        "TILE_THREADS": 32,
        "TILE_BYTES": 6144,
        "LEAST_SPLIT_CHANNELS": 5,
        "LEAST_KERNEL_FOR_LONG_RUNS": (8, 8),
    },
    **attention.SMALL,
    **crops.SMALL,
    **overlaps.SMALL,
}
CRAMPED = {"reverse": True, "tuning": SMALL}
# Every window that is not a patch or a plane is split among threads and blocks.
SPLIT = CRAMPED | {"tuning": SMALL | {"window": SMALL["window"] | {"LONG_COLUMN": 0}}}
SETTINGS = {"usual": USUAL, "cramped": CRAMPED}


@contextmanager
def emulated(setting="usual"):
    """Emulate CUDA, and yield a function that lists the kernels launched so far."""
    with (
        emulate_cuda(**(SETTINGS | {"split": SPLIT})[setting]),
        patch.object(RUNTIME, "launch", wraps=RUNTIME.launch) as launch,
    ):
        yield lambda: [call.args[0].kernel for call in launch.call_args_list]
