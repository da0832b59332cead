from multiprocessing import spawn

import pytest

import roikernels
from roikernels.torch.mmcv import install


@pytest.fixture(autouse=True)
def _numpy_back_end():
    """This layer is the same over every back end, and this one has nothing to compile."""
    with roikernels.cpu_backend("numpy"):
        yield


@pytest.fixture(scope="session")
def ops():
    """`mmcv.ops`. The children of other tests are spared the installation."""
    pytest.importorskip("mmcv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spawn, "get_preparation_data", spawn.get_preparation_data)
        install()
    import mmcv.ops

    return mmcv.ops
