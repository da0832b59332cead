"""Runs on_gpu.sh without a GPU, so that a slip in it does not cost a turn on one."""

import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import roikernels
from tests.backends import require_emulator
from tests.benchmarks.cases import GPU_CASES, Case
from tests.benchmarks.peers import peers_of
from tests.benchmarks.results import load
from tests.operators.processes import ROOT

pytestmark = pytest.mark.slow

ONE_TEST = (
    "tests/test_flat_baseline.py::test_it_matches_the_reference[iounet-forward-nchw-float32-cuda]"
)
ROWS, SPARED = ("tracker", "global"), ("backward", "forward-nchw")
DESELECT = "--deselect=tests/benchmarks/test_gpu.py::test_gpu[{}-{}"
# It runs the command after its six options for memcheck, and reports a fault for racecheck.
SANITIZER = """#!/bin/sh
[ "$2 $3 $4" = "memcheck --report-api-errors no" ] && shift 6 && exec "$@"
exit 1
"""
# It stands for Python, and for every other program. Those that match $HANG are deaf, like NVRTC.
PROGRAM = """#!/bin/bash
[[ $2 == *"print(*"* ]] && exec "$REAL_PYTHON" "$@"
echo "$(date +%s.%N) $*" >>"$CALLS"
trap "" INT TERM
[[ $* =~ $HANG ]] && exec sleep "$HANG_SECONDS"
[[ $* =~ ${CRASH:-^$} ]] && kill -KILL $$
exit 0
"""


def install(path, text):
    path.write_text(text)
    path.chmod(0o755)


def run_without_work(folder, **settings):
    """The script's status and summary, and when each of its commands began. It has two cores."""
    for name in "python3", "nvidia-smi", "compute-sanitizer":
        install(folder / name, PROGRAM)
    install(folder / "nproc", "#!/bin/sh\necho 2\n")
    environment = os.environ | {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "PYTHON": "python3",
        "REAL_PYTHON": sys.executable,
        "CALLS": str(folder / "calls"),
        "TESTS": "a.py b.py",
        "HANG": "^$",
        **settings,
    }
    run = subprocess.run([ROOT / "tests/on_gpu.sh", folder], env=environment, timeout=120)
    calls = re.findall(r"^([\d.]+) (.*)", (folder / "calls").read_text(), re.MULTILINE)
    began = {command: float(at) for at, command in calls}
    return run.returncode, (folder / "summary.txt").read_text(), began


def first_with(began, part):
    return min(at for command, at in began.items() if part in command)


def test_late_precompiling_ends_at_once_and_fails_nothing(tmp_path):
    start = time.time()
    settings = {"ROWS": "stem video global", "HANG": "--compile$", "HANG_SECONDS": "30"}
    status, summary, began = run_without_work(tmp_path, DEADLINE="3", **settings)
    assert (
        first_with(began, "test_gpu.py") - start < 3 + 2
    )  # a second, and the time to start programs
    assert status == 0
    assert re.search(r"sweep of stem: left for later, \d s", summary)
    assert "sweep of global: left for later, not begun" in summary
    assert "compiling global: passed" in summary


def test_slow_tests_hold_up_no_compiling_and_the_fpn_rows_lead(tmp_path):
    _, summary, began = run_without_work(tmp_path, HANG="[ab].py$", HANG_SECONDS="3")
    assert first_with(began, "global --compile") < first_with(began, "a.py") + 3
    assert re.findall(r"^sweep of (\w+)", summary, re.MULTILINE)[:2] == ["fpn_box", "fpn_mask"]
    assert list(dict.fromkeys(case.name for case in GPU_CASES))[:2] == ["fpn_box", "fpn_mask"]


def test_a_compiler_that_dies_early_fails_the_run(tmp_path):
    status, summary, _ = run_without_work(tmp_path, ROWS="stem", CRASH="--compile$")
    assert status == 1
    assert "compiling the sweep of stem: FAILED (137)" in summary


_CRASHING = """
import os

def test_measured(benchmark):
    benchmark.pedantic(int)
    benchmark.extra_info["table"] = "kept"

def test_crashing():
    os._exit(9)
"""


def test_a_crash_loses_no_earlier_result(tmp_path):
    pytest.importorskip("pytest_benchmark")
    (tmp_path / "test_crash.py").write_text(_CRASHING)
    options = ["-p", "tests.benchmarks.conftest", "--save-each=saved.json"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_XDIST_WORKER": ""}
    run = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, env=environment)
    (record,) = load([tmp_path / "saved.json"])
    assert (run.returncode, record["extra_info"]) == (9, {"table": "kept"})
    assert record["stats"]["median"] > 0


def test_a_peer_whose_channels_last_backward_is_wrong_is_checked_on_a_copy(monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchvision")
    from tests.benchmarks import test_gpu

    def faulty(x, avg_pool2d=torch.nn.functional.avg_pool2d, **options):
        return avg_pool2d(x, **options) * (1 if x.is_contiguous() else 2)

    case = Case("inception", "backward", "nhwc")
    data, peer = case.data(True), peers_of(case, "gpu")["pytorch"]
    monkeypatch.setattr(torch.nn.functional, "avg_pool2d", faulty)
    monkeypatch.setattr(test_gpu, "REHEARSAL", True)
    side = SimpleNamespace(wait=lambda: None, upload=torch.from_numpy)
    timed = peer.call(data.map(side.upload), "backward")
    with roikernels.cpu_backend("numpy"):
        want = data.call("backward")()
    monkeypatch.setattr(test_gpu, "expected", lambda case: want)
    test_gpu.check_peer(peer, case, side, timed)
    want *= 2  # what the timed call gives
    with pytest.raises(AssertionError, match="off by"):
        test_gpu.check_peer(peer, case, side, timed)


def test_every_step_runs_and_a_failure_stops_none(tmp_path):
    for module in ("cupy", "torchvision", "pytest_benchmark"):
        pytest.importorskip(module)
    require_emulator()
    install(tmp_path / "compute-sanitizer", SANITIZER)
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
    assert re.search(r"of 3 calls(.|\n)*deformable_attention.* flat", written["tables.md"])
    assert re.search(r"Global .* float16 .* pytorch", written["tables.md"])
    assert re.search(r"tuning\.\w+\.\w+ \d+ -> \d+: [\d.]+x as fast", written["sweep.txt"])
