"""The examples run as a user runs them, and get the right answers."""

import re
import runpy
from unittest.mock import patch

import numpy as np
import pytest

from tests.backends import require_emulator
from tests.emulator import emulate_cuda
from tests.operators.processes import ROOT, run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def example(extras, monkeypatch):
    """The text example's globals."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return runpy.run_path(str(ROOT / "examples/straighten_text.py"))


@pytest.fixture
def extras():
    pytest.importorskip("matplotlib")
    pytest.importorskip("skimage")


def run_example(name, figure):
    from matplotlib.image import imread

    printed = run_python(f"examples/{name}.py", str(figure), seconds=300, PYTHONPATH=str(ROOT))
    assert re.search(r"(CUDA|Numba|NumPy) on .*\n.* in [\d.]+ ms", printed)
    assert imread(figure).std() > 0.1, "the figure is blank"
    return printed


@pytest.mark.parametrize("name", ["refine_box", "fit_rotated_box"])
def test_refining_finds_the_target(extras, tmp_path, name):
    printed = run_example(name, tmp_path / "figure.png")
    before, after = map(float, re.search(r"IoU (\S+) -> (\S+)", printed).groups())
    assert before < 0.6
    assert after > 0.95


def test_swapping_a_detrs_attention_keeps_its_results():
    pytest.importorskip("transformers")
    options = "--size", "64", "96", "--layers", "2", "--repeats", "1"
    settings = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    printed = run_python("examples/swap_attention.py", *options, seconds=300, **settings)
    assert "swapped 4 layers" in printed
    differences = re.findall(r"s before, .* differ by (\S+)", printed)
    assert [float(difference) < 1e-3 for difference in differences] == [True, True]


def untilted_lines(example, crops):
    """Each line cut from the page itself by scikit-image, at the size of its crop."""
    from skimage import data, transform

    for crop, quad in zip(crops, example["page_quads"](), strict=True):
        height, width = crop.shape
        corners = np.array([[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]])
        to_page = transform.estimate_transform("projective", corners, quad)
        yield np.uint8(255 * transform.warp(data.page(), to_page, output_shape=(height, width)))


def assert_alike(images, others):
    for image, other in zip(images, others, strict=True):
        assert image.shape == other.shape
        assert np.corrcoef(image.ravel(), other.ravel())[0, 1] > 0.98


def test_straightened_lines_match_the_untilted_page(example, tmp_path):
    assert "7 lines" in run_example("straighten_text", tmp_path / "figure.png")
    crops = example["straighten"](*example["photograph"]())
    assert_alike(crops, untilted_lines(example, crops))


def test_the_cuda_kernels_straighten_the_page_in_the_emulator(example, monkeypatch):
    require_emulator()
    monkeypatch.setattr(example["device"], "xp", np)
    monkeypatch.setattr(example["device"], "HAS_GPU", False)
    with emulate_cuda() as runtime, patch.object(runtime, "launch", wraps=runtime.launch) as spy:
        crops = example["straighten"](*example["photograph"]())
    assert any("warp" in call.args[0].kernel.file for call in spy.call_args_list)
    assert_alike(crops, untilted_lines(example, crops))


@pytest.mark.gpu
def test_a_gpu_straightens_the_page(example):
    assert example["device"].HAS_GPU
    crops = example["straighten"](*example["photograph"]())
    assert_alike(crops, untilted_lines(example, crops))
