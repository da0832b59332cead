"""Absurd sizes are refused at once, and sizes just within the limits work."""

import json

import numpy as np
import pytest

import roikernels

from .arrays import assert_close
from .examples import example, for_each
from .processes import run_python

# Each call, and the argument or the word that its refusal must name.
ABSURD = {
    "roi_align(x, box, 10**6)": "output_size",
    "roi_align(x, box, (1, 32769))": "output_size",
    "roi_align(x, box, 10**30)": "output_size",
    "roi_align(x, box * 1000, 32768)": "GiB",
    "roi_pool(x, box * 1000, 32768)": "GiB",
    "roi_align(x, box, 2, sampling_ratio=10**9)": "sampling_ratio",
    "roi_align(spread(1, 1, 2**24 + 1, 1), box, 2)": "x",
    "roi_align(spread(1, 10**12, 4, 4), box, 2)": "GiB",
    "roi_align(x, np.broadcast_to(box, (10**12, 4)), 2)": "GiB|boxes",
    "roi_align(x, np.broadcast_to(box, (10**9, 4)), 100)": "GiB",
    "roi_align_backward(spread(1, 1, 2, 2), (1, 1, 2**20, 2**20), box, 2)": "GiB",
    "roi_perspective_transform(x, [[0, 0, 3, 0, 3, 3, 0, 3]], (10**6, 10**6))": "output_size",
    "deformable_psroi_pool(x, box, None, 1, sample_per_part=10**9)": "sample_per_part",
    "deformable_psroi_pool(x, box, None, 1, group_size=10**9)": "group_size|channel",
    "max_pool(x, 10**9)": "kernel_size",
    "max_pool(x, 10**9, 1, 'same')": "kernel_size",
    "avg_pool(x, 10**9, 1, 10**9 - 1)": "kernel_size|padding",
    "avg_pool(x, 2**20, 1, 2**20 - 1)": "GiB",
    "max_pool(x, 2, 10**30)": "stride",
    "max_pool(x, 1, 1, 0, dilation=2**20 + 1)": "dilation",
    "max_pool(x, 2, 1, 10**12)": "padding",
    "max_pool(spread(1, 1, 10**6, 10**6), 1)": "GiB",
    "max_pool(spread(1, 1, 10**12), 1)": "GiB",
    "adaptive_avg_pool(x, 10**6)": "GiB",
    "adaptive_max_pool(x, (10**12, 1))": "GiB|output_size",
    "adaptive_avg_pool(x, 2**64)": "GiB|output_size",
    "adaptive_avg_pool_backward(spread(1, 1, 1), (1, 1, 10**12), 1)": "GiB",
}

UNDER_CAPS = """
import json, resource, sys
import numpy as np
from roikernels import *

def spread(*shape):
    return np.broadcast_to(np.float32(1), shape)

x, box = np.ones((1, 1, 4, 4), np.float32), [[0, 0, 3, 3]]
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
outcomes = {}
for call in sys.argv[1:]:
    try:
        eval(call)
        outcomes[call] = "accepted"
    except Exception as error:
        outcomes[call] = f"{type(error).__name__}: {error}"
print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes():
    printed = run_python("-c", UNDER_CAPS, *ABSURD, seconds=120, OPENBLAS_NUM_THREADS="1")
    return json.loads(printed)


@pytest.mark.parametrize("call", ABSURD)
def test_refused_under_a_cap_on_memory_and_time(outcomes, call):
    assert outcomes[call].startswith("ValueError")
    assert any(word in outcomes[call] for word in ABSURD[call].split("|"))


@pytest.mark.parametrize("output_size", [(1, 32768), (32768, 1)])
@for_each(["roi_align-legacy", "prroi_pool", "roi_align_rotated", "roi_pool"])
def test_the_longest_output_axis(backend, name, output_size):
    call = example(name, "float64", channels=1, upright=[[0, 2, 2, 9, 8]], output_size=output_size)
    call = call.map_x(np.ones_like)
    ones = np.ones((1, 1, *output_size))
    assert_close(call.forward(backend), ones)
    assert call.backward(backend, ones).sum() == pytest.approx(32768)


@for_each(["max_pool", "avg_pool"])
def test_the_widest_window_costs_no_more_than_the_input(backend, name):
    call = example(name, kernel_size=2**20, stride=2**20, padding="same")
    whole = example(name, kernel_size=(11, 13), padding=0)
    grad_output = whole.upstream()
    want = whole.expected(), whole.expected_gradients(grad_output)
    assert_close(call.results(backend, grad_output), want)


def test_a_count_of_padded_taps_beyond_32_bits(backend):
    x = np.full((1, 1, 2, 2, 2), 2.0**57, np.float32)
    output = backend.call(roikernels.avg_pool, x, 2**20, padding="same", count_include_pad=True)
    assert output.item() == pytest.approx(1)
