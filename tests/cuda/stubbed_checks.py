"""What real CuPy asks of the driver on our behalf. test_stubbed.py runs these in a subprocess."""

import ctypes
import gc
import threading
from unittest.mock import patch

import numpy as np
import pytest

import roikernels
from roikernels._cuda import compiler
from roikernels._cuda.cupy_runtime import (
    cupy_runtime,
    launcher_on_stream,
    wrap_cupy,
)
from roikernels._cuda.replay import forget_calls
from tests.convolution import cases as convolution
from tests.cuda import stub_driver
from tests.cuda.test_emulator import Params, X, launch_of
from tests.cuda.test_hardware import CUDA, OnDevice, check, placed
from tests.cuda.test_replay import without_planning
from tests.operators.arrays import assert_close
from tests.operators.examples import OPERATORS, example, for_each
from tests.overlaps.boxes import UPRIGHT, scores_of

cupy = pytest.importorskip("cupy")


@pytest.fixture
def driver():
    stub_driver.driver.launches.clear()
    return stub_driver.driver


def places_of(driver):
    return {(device, stream) for _, device, stream in driver.launches}


@pytest.mark.parametrize("boxes_on_host", [False, True])
@for_each(OPERATORS)
def test_calls_use_the_current_stream_and_never_wait(driver, name, boxes_on_host):
    call = example(name)
    there, grad = placed(call), CUDA.place(call.upstream())
    if boxes_on_host and "boxes" in call.arguments:
        there = there.but(boxes=call.boxes)
    driver.waits.clear()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        results = there.results(OnDevice, grad)
        assert not driver.waits
        assert places_of(driver) == {(0, stream.ptr)}
        assert 2 <= len(driver.launches) <= 8
        check(call, results)


@pytest.mark.parametrize("device", [0, 1])
@for_each(["multiscale_roi_align", "roi_perspective_transform", "max_pool"])
def test_played_back_calls_in_flight_keep_their_own_arrays(driver, name, device):
    calls = [example(name).map_x(lambda x, n=n: x * n) for n in (1, 2, 3, 4)]
    with cupy.cuda.Device(device):
        there, grad = list(map(placed, calls)), CUDA.place(calls[0].upstream())
    driver.waits.clear()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        results = [call.results(OnDevice, grad) for call in there]
        assert not driver.waits
        assert places_of(driver) == {(1, 0) if device else (0, stream.ptr)}
    with cupy.cuda.Device(device) as holder:
        holder.synchronize()
        for call, result in zip(calls, results, strict=True):
            check(call, result)


def test_another_device_is_used_with_its_own_current_stream(driver):
    call = example("roi_align")
    with cupy.cuda.Device(1):
        x, stream = CUDA.place(call.x), cupy.cuda.Stream()
        stream.use()
    try:
        with cupy.cuda.Stream():
            assert call.but(x=x).forward(OnDevice).device.id == 1
        assert places_of(driver) == {(1, stream.ptr)}
        assert driver.device == 0
    finally:
        with cupy.cuda.Device(1):
            cupy.cuda.Stream.null.use()


def test_arrays_on_two_devices_are_refused(driver):
    call = example("roi_align")
    with cupy.cuda.Device(1):
        boxes = CUDA.place(call.boxes)
    with pytest.raises(ValueError, match="boxes is on GPU 1 but x is on GPU 0"):
        placed(call).but(boxes=boxes).forward(OnDevice)
    assert not driver.launches


@pytest.mark.parametrize("view", [np.s_[1:], np.s_[:, ::-1, 1:, ::2]], ids=["offset", "strided"])
def test_views_are_read_where_they_start(view):
    call = example("avg_pool", channels=3)
    output = call.but(x=CUDA.place(call.x)[view]).forward(OnDevice)
    np.testing.assert_allclose(output.get(), call.but(x=call.x[view]).expected(), atol=1e-6)


def test_out_is_returned_and_its_neighbours_are_left_alone():
    call = example("avg_pool", channels=3)
    whole = CUDA.place(np.full((4, *call.x.shape[1:]), 7, np.float32))
    out = whole[1:3]
    assert placed(call).forward(OnDevice, out=out) is out
    np.testing.assert_allclose(out.get(), call.expected(), atol=1e-6)
    assert (whole.get()[[0, 3]] == 7).all()


def test_a_foreign_array_is_read_after_its_producer_has_written_it(driver):
    call = example("avg_pool")
    x, values, producer = CUDA.place(0 * call.x), CUDA.place(call.x), cupy.cuda.Stream()

    class Foreign:
        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, **options):
            with producer:
                return x.__dlpack__(**options)

    x.data.copy_from_device_async(values.data, x.nbytes, producer)
    driver.waits.clear()
    with cupy.cuda.Stream(non_blocking=True):
        output = call.but(x=Foreign()).forward(OnDevice)
        assert not driver.waits
        np.testing.assert_allclose(output.get(), call.expected(), atol=1e-6)


def test_uploads_in_flight_keep_their_own_staging_and_later_ones_reuse_it(driver):
    runtime = cupy_runtime(0)
    hosts = [np.full(size, size, np.int32) for size in (5, 9, 0, 4000, 7)]

    def upload_all():
        uploads = [runtime.upload(host.copy()) for host in hosts]
        for upload, host in zip(uploads, hosts, strict=True):
            copy = cupy.ndarray(upload.shape, upload.dtype, upload.owner)
            np.testing.assert_array_equal(copy.get(), host)

    upload_all()
    upload_all()
    blocks = len(driver.allocations)
    for _ in range(20):
        upload_all()
    assert len(driver.allocations) == blocks
    assert len(runtime._staging) <= len(hosts)


