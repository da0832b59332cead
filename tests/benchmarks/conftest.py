import pytest

from tests.benchmarks.report import tables

collect_ignore = ["chart.py", "torch_peers.py"]  # they import extras, and hold no doctests


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    timed = [benchmark for benchmark in config._benchmarksession.benchmarks if benchmark]
    if timed:
        terminalreporter.section("roikernels beside its peers")
        terminalreporter.write_line(tables([benchmark.as_dict() for benchmark in timed]))
