import gc
import os

import pytest

from tests.backends import BACKENDS, gpu_count

# Slow tests load these, which need more than the `test` extra. The search for doctests must not.
collect_ignore_glob = ["attention/models.py", "*/stubbed_checks.py"]


def pytest_collection_finish():
    """Compilers allocate so much that the collector would scan PyTorch over and over."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Compiling is what takes time, so a back end that compiles runs only a chosen few quickly."""
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend in ("numba", "emulator") and not item.get_closest_marker("quick"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _refuse_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _refuse_skip(report):
    if report.skipped and os.environ.get("REQUIRE_EVERY_TEST"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip: {report.longrepr}"
    return report


@pytest.fixture(params=["numpy", "numba", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Each back end in turn, active for the whole test. See tests/backends.py."""
    with BACKENDS[request.param].activate():
        yield BACKENDS[request.param]
