import pytest

from tests.backends import BACKENDS, gpu_count


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["numpy", "numba", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Each back end in turn, active for the whole test. See tests/backends.py."""
    with BACKENDS[request.param].activate():
        yield BACKENDS[request.param]
