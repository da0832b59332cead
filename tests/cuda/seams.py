"""Settings of the emulator under which tiny inputs reach the seams of the CUDA kernels."""

from contextlib import contextmanager
from unittest.mock import patch

from roikernels._backends.cuda.limits import Limits
from tests.emulator import RUNTIME, emulate_cuda

USUAL = {}
# Few blocks that stride over the work, small tiles, 64-bit offsets, and the last thread first.
CRAMPED = {"reverse": True, "limits": Limits(max_grid=2, narrow_offsets=0, small_tiles=True)}
SETTINGS = {"usual": USUAL, "cramped": CRAMPED}


@contextmanager
def emulated(setting="usual"):
    """Emulate CUDA, and yield a function that lists the kernels launched so far."""
    with (
        emulate_cuda(**SETTINGS[setting]),
        patch.object(RUNTIME, "launch", wraps=RUNTIME.launch) as launch,
    ):
        yield lambda: [call.args[0].kernel for call in launch.call_args_list]
