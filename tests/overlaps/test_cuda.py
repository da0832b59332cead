"""What only the CUDA back end has: seams, values that nobody checks, replay and machine code."""

from unittest.mock import patch

import numpy as np
import pytest

import roikernels as rk
from roikernels._cuda.replay import forget_calls
from tests.backends import BACKENDS, require_emulator
from tests.cuda.recording import Recorder
from tests.emulator import RUNTIME, emulate_cuda, on_device
from tests.overlaps import kernels
from tests.overlaps.boxes import UPRIGHT, assert_same, both_kinds, on_numpy, scores_of

CRAMPED = {"reverse": True, "tuning": {"runtime": {"MAX_GRID": 2}, **kernels.SMALL}}
on_a_gpu = pytest.mark.parametrize(
    "backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def cramped(function, *arguments, **options):
    require_emulator()
    with emulate_cuda(**CRAMPED):
        return BACKENDS["emulator"].call(function, *arguments, **options)


@pytest.mark.slow
@both_kinds
def test_cramped_tables_have_the_bits_of_numpy(kind):
    for rows, columns in (1, 1), (100, 1), (70, 5), (9, 16), (7, 50), (70, 70):
        pair = np.split(kind.crowd(rows + columns, objects=3), [rows])
        for paired in {False, rows == columns}:
            want = on_numpy(kind.iou, *pair, paired=paired)
            assert_same(cramped(kind.iou, *pair, paired=paired), want)


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("count", [31, 64, 193, 384, 385, 900])
def test_cramped_sweeps_keep_what_numpy_keeps(kind, count):
    """One object fills the lists of clashes, and many leave most boxes kept."""
    for objects, threshold, labels, size in (
        (1, 0.7, 1, None),
        (90, 0.3, 3, None),
        (90, 0.5, 1, 150),
    ):
        given = kind.crowd(count, objects=objects), scores_of(count, levels=200), threshold
        options = {"groups": np.arange(count) % labels, "size": size}
        assert_same(cramped(kind.nms, *given, **options), on_numpy(kind.nms, *given, **options))


@on_a_gpu
@both_kinds
def test_bad_values_on_the_device(backend, kind):
    boxes, scores = kind.crowd(60, objects=3), scores_of(60)
    want = backend.call(kind.iou, boxes, boxes)
    for row in range(2 * kind.numbers):
        boxes[row, row // 2] = [np.nan, np.inf, -np.inf][row % 3]
        want[row] = want[:, row] = np.nan
    scores[10:20] = np.nan
    assert_same(backend.call(kind.iou, boxes, backend.place_boxes(boxes)), want)
    sound = np.flatnonzero(np.isfinite(boxes).all(1) & ~np.isnan(scores))
    want = sound[kind.true_nms(boxes[sound], scores[sound], 0.4)]
    assert_same(backend.call(kind.nms, boxes, backend.place_boxes(scores), 0.4), want)
    with pytest.raises(ValueError, match="scores row 10 must be a number"):
        backend.call(kind.nms, boxes, scores, 0.4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 30])
def test_a_replayed_call_counts_anew(size):
    require_emulator()
    forget_calls()
    with patch.object(RUNTIME, "launcher", wraps=RUNTIME.launcher) as launcher:
        for objects in range(1, 6):
            given = UPRIGHT.crowd(77, objects=objects), scores_of(77)
            got = rk.nms(*map(on_device, given), 0.45, size=size)
            assert_same(got, on_numpy(rk.nms, *given, 0.45, size=size))
    assert launcher.call_count == 1


def test_only_a_call_without_a_size_waits():
    recorder = Recorder()
    given = recorder.array((500, 4), "float32"), recorder.array((500,), "float32"), 0.5
    with patch.object(recorder, "first_rows") as first_rows:
        rk.nms(*given, size=100)
        assert not first_rows.called
        rk.nms(*given)
        first_rows.assert_called_once()


@pytest.mark.parametrize("count", [10, 16_384, 200_000, 5_000_000])
def test_scratch_is_bounded(count):
    recorder = Recorder()
    given = recorder.array((count, 5), "float64"), recorder.array((count,), "float64"), 0.5
    with patch.object(recorder, "empty", wraps=recorder.empty) as empty:
        rk.nms_rotated(*given)
    taken = sum(call.args[0][0] * call.args[1].itemsize for call in empty.call_args_list)
    assert count < taken < 64_000_000 + 200 * count


def test_device_arrays_beside_host_boxes_are_refused():
    with pytest.raises(ValueError, match="scores is on GPU 0 but boxes is on the CPU"):
        rk.nms(UPRIGHT.crowd(3), Recorder().array((3,), "float32"), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 90])
@pytest.mark.parametrize("call", kernels.CALLS, ids=["rotated", "upright"])
def test_no_kernel_warns_or_spills(call, arch):
    pytest.importorskip("cupy")
    from tests.cuda.nvrtc import compile_kernel

    for launch in call("float32")[0]:
        compiled = compile_kernel(launch.kernel, arch)
        assert (compiled.warnings, compiled.spills) == ([], 0), launch.kernel
