"""The seams of box normalisation and of the separable and planes kernels, in the emulator."""

from types import SimpleNamespace

import numpy as np
import pytest

import roikernels
from roikernels._core.backend import DeviceBoxes, RoiJob
from roikernels._core.types import FLOAT32, UINT8
from roikernels._cuda.boxes import MAX_PARTS, Boxes, normalise, plan_upright
from roikernels._cuda.launching import TYPE_NAMES
from roikernels._geometry.align import Align
from roikernels._geometry.warps import Perspective, Rotated
from roikernels._ops.operators import OPERATORS
from tests.cuda.recording import launches_of
from tests.cuda.seams import emulated
from tests.emulator import RUNTIME, assuming, on_device
from tests.operators.arrays import LAYOUTS, assert_close, assert_same_bits, leaves, named_type
from tests.operators.examples import example

pytestmark = pytest.mark.slow

UPRIGHT = Align((1, 1), (0.5,), 0, True)
ROTATED = Rotated((1, 1), (0.5,), 0, True, False)
QUAD = Perspective((2, 2), (0.5,), False)
DIRECT = SimpleNamespace(call=lambda function, *args, **kwargs: function(*args, **kwargs))


def dense_form(boxes, count, operator=UPRIGHT, images=3, setting="usual"):
    """The numbers, images and levels that the engines would read."""
    shapes = ((images, 1, 4, 4),) * len(operator.scales)
    job = RoiJob(operator, boxes, None, shapes, (count, 1, 1, 1), FLOAT32, False)
    per_box = operator.boxes.numbers
    indices_at = 32 * count
    with emulated(setting):
        made = RUNTIME.empty((indices_at + 8 * count,), UINT8, (1,))
        dense, memory = Boxes(made.pointer, made.pointer + indices_at, count), made.owner
        for plan in plan_upright(operator, FLOAT32):
            normalise(RUNTIME, job, dense, plan, {})
    numbers = memory[: 4 * count * per_box].view(np.float32).reshape(count, per_box)
    return numbers, *memory[indices_at:][: 8 * count].view(np.int32).reshape(count, 2).T


def normalised(*parts, column=False, index=None, counts=None, levels=None, **options):
    columns = [None if array is None else on_device(array) for array in (index, counts, levels)]
    boxes = DeviceBoxes([on_device(part) for part in parts], column, *columns)
    return dense_form(boxes, sum(map(len, parts)), **options)


@pytest.mark.parametrize("dtype", TYPE_NAMES)
@pytest.mark.parametrize("layout", ["dense", "sliced", "reversed", "fortran"])
def test_boxes_of_any_type_and_strides(dtype, layout):
    rows = np.random.default_rng(0).integers(0, 3, (131, 5)).astype(named_type(dtype))
    numbers, images, levels = normalised(LAYOUTS[layout](rows), column=True)
    rows = rows.astype(np.float64)
    assert_close([numbers, images, levels], [rows[:, 1:], rows[:, 0], np.zeros(131)])


def test_quads_as_corners_or_rows():
    corners = np.arange(40.0).reshape(5, 2, 4).transpose(0, 2, 1)
    numbers, images, _ = normalised(corners[:2], corners[2:].reshape(3, 8), operator=QUAD)
    assert_close([numbers, images], [corners.reshape(5, 8), np.array([0, 0, 1, 1, 1])])


@pytest.mark.parametrize("setting", ["usual", "cramped"])
def test_lists_longer_than_a_launch(setting):
    counts = np.random.default_rng(0).integers(0, 12, 3 * MAX_PARTS + 5)
    counts[MAX_PARTS : 2 * MAX_PARTS + 2] = counts[0] = counts[-1] = 0
    rows = np.arange(4.0 * counts.sum()).reshape(-1, 4)
    parts = np.split(rows, np.cumsum(counts)[:-1])
    numbers, images, _ = normalised(*parts, images=len(counts), setting=setting)
    assert_close([numbers, images], [rows, np.repeat(np.arange(len(counts)), counts)])


