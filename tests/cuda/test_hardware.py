"""What only a real GPU can show. On the stubbed driver these tests rehearse at a small size."""

import numpy as np
import pytest

from roikernels._cuda.tuning import runtime
from tests.backends import BACKENDS, gpu_count
from tests.cuda import stub_driver
from tests.emulator import assuming
from tests.operators.arrays import LAYOUTS, assert_close, assert_same_bits, each
from tests.operators.examples import ENGINES, OPERATORS, ROI_OPERATORS, example, for_each

pytestmark = pytest.mark.gpu

CUDA = BACKENDS["cuda"]
REHEARSAL = stub_driver.driver is not None
ELEMENTS, BLOCKS, PILE = (2**14, 16, 100) if REHEARSAL else (2**31, runtime.MAX_GRID, 1000)
ONE_MAP = [*ENGINES, "prroi_pool", "roi_align_rotated", "adaptive_avg_pool-global"]
both_orders = pytest.mark.parametrize("layout", ["dense", "innermost"])


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def _past_the_limits(cupy):
    if not REHEARSAL and cupy.cuda.Device().mem_info[0] < 36 << 30:
        pytest.skip("needs 36 GiB of free GPU memory")
    with assuming({"runtime": {"MAX_GRID": BLOCKS, "NARROW_OFFSETS": ELEMENTS // 2}}):
        yield


class OnDevice:
    """A back end for `Call` that leaves arguments and results where they are."""

    @staticmethod
    def call(function, *args, **kwargs):
        return function(*args, **kwargs)


def placed(call):
    arrays = {k: CUDA.place(v) for k, v in call.arguments.items() if isinstance(v, np.ndarray)}
    return call.but(x=CUDA.place(call.x), **arrays)


def check(call, results):
    result, gradients = CUDA.fetch(results)
    call.check_result(result, call.expected(), call.undecided())
    call.check_gradients(gradients, call.expected_gradients(call.upstream()))


def ending_in(cupy, tail, length):
    """Zeros on the GPU, but for `tail` at the end of the first axis."""
    memory = cupy.cuda.alloc(length * tail[0].nbytes)
    memory.memset_async(0, length * tail[0].nbytes)
    strides = (tail[0].nbytes, *tail.strides[1:])
    array = cupy.ndarray((length, *tail.shape[1:]), tail.dtype, memory, strides)
    array[-len(tail) :].data.copy_from_host(tail.ctypes.data, tail.nbytes)
    return array


@pytest.mark.usefixtures("_past_the_limits")
@both_orders
@for_each(ONE_MAP)
def test_features_past_two_to_the_31(cupy, name, layout):
    small = example(name, "float16", channels=8, size=(12, 16) if REHEARSAL else (96, 128))
    small = small.map_x(LAYOUTS[layout])
    images, grad = ELEMENTS // small.x[0].size + 3, LAYOUTS[layout](small.upstream())
    large = placed(small).but(x=ending_in(cupy, small.x, images))
    if "boxes" in small.arguments:
        boxes = small.boxes.copy()
        boxes[:, 0] += images - 2
        large, large_grad = large.but(boxes=boxes), CUDA.place(grad)
    else:
        large_grad = ending_in(cupy, grad, images)
    output = CUDA.fetch(large.output(OnDevice)[-len(grad) :])
    assert_close(output, small.output(CUDA), ignore=small.undecided())
    grad_x, *others = large.backward(OnDevice, large_grad, wrt=small.wrt)
    small.check_gradients(CUDA.fetch([grad_x[-2:], *others]), small.expected_gradients(grad))
    assert not CUDA.fetch(grad_x[:1]).any(), "an offset wrapped around"


@pytest.mark.usefixtures("_past_the_limits")
@both_orders
@for_each(ROI_OPERATORS)
def test_results_past_two_to_the_31(cupy, name, layout):
    channels, bins = (8, 3) if REHEARSAL else (64, 7)
    small = example(name, "float16", channels=channels, output_size=bins).map_x(LAYOUTS[layout])
    grad = LAYOUTS[layout](small.upstream())
    count = len(grad) * (ELEMENTS // grad.size + 2)
    # All but the last boxes lie off the map, so that backward is not one long sum.
    large = placed(small.only_boxes(np.r_[np.full(count - len(grad), 4), : len(grad)]))
    output = CUDA.fetch(large.output(OnDevice)[-len(grad) :])
    assert_close(output, small.output(CUDA), ignore=small.undecided())
    grad_x, *others = large.backward(OnDevice, ending_in(cupy, grad, count), wrt=small.wrt)
    gradients = CUDA.fetch([grad_x, *[other[-len(grad) :] for other in others]])
    small.check_gradients(gradients, small.expected_gradients(grad))


@for_each(ROI_OPERATORS)
def test_more_boxes_than_one_grid_covers(name):
    small = example(name)
    rows = np.arange(BLOCKS + 77) % len(small.boxes)
    with assuming({"runtime": {"MAX_GRID": BLOCKS}}):
        output = CUDA.fetch(placed(small.only_boxes(rows)).output(OnDevice))
    once = small.output(CUDA)
    np.testing.assert_allclose(output, once[rows], rtol=0, atol=1e-5)


@both_orders
@for_each(OPERATORS)
def test_a_grid_of_three_blocks_strides_over_all_the_work(name, layout):
    call = example(name, channels=16, size=(40, 44), count=40).map_x(LAYOUTS[layout])
    with assuming({"runtime": {"MAX_GRID": 3}}):
        call.check(CUDA)


@both_orders
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@for_each(ROI_OPERATORS)
def test_piled_boxes_give_the_same_bits_twice(name, dtype, layout):
    jitter = np.random.default_rng(0).uniform(-1, 1, (PILE, 5)) * [0, 1, 1, 1, 1]
    upright = np.add([1, 5, 6, 19, 17], jitter)
    call = example(name, dtype, channels=16, size=(24, 28), upright=upright).map_x(LAYOUTS[layout])
    shape = call.output(CUDA).shape
    grad = np.random.default_rng(1).normal(size=shape).astype(dtype)
    assert_same_bits(call.results(CUDA, grad), call.results(CUDA, grad))


def overwrite(target, source):
    target.data.copy_from_device_async(source.data, source.nbytes)


def with_features_to_come(call):
    """The call on the GPU with zeros for features, and a function that queues the real ones."""
    blank, features = placed(call.map_x(np.zeros_like)), CUDA.place(call.x)
    pairs = (
        list(zip(blank.x, features, strict=True))
        if isinstance(features, list)
        else [(blank.x, features)]
    )
    return blank, lambda: [overwrite(*pair) for pair in pairs]


@pytest.mark.parametrize("boxes_on_host", [False, True])
@for_each(OPERATORS)
def test_a_side_stream(cupy, name, boxes_on_host):
    call = example(name)
    (blank, fill), grad = with_features_to_come(call), CUDA.place(call.upstream())
    if boxes_on_host and "boxes" in call.arguments:
        blank = blank.but(boxes=call.boxes)
    blank.results(OnDevice, grad)  # compiles, which would outlast the delay
    ballast = cupy.empty(ELEMENTS // 8, np.uint8)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(200):  # a kernel on any other stream would overtake `fill`
            ballast.data.memset_async(0, ballast.nbytes)
        fill()
        check(call, blank.results(OnDevice, grad))


@for_each(OPERATORS)
def test_a_device_that_is_not_current(cupy, name):
    if gpu_count() < 2:
        pytest.skip("needs two GPUs")
    call = example(name)
    with cupy.cuda.Device(1):
        there, grad = placed(call), CUDA.place(call.upstream())
    if "boxes" in call.arguments:
        there = there.but(boxes=call.boxes)
    results = there.results(OnDevice, grad)
    assert cupy.cuda.Device().id == 0
    assert np.all(each(lambda array: array.device.id == 1, results[1][0]))
    with cupy.cuda.Device(1):
        check(call, results)


@for_each(OPERATORS)
def test_a_graph_replays_on_new_features(cupy, name):
    call = example(name)
    (blank, fill), grad = with_features_to_come(call), CUDA.place(call.upstream())
    blank.results(OnDevice, grad)
    cupy.cuda.Device().synchronize()
    pool = cupy.cuda.MemoryPool()  # nothing else may reuse the workspace that the graph writes
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            results = blank.results(OnDevice, grad)
            graph = stream.end_capture()
        fill()
        graph.launch(stream)
        check(call, results)


def test_capturing_host_boxes_says_what_to_do(cupy):
    call = example("roi_align")
    call = placed(call).but(boxes=call.boxes)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="on the GPU before capturing"):
            call.forward(OnDevice)
        stream.end_capture()
