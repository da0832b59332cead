"""`python -m roikernels`, and a copy of the package that nobody can write to."""

import re
import shutil
import sys

import numpy as np
import pytest

import roikernels
from roikernels import __main__ as self_check
from roikernels._ops.backends import _load
from roikernels._ops.operators import RECORDS
from tests.backends import gpu_count
from tests.operators.processes import ROOT, run_python

pytestmark = pytest.mark.slow


def test_it_reports_versions_and_each_back_end():
    pytest.importorskip("numba")
    printed = run_python("-m", "roikernels", seconds=600)
    assert f"roikernels {roikernels.__version__}\n" in printed
    assert f"numpy {np.__version__}\n" in printed
    assert re.search(f"^numpy: usable; {len(RECORDS)} operators run", printed, re.MULTILINE)
    assert re.search(f"^numba: usable .* {len(RECORDS)} operators agree", printed, re.MULTILINE)
    verdict = "usable .* agree" if gpu_count() else "not usable: .*(pip install|nvidia-smi)"
    assert re.search(f"^cuda: {verdict}", printed, re.MULTILINE)


def test_it_says_how_to_get_numba(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "numba", None)
    _load.cache_clear()
    assert self_check.main() == 0
    assert re.search("numba: not usable: .*pip install numba", capsys.readouterr().out)


def test_it_notices_wrong_numbers(monkeypatch, capsys):
    pytest.importorskip("numba")
    from roikernels._numba import bin_max

    monkeypatch.setattr(bin_max, "backward", lambda grad, places, sums: sums.fill(0))
    assert self_check.main() == 1
    assert "numba: WRONG results\n  roi_pool_backward is off" in capsys.readouterr().out


def test_an_installation_with_no_writable_folder_works(tmp_path):
    """A file in a folder's place stops root too, which permissions would not."""
    pytest.importorskip("numba")
    package = tmp_path / "roikernels"
    shutil.copytree(ROOT / "roikernels", package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in list(package.rglob("__init__.py")):
        (module.parent / "__pycache__").touch()
    blocked = str(package / "__pycache__" / "nowhere")
    program = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import numpy as np, roikernels as rk
with rk.cpu_backend("numba"):
    print(rk.__file__, rk.max_pool(np.arange(4.0).reshape(1, 1, 4), 2).tolist())
"""
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), blocked)
    printed = run_python("-c", program, seconds=120, **folders)
    assert printed == f"{package / '__init__.py'} [[[1.0, 3.0]]]\n"
    assert not list(tmp_path.rglob("*.nbc"))