@pytest.mark.parametrize(
    ("counts", "want"),
    [
        ([1, 0, 2], [0, 2, 2, -1]),
        ([3, 3, 3], [0, 0, 0, 1]),
        ([-2, 3, 0], [1, 1, 1, -1]),
        ([1.5, np.nan, 2], [2, 2, -1, -1]),
        ([1, 2**62, 2**62], [0, 1, 1, 1]),
        ([0] * 70 + [300, 0, 1] + [2] * 40, [70] * 300 + [72] + sorted([*range(73, 113)] * 2)),
    ],
)
def test_counts_give_images(counts, want):
    rows = np.ones((len(want), 4))
    assert normalised(rows, counts=np.array(counts), images=len(counts))[1].tolist() == want


def test_faults_mark_their_own_box():
    rows = np.ones((9, 5), np.float32)
    rows[1:6, 0] = np.nan, -np.inf, 2**25, 2**25 + 4, -(2**25) - 4
    rows[6:, 4] = 1e30, np.inf, np.nan
    numbers, images, _ = normalised(rows, operator=ROTATED)
    assert images.tolist() == [0, -1, -1, 0, -1, -1, 0, -1, -1]
    assert_close(numbers, np.where(images[:, None] == 0, rows, 0))
    index = np.array([2, 3, -1, 0.5, np.nan, 2.0**32])
    assert normalised(np.ones((6, 4)), index=index)[1].tolist() == [2, -1, -1, -1, -1, -1]


def test_levels_beyond_one_launch():
    pyramid = Align((1, 1), tuple(0.5**n for n in range(19)), 0, True, False, 1.0)
    sides = np.array([0.5, 1, 2**7, 2**8 - 1, 2**8, 2**17, 2**42, 2**43])
    rows = sides[:, None] * [0, 0, 1, 1]
    _, images, levels = normalised(rows, operator=pyramid)
    assert (images.tolist(), levels.tolist()) == ([0] * 7 + [-1], [0, 0, 7, 7, 8, 17, 18, 0])
    chosen = np.array([18, 19, -1, 8.5, 8, 0, 17, 18])
    _, images, levels = normalised(rows, levels=chosen, operator=pyramid)
    assert images.tolist() == [0, -1, -1, -1, 0, 0, -1, -1]
    assert levels.tolist() == [18, 0, 0, 0, 8, 0, 0, 0]


def check(call, layout="dense", setting="usual", wrt=None):
    """Hold the output and the gradients to NumPy's back end. Returns the kernels by name."""
    call = call.map_x(LAYOUTS[layout])
    with roikernels.cpu_backend("numpy"):
        want = call.forward(DIRECT)
        grad = np.random.default_rng(1).uniform(-1, 1, want.shape).astype(want.dtype)
        wrt = call.wrt if wrt is None else wrt
        wanted = call.backward(DIRECT, grad, wrt=wrt) if wrt else ()
    with emulated(setting) as kernels:
        assert_close(call.forward(DIRECT), want)
        if wrt:
            assert_close(call.backward(DIRECT, LAYOUTS[layout](grad), wrt=wrt), wanted)
        return {kernel.name: dict(kernel.defines) for kernel in kernels()}


def awkward(name, **options):
    """Bins from slivers to a whole map, reversed boxes, and a pile longer than a queue."""
    rng = np.random.default_rng(2)
    corners = rng.uniform(-8, 30, (12, 2))
    boxes = np.hstack([corners, corners + np.exp(rng.uniform(-3, 4.5, (12, 2)))])
    boxes[:4] = [-3, -2, 80, 75], [20, 30, 5, 1], [3, 60, 70, 2], [5, 5, 5, 5]
    pile = np.tile([9.5, 7, 14, 12.5], (45, 1))
    upright = np.column_stack([[1, 0] * 6 + [1] * 45, np.vstack([boxes, pile])])
    return example(name, **{"size": (37, 44), "upright": upright} | options)


reversed_boxes_allowed = pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")


