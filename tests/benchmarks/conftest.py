import pytest

from tests.benchmarks.report import tables


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    timed = [benchmark for benchmark in config._benchmarksession.benchmarks if benchmark]
    if timed:
        terminalreporter.section("roikernels beside its peers")
        terminalreporter.write_line(tables([benchmark.as_dict() for benchmark in timed]))
