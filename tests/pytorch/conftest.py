import pytest

import roikernels


@pytest.fixture(autouse=True)
def _numpy_back_end():
    """This layer is the same over every back end, and this one has nothing to compile."""
    with roikernels.cpu_backend("numpy"):
        yield
