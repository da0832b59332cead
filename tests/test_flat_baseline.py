"""The GPU benchmarks' baseline gives the right numbers, so that beating it means something."""

from dataclasses import replace

import numpy as np
import pytest

from tests import reference
from tests.backends import BACKENDS
from tests.benchmarks import flat
from tests.benchmarks.rows import ARRAY_ROWS
from tests.benchmarks.workloads import ROWS, as_list
from tests.cuda.nvrtc import compile_kernel
from tests.operators.arrays import assert_close

pytestmark = pytest.mark.slow

NAMES = ["deformable", "iounet", "tracker", "rotated"]
both_directions = pytest.mark.parametrize("direction", ["forward", "backward"])


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("layout", "dtype"), [("nchw", "float32"), ("nhwc", "float16")])
@both_directions
@pytest.mark.parametrize("name", NAMES)
def test_it_matches_the_reference(name, direction, layout, dtype, device):
    data = ROWS[name].shrunk().with_channels(2).data(layout, dtype, piled=True)
    shift = np.linspace(-0.4, 0.4, len(data.boxes)) * 32 / data.options["spatial_scale"]
    boxes = data.boxes.copy()  # moved, so that some cross each border
    boxes[:, 1 : 3 if name == "rotated" else 5] += shift[:, None]
    data, backend = replace(data, boxes=boxes), BACKENDS[device]
    with backend.activate():
        got = backend.fetch(flat.call_of(data.map(backend.place), direction)())
    assert_close(got, as_list(data.call(direction, reference)()))


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@both_directions
def test_attention_matches_the_reference(direction, device):
    data, backend = ARRAY_ROWS["detr_decoder"].shrunk().data(), BACKENDS[device]
    with backend.activate():
        got = backend.fetch(flat.call_of(data.map(backend.place), direction)())
    assert_close(got, as_list(data.call(direction, reference)()))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@both_directions
@pytest.mark.parametrize("name", [*NAMES, "detr_encoder"])
def test_it_compiles_cleanly(name, direction, dtype):
    pytest.importorskip("cupy")
    row = (ROWS | ARRAY_ROWS)[name]
    wrt = as_list(row.wrt) if direction == "backward" else []
    compiled = compile_kernel(flat.kernel_of(row.operator, dtype, wrt))
    assert (compiled.warnings, compiled.spills) == ([], 0)
