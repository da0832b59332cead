"""Runs on_gpu.sh without a GPU, so that a slip in it does not cost a turn on one."""

import os
import re
import subprocess
import sys

import pytest

from tests.backends import require_emulator
from tests.operators.processes import ROOT

ONE_TEST = (
    "tests/test_flat_baseline.py::test_it_matches_the_reference[iounet-forward-nchw-float32-cuda]"
)
ROWS, SPARED = ("tracker", "global"), ("backward", "forward-nchw")
DESELECT = "--deselect=tests/benchmarks/test_gpu.py::test_gpu[{}-{}"
# It runs the command after its four options for memcheck, and reports a fault for racecheck.
SANITIZER = '#!/bin/sh\n[ "$2" = memcheck ] && shift 4 && exec "$@"\nexit 1\n'


def test_every_step_runs_and_a_failure_stops_none(tmp_path):
    for module in ("cupy", "torchvision", "pytest_benchmark"):
        pytest.importorskip(module)
    require_emulator()
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "REHEARSE": "1",
        "PYTEST_XDIST_WORKER": "",  # or pytest-benchmark would time nothing
        "ROWS": " ".join(ROWS),
        "TESTS": ONE_TEST,
        "CHECKED": ONE_TEST,
        "PYTEST_ADDOPTS": " ".join(DESELECT.format(row, case) for row in ROWS for case in SPARED),
    }
    command, folder = [ROOT / "tests/on_gpu.sh", "the results"], tmp_path / "the results"
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, timeout=900)

    written = {path.name: path.read_text() for path in folder.iterdir()}
    verdicts = dict(re.findall(r"^(.+): (.+), \d+ s$", written["summary.txt"], re.MULTILINE))
    assert (verdicts.pop("racecheck"), run.returncode) == ("FAILED (1)", 1)
    assert set(verdicts.values()) == {"passed"}, "\n".join(written.values())
    assert {ONE_TEST, "memcheck", "roi benchmarks", "sweep of global"} <= set(verdicts)
    assert "skipped" not in written["tests.log"] + written["benchmarks.log"]
    assert "no GPU: a rehearsal" in written["tables.md"]
    assert re.search(r"Tracker step .* (flat|torchvision)", written["tables.md"])
    assert re.search(r"Global .* float16 .* pytorch", written["tables.md"])
    assert re.search(r"tuning_\w+\.\w+ \d+ -> \d+: [\d.]+x as fast", written["sweep.txt"])