def planted_arguments():
    x, out = (wrap_cupy(CUDA.place(array)) for array in (X, 0 * X))
    return Params(x=x.pointer, out=out.pointer, scale=0.5), x, out.owner


@pytest.mark.parametrize("device", [0, 1])
def test_launches_on_another_frameworks_streams(driver, device):
    with cupy.cuda.Device(device):
        (parameters, _x, out), stream = planted_arguments(), cupy.cuda.Stream(non_blocking=True)
    launch, streams, parameters.out = launch_of("accesses"), [0, stream.ptr], None
    launch_all = launcher_on_stream([(launch, parameters)], device, lambda _: streams.pop())
    parameters.out = out.data.ptr
    with cupy.cuda.Stream():
        for _ in range(2):
            launch_all((launch.grid[0], 0))
    assert (places_of(driver), driver.device) == ({(device, stream.ptr), (device, 0)}, 0)
    stream.synchronize()
    np.testing.assert_array_equal(out.get(), X / 2)


@pytest.mark.parametrize("device", [0, 1])
def test_each_device_opts_in_to_large_shared_memory(device):
    with cupy.cuda.Device(device):
        parameters, x, out = planted_arguments()
    for size in 256, 50 << 10, 60 << 10, 55 << 10:
        x.runtime.launch(launch_of("barriers", shared_bytes=size), parameters)
    np.testing.assert_array_equal(out.get(), X / 2)


def test_concurrent_first_calls_make_one_module():
    kernel = launch_of("warps").kernel
    with patch.object(cupy, "RawModule", wraps=cupy.RawModule) as constructor:
        threads = [threading.Thread(target=compiler.load_function, args=[kernel]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert constructor.call_count == 1


def test_empty_work_launches_nothing(driver):
    output = roikernels.roi_align(cupy.empty((1, 4, 5, 5), np.float32), np.empty((0, 4)), 2)
    assert output.shape == (0, 4, 2, 2)
    assert not driver.launches


@pytest.mark.parametrize("size", [None, 20])
def test_suppression_waits_once_for_its_count_and_never_with_a_size(driver, size):
    for objects in range(1, 5):  # the third call is recorded
        given = UPRIGHT.crowd(50, objects=objects), scores_of(50)
        with cupy.cuda.Device(1):
            there = CUDA.place(given)
        driver.waits.clear()
        if size is None:
            there[1][:1].item()
        of_one_read = driver.waits.copy()
        driver.waits.clear()
        kept = roikernels.nms(*there, 0.4, size=size)
        assert (driver.waits, kept.device.id) == (of_one_read, 1)
        np.testing.assert_array_equal(kept.get(), UPRIGHT.true_nms(*given, 0.4, size=size))


class Lent:
    """Another framework's array, which like a bare capsule can be read only once."""

    def __init__(self, array):
        self.array, self.exports = array, [array.__dlpack__]

    def __dlpack__(self, **request):
        return self.exports.pop()(**request)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_arrays_of_another_framework_are_replayed_too():
    def check_at(size):
        call = example("roi_align", size=(size, size + 2), count=size - 4)
        got = roikernels.roi_align(
            Lent(CUDA.place(call.x)), **call.but(boxes=Lent(call.boxes)).arguments
        )
        call.check_result(CUDA.fetch(got), call.expected(), False)

    forget_calls()
    check_at(12), check_at(13), check_at(14)
    with without_planning():
        check_at(15)


def test_a_lent_array_is_read_once_by_a_call_that_is_refused_or_never_replayed():
    x = np.ones((1, 1, 4, 4), np.float32)
    with pytest.raises(TypeError, match="x must be float16"):
        roikernels.max_pool(Lent(CUDA.place(x.astype(np.complex64))), 2)
    pooled = roikernels.max_pool(Lent(CUDA.place(x)), range(2, 4))
    assert CUDA.fetch(pooled).tolist() == [[[[1], [1]]]]


def test_a_planned_launch_leaves_no_cycle_to_collect():
    x = CUDA.place(np.ones((1, 1, 4, 4), np.float32))

    def unreachable_after_a_call():
        gc.collect()
        roikernels.max_pool(x, range(2, 4))
        return gc.collect()

    assert [unreachable_after_a_call() for _ in range(2)][1] == 0


def test_a_convolution_hands_cupy_the_right_views_to_multiply(driver):
    def matmul(a, b, out):
        """Multiply on the host, since the stub's GPU memory is the host's."""
        product = CUDA.fetch(a) @ CUDA.fetch(b)
        memory = (ctypes.c_char * 2**20).from_address(out.data.ptr)
        np.ndarray(out.shape, out.dtype, memory, 0, out.strides)[...] = product

    case = convolution.example(groups=2).but(bias=None)
    with (
        patch.object(cupy, "matmul", matmul),
        patch.object(type(cupy_runtime(0)), "multiply", driver.multiply),
        patch("roikernels._ops.convolution_call.MOST_TILE_BYTES", 5000),
    ):
        assert_close(case.forward(CUDA), case.expected()[0])
    assert "product" not in {launch.kernel.name for launch, *_ in driver.launches}
