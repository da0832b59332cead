"""The examples run as a user runs them, and get the right answers."""

import re
import runpy

import numpy as np
import pytest

from tests.operators.processes import ROOT, run_python


@pytest.fixture(autouse=True)
def _extras():
    pytest.importorskip("matplotlib")
    pytest.importorskip("skimage")


def run_example(name, figure):
    from matplotlib.image import imread

    printed = run_python(f"examples/{name}.py", str(figure), seconds=300, PYTHONPATH=str(ROOT))
    assert re.search(r"(CUDA|Numba|NumPy) on .*\n.* in [\d.]+ ms", printed)
    assert imread(figure).std() > 0.1, "the figure is blank"
    return printed


def test_refining_finds_the_target(tmp_path):
    printed = run_example("refine_box", tmp_path / "figure.png")
    before, after = map(float, re.search(r"IoU (\S+) -> (\S+)", printed).groups())
    assert before < 0.6
    assert after > 0.95


def test_straightened_lines_match_the_untilted_page(tmp_path, monkeypatch):
    from skimage import data, transform

    assert "7 lines" in run_example("straighten_text", tmp_path / "figure.png")
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples/straighten_text.py"))
    crops = example["straighten"](*example["photograph"]())
    for crop, quad in zip(crops, example["page_quads"](), strict=True):
        height, width = crop.shape
        corners = np.array([[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]])
        to_page = transform.estimate_transform("projective", corners, quad)
        line = transform.warp(data.page(), to_page, output_shape=(height, width))
        assert np.corrcoef(crop.ravel(), line.ravel())[0, 1] > 0.98