@reversed_boxes_allowed
@pytest.mark.parametrize(
    ("name", "layout", "channels", "size", "setting"),
    [
        ("roi_align", "dense", 4, (1, 17), "usual"),
        ("roi_align", "dense", 8, (18, 2), "usual"),
        ("roi_align", "innermost", 4, (17, 1), "usual"),
        ("roi_align-legacy", "dense", 20, (4, 10), "cramped"),
        ("prroi_pool", "innermost", 20, (10, 2), "cramped"),
    ],
)
def test_separable_tables_patches_and_tiles(name, layout, channels, size, setting):
    check(awkward(name, channels=channels, output_size=size), layout, setting)


@reversed_boxes_allowed
@pytest.mark.parametrize("ratio", [1, 3, 40, 1024])
def test_stated_samples_with_gaps_or_in_crowds(ratio):
    call = awkward("roi_align", sampling_ratio=ratio, output_size=(2, 3))
    check(call.only_boxes(np.arange(13)))


@pytest.mark.parametrize(
    ("channels", "layout", "width"),
    [(3, "innermost", 1), (4, "innermost", 4), (5, "innermost", 1), (4, "offset-innermost", 1)],
)
def test_separable_vector_widths(channels, layout, width):
    kernels = check(example("roi_align", channels=channels), layout, wrt=("x",))
    assert kernels["separable_forward"]["WIDTH"] == width


@pytest.mark.parametrize(
    ("layout", "dtype", "tile"),
    [
        ("innermost", "float32", (8, 8, 32)),
        ("innermost", "float16", (8, 8, 16)),
        ("dense", "float32", (4, 8, 32)),
        ("dense", "float16", (4, 16, 8)),
    ],
)
def test_the_benchmarked_tiles(layout, dtype, tile):
    """A partial slab, partial tiles, and rows that are whole quads on one level only."""
    call = example("multiscale_roi_align-legacy", dtype, channels=136, size=(33, 44), output_size=7)
    with assuming({"separable": {"SMALL_MAP_ELEMENTS": 0}}):
        backward = check(call, layout, wrt=("x",))["separable_backward"]
    assert (backward["TILE_HEIGHT"], backward["TILE_WIDTH"], backward["LANES"]) == tile


def test_more_levels_than_a_launch():
    call, rng = example("multiscale_roi_align", count=22), np.random.default_rng(3)
    maps = [rng.uniform(-1, 1, (2, 4, 14 - n, 3 + n)).astype(np.float32) for n in range(11)]
    scales = [1 / (2 + n / 4) for n in range(11)]
    check(call.but(x=maps, spatial_scales=scales, levels=np.arange(22) % 11))


@reversed_boxes_allowed
@pytest.mark.parametrize(
    ("name", "layout", "setting", "options"),
    [
        ("psroi_pool", "offset", "usual", {"dtype": "float16"}),
        ("psroi_align-fixed", "dense", "cramped", {}),
        ("prroi_pool-sensitive", "innermost", "cramped", {}),
        ("deformable_psroi_pool-grouped", "dense", "cramped", {"output_size": (3, 5)}),
        ("deformable_psroi_pool", "dense", "cramped", {"group_size": (3, 4)}),
    ],
)
def test_planes_staged_and_direct(name, layout, setting, options):
    many = awkward(name, channels=1, size=(21, 29), **options)
    assert "pool_staged" in check(many, layout, setting)
    assert "pool_direct" in check(many.only_boxes([0, 1]), layout, setting)


def test_planes_wider_than_a_tile_and_bins_shared_by_a_team():
    upright = [[0, 3, 2, 290, 137], [0, 100.5, 20, 160, 70]]
    options = {"images": 1, "channels": 1, "size": (140, 300), "output_size": (1, 2)}
    assert "pool_direct" in check(example("psroi_align", upright=upright, **options))


