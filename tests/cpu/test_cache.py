"""Numba's kernels on disk: what makes them stale, and what happens when the files are bad."""

import errno
import importlib
import os
import re
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.operators.processes import ROOT, run_python

numba = pytest.importorskip("numba")

from roikernels._numba import cache, jit  # noqa: E402


def double(values):
    values[0] *= 2


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def compilations(*dtypes):
    """Run the kernel as a new process would, and count the signatures that it compiled."""
    kernel = jit.kernel(double)
    for dtype in dtypes:
        values = np.array([3], dtype)
        kernel(values)
        assert values[0] == 6
    return len(kernel.stats.cache_misses)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "altered": lambda path: path.write_bytes(path.read_bytes().replace(b"double", b"treble")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_replaced(folder, damage):
    assert [compilations(float), compilations(float)] == [1, 0]
    (path,) = folder.rglob("*.nbc")
    DAMAGE[damage](path)
    assert [compilations(float), compilations(float)] == [1, 0]


def test_an_unreadable_file_is_passed_over(folder):
    """A folder in its place stops root too, which permissions would not."""
    compilations(float)
    (path,) = folder.rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert compilations(float) == 1
    assert list(path.parent.iterdir()) == [path]


def test_another_signatures_code_is_never_run(folder):
    compilations(float, int)
    first, second = folder.rglob("*.nbc")
    shutil.copy(first, second)
    assert compilations(float, int) == 1


def test_a_baked_cache_is_read_where_nothing_can_be_written(folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    compilations(float)
    for name in "open", "mkdir":
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert [compilations(float), compilations(int), compilations(int)] == [0, 1, 1]


def test_a_kernel_goes_to_the_first_folder_that_takes_it(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(cache, "_folders", lambda: [tmp_path / "file" / "a", tmp_path / "b"])
    assert [compilations(float), compilations(float)] == [1, 0]


def test_a_full_disk_leaves_nothing_behind(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert compilations(float) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [path for path in folder.rglob("*") if path.is_file()]


def engine(name):
    return importlib.import_module(f"roikernels._numba.{name}")


def digests():
    """Of one kernel of each engine. A shared loop gets its engine's tuple, as in a call."""
    gather, spread = engine("boxes.gathering")._gather, engine("boxes.spreading")._spread
    kernels = {
        "separable": (gather, engine("separable").Pooling),
        "separable_backward": (spread, engine("separable").Pooling),
        "bin_max": (gather, engine("bin_max").Maxima),
        "warp": (gather, engine("warp").Warping),
        "pictures": (engine("crop.sampling").sample_warped, None),
        "taps": (engine("geometry.upright").tabulate, None),
        "warps": (engine("geometry.warps").tabulate, None),
        "crops": (engine("crop").tabulate, None),
        "deformable": (engine("deformable")._deform, None),
        "window": (engine("window.lines").pool, None),
    }
    found = {}
    for name, (kernel, kind) in kernels.items():
        signature = (numba.typeof(kind(*[0] * len(kind._fields))),) if kind else ()
        found[name] = kernel._cache._entry(signature, kernel.targetctx.codegen())[1]
    return found


@pytest.mark.parametrize(
    ("edited", "stale"),
    [
        ("window/rows.py", "window"),
        ("_geometry/windows.py", "window"),
        ("_geometry/precise.py", "taps"),
        ("_geometry/quads.py", "warps crops"),
        ("_geometry/crops.py", "crops"),
        ("_geometry/align.py", "taps"),
        ("_geometry/whole_pixels.py", "taps deformable"),
        ("_geometry/deformable.py", "taps deformable"),
        ("_geometry/ragged.py", ""),
        ("separable/__init__.py", "separable separable_backward"),
        ("_numba/bin_max.py", "bin_max"),
        ("_numba/deformable.py", "deformable"),
        ("grids.py", "warp pictures warps crops"),
        ("boxes/taps.py", "separable separable_backward bin_max taps"),
        ("_numba/copying.py", "separable separable_backward bin_max warp"),
    ],
)
def test_an_edit_makes_stale_just_the_kernels_that_use_it(monkeypatch, edited, stale):
    before, read = digests(), cache._read
    monkeypatch.setattr(cache, "_read", lambda path: read(path) + b"#" * path.match(edited))
    assert [name for name, digest in digests().items() if digest != before[name]] == stale.split()


def test_an_imported_constant_counts_as_source(monkeypatch):
    before = digests()
    monkeypatch.setattr(engine("warp"), "LEAST_DEPTH", 0.5)
    assert [name for name, digest in digests().items() if digest != before[name]] == ["warp"]


GLOBAL_POOL = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy as np, roikernels as rk
from roikernels._numba.window.forward import whole_volumes

x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
with rk.cpu_backend("numba"):
    print(*[getattr(rk, f"adaptive_{kind}_pool")(x, 1).item() for kind in sys.argv[2:]])
print(len(whole_volumes.stats.cache_misses))
"""


@pytest.mark.slow
def test_processes_that_start_together_share_a_cache_that_follows_edits(tmp_path):
    package = tmp_path / "roikernels"
    shutil.copytree(ROOT / "roikernels", package, ignore=shutil.ignore_patterns("__pycache__"))
    settings = {"seconds": 200, "NUMBA_CACHE_DIR": os.fspath(tmp_path / "cache")}

    def run(*kinds):
        return run_python("-c", GLOBAL_POOL, tmp_path, *kinds, **settings).split()

    def edit(name, old, new):
        path = Path(package, "_numba", name)
        path.write_text(path.read_text().replace(old, new))

    with ThreadPoolExecutor() as starter:
        assert list(starter.map(run, ["max", "avg"])) == [["15.0", "1"], ["7.5", "1"]]
    edit("grids.py", "STRETCH = 64", "STRETCH = 32")
    assert run("max", "avg") == ["15.0", "7.5", "0"]
    edit("window/rows.py", "so_far + value", "so_far + value + value")
    mean, compiled = run("avg")
    assert (float(mean) > 7.5, compiled) == (True, "1")


@pytest.mark.slow
def test_the_guides_settings_bake_kernels_for_any_cpu_with_avx2(tmp_path):
    (line,) = re.findall("ENV (.*)", (ROOT / "docs/guide/deploying.md").read_text())
    settings = dict(pair.split("=") for pair in line.split()) | {"NUMBA_CACHE_DIR": str(tmp_path)}
    another_host = "import llvmlite.binding as b; b.get_host_cpu_name = lambda: 'skylake'"
    for start, compiled in ("", "1"), (another_host, "0"):
        printed = run_python("-c", start + GLOBAL_POOL, ROOT, "max", seconds=200, **settings)
        assert printed.split() == ["15.0", compiled]


TRAINING = """
import numpy as np, roikernels as rk
from numba.core import event

rng = np.random.default_rng(0)
with event.install_recorder("numba:compile") as compiled:
    for step in range(60):
        x = np.ones((2, 32, *rng.integers(6, 150, 2)), np.float32)
        corners = rng.uniform(0, 5, (rng.choice([1, 5, 300]), 2))
        sizes = rng.uniform(1, rng.choice([3, 150]), corners.shape)
        boxes = np.c_[rng.integers(2, size=len(corners)), corners, corners + sizes]
        rk.roi_align_backward(rk.roi_align(x, boxes, 7), x, boxes, 7)
        rk.avg_pool_backward(rk.avg_pool(x, 3, 2, 1), x, 3, 2, 1)
        rk.max_pool(x, 3, 2, 1), rk.max_pool(x, 3, 2, 1, return_indices=True)
        print(len(compiled.buffer))
"""


@pytest.mark.slow
def test_changing_sizes_compile_nothing_after_the_first_step(tmp_path):
    settings = {"NUMBA_CACHE_DIR": os.fspath(tmp_path), "ROIKERNELS_CPU_BACKEND": "numba"}
    (count,) = set(run_python("-c", TRAINING, seconds=300, **settings).split())
    assert int(count) > 0
