"""NumPy copies between layouts and types by itself."""

import numpy as np

from roikernels._core.device import HostArray


def copy(source: HostArray, target: HostArray) -> None:
    np.copyto(target, source, casting="unsafe")