@pytest.mark.parametrize("name", ["roi_align", "psroi_align"])
def test_a_pile_sums_accurately_and_alike_in_either_order(name):
    """Equal terms round the same way every time, which a plain float32 sum does not survive."""
    count, shape = 9000, (1, 1, 4, 4)
    grad = np.full((count, 1, 1, 1), 1.1, np.float32)
    boxes = np.tile([1.0, 1, 2, 2], (count, 1))
    results = []
    for reverse in False, True:
        with emulated():
            RUNTIME.reverse = reverse
            results.append(getattr(roikernels, f"{name}_backward")(grad, shape, boxes, 1))
    assert_same_bits(*results)
    assert results[0][0, 0, 1, 1] == pytest.approx(1.1 * count, rel=1e-6)


@pytest.mark.parametrize("name", ["roi_align", "psroi_align"])
def test_a_nan_gradient_stays_where_it_has_weight(name):
    call = example(name, upright=[[0, 0.5, 0.5, 12.5, 10.5]], sampling_ratio=1)
    grad = np.ones((1, 4, 2, 3), np.float32)
    grad[0, 1, 1, 1] = np.nan
    weighted = call.expected_gradients(np.isnan(grad).astype(np.float32))[0] != 0
    with emulated():
        assert (np.isnan(call.backward(DIRECT, grad)) == weighted).all()


@pytest.mark.parametrize("name", ["prroi_pool", "prroi_pool-sensitive"])
def test_precise_bins_narrower_than_the_rounding_of_their_edges(name):
    """Each box is a few float32 steps wide and straddles a pixel's centre."""
    step = np.spacing(np.float32(7.9))
    upright = [[0, 8 - n * step, 8 - step, 8 + 2 * step, 8 + 2 * n * step] for n in range(1, 6)]
    call = example(name, upright=upright, output_size=(3, 7))
    grad = call.upstream()
    with emulated("cramped"):
        got = call.results(DIRECT, grad)
    assert_close(leaves(got), leaves([call.expected(), call.expected_gradients(grad)]))


def test_samples_fall_where_a_true_division_puts_them():
    """The kernels divide by a corrected product. On a ramp, any other quotient would show."""
    ends = np.random.default_rng(4).uniform(0.01, 1, 500).astype(np.float32)
    ramp = np.tile(np.arange(2, dtype=np.float32), (1, 1, 2, 1))
    boxes = np.column_stack([np.full((500, 2), 0.5), ends + 0.5, np.full(500, 0.5)])
    sizes = boxes[:, 2].astype(np.float32) - np.float32(0.5)
    for bins in 3, 7, 11:
        with emulated():
            got = roikernels.roi_align(ramp, boxes, (1, bins), sampling_ratio=1)[:, 0, 0, 0]
        assert_same_bits(got, sizes / np.float32(bins) / 2)


def test_operators_that_are_equal_as_tuples_get_their_own_kernels():
    options = {"x": (1, 4, 5, 5), "dtype": "float32", "boxes": (3, 5), "output_size": 2}
    mean, _ = launches_of("psroi_pool", convention="torchvision", **options)
    precise, _ = launches_of("prroi_pool", position_sensitive=True, **options)
    axes = [dict(launches[-1].kernel.defines)["AXIS"] for launches in (mean, precise)]
    assert axes == ["MeanAxis", "PreciseAxis"]


@pytest.mark.parametrize(
    ("shape", "count", "offset"),
    [
        ((2, 256, 64, 64), 100, "int32"),
        ((64, 256, 512, 512), 100, "int64"),
        ((2, 256, 64, 64), 2**24, "int64"),
    ],
)
@pytest.mark.parametrize("name", ["roi_align", "psroi_align", "roi_pool", "roi_align_rotated"])
def test_arrays_past_32_bits_get_wide_offsets(name, shape, count, offset):
    boxes = (count, 1 + OPERATORS[name].boxes.numbers)
    for launches in launches_of(name, shape, "float32", True, boxes=boxes, output_size=2):
        own = [launch.kernel for launch in launches if not launch.kernel.file.startswith("copy")]
        assert {dict(kernel.defines).get("OFFSET") for kernel in own} - {None} == {offset}
