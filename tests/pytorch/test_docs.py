import doctest
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import roikernels.torch

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/guide"


def python_blocks(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", ["pytorch.md", "migrating.md", pytest.param("shipping.md", marks=pytest.mark.slow)]
)
def test_the_code_on_a_page_runs(page):
    for extra in ["jax", "onnxscript"] if page == "shipping.md" else ["ml_dtypes"]:
        pytest.importorskip(extra)
    blocks = python_blocks(GUIDE / page)
    assert blocks
    exec("".join(blocks), {})


def test_the_manual_shows_the_real_schema():
    text = " ".join((GUIDE / "pytorch.md").read_text(encoding="utf-8").split())
    schema = str(torch.ops.roikernels.roi_align_forward.default._schema)
    assert schema.removeprefix("roikernels::") in text


@pytest.fixture(scope="module")
def readme_on_numpy():
    """Return the variables of the README's first example, run before any emulation begins."""
    names = {}
    with roikernels.cpu_backend("numpy"):
        exec(doctest.script_from_examples(python_blocks(ROOT / "README.md")[0]), names)
    return names


@pytest.mark.parametrize(
    "backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_the_readme_gives_the_same_results_on_cupy(backend, readme_on_numpy):
    """The back end's own upload stands in for CuPy's, so that the emulator can run the example."""
    example = python_blocks(ROOT / "README.md")[1].removeprefix("import cupy as cp\n")
    names = {**readme_on_numpy, "cp": SimpleNamespace(asarray=backend.place_boxes)}
    exec(example, names)
    for name in "pooled", "grad_x":
        result, expected = backend.fetch(names[name]), readme_on_numpy[name]
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
