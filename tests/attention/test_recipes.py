"""The manual's recipes for GroundingDINO, ultralytics and `rfdetr`. See recipes.py."""

from importlib.util import find_spec

import pytest

from tests.operators.processes import run_python

OFFLINE = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}


@pytest.mark.slow
@pytest.mark.parametrize("package", ["groundingdino", "rfdetr", "ultralytics"])
def test_a_recipe_keeps_the_results_and_reaches_our_kernels(package, tmp_path):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    settings = {"YOLO_CONFIG_DIR": str(tmp_path), "ROIKERNELS_CPU_BACKEND": "numpy", **OFFLINE}
    printed = run_python("-m", "tests.attention.recipes", package, seconds=300, **settings)
    assert printed.split()[-1] == "checked"
