"""`crop` in PyTorch, in ONNX and in JAX."""

import inspect
from unittest.mock import patch

import numpy as np
import pytest
import torch

import roikernels as rk
import roikernels.torch as rkt
from roikernels.torch._export import crops, portable
from tests.crops.cases import KINDS, NORMALISED, noise, regions
from tests.crops.test_arguments import UNSOUND, with_one_sound
from tests.operators.arrays import assert_close, assert_same_bits
from tests.pytorch.test_emulated import gpu, without_planning  # noqa: F401
from tests.shipping import runtimes

SIZE, INDEX = (9, 13), np.array([0, 0, 0, 1, 1, 1, 1])
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _without_compiling():
    with rk.cpu_backend("numpy"):
        yield


def arrays(results):
    return [np.asarray(each) for each in results]


class Cropper(torch.nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.kind, self.options = kind, {"keep_aspect": kind != "matrices", **NORMALISED, **options}

    def forward(self, image, given):
        return rkt.crop(image, SIZE, **{self.kind: given}, **self.options)

    def inputs(self, height=40, width=52, count=7):
        given = regions(self.kind, height, width)[self.kind][:count].astype(np.float32)
        return torch.tensor(noise(height, width, 3)), torch.tensor(given)

    def check(self, run, *sizes):
        image, given = self.inputs(*sizes)
        want = rk.crop(image.numpy(), SIZE, **{self.kind: given.numpy()}, **self.options)
        got = arrays(run(image, given))
        assert [each.dtype for each in got] == [each.dtype for each in want]
        assert_close(got, want)

    def dynamic_shapes(self):
        free = torch.export.Dim.DYNAMIC
        return {0: free, 1: free}, {0: free}


def test_the_signature_is_the_twin_s():
    own, twin = (inspect.signature(each.crop).parameters.values() for each in (rkt, rk))
    assert [(p.name, p.default) for p in own] == [(p.name, p.default) for p in twin][:-1]


@every_kind
def test_eager(kind):
    image, given = noise(2, 40, 52, 3), regions(kind)[kind]
    want = rk.crop(image, SIZE, **{kind: given}, image_index=INDEX, **NORMALISED)
    planar = torch.tensor(image).permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
    tensor, mean = torch.tensor(given, requires_grad=True), torch.tensor(NORMALISED["mean"])
    for form in [
        {kind: tensor, "image_index": torch.tensor(INDEX)},
        {kind: given.tolist(), "boxes_per_image": [3, 4]},
        {kind: list(tensor), "image_index": INDEX},
        {kind: [tensor[:3], given[3:]]},
    ]:
        with torch.autocast("cpu"):
            got = rkt.crop(planar, SIZE, **form, **NORMALISED | {"mean": mean})
        assert isinstance(got, rk.Crops)
        assert_same_bits(arrays(got), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, "float64", np.float16])
def test_types_and_their_fakes(dtype):
    image, boxes = Cropper("boxes").inputs()
    real, fake = (
        rkt.crop(image[..., 0].to(device), 4, boxes=boxes, dtype=dtype, channels_first=False)
        for device in ("cpu", "meta")
    )
    assert str(real.output.dtype).split(".")[1] in str(dtype)
    assert [(a.shape, a.stride(), a.dtype) for a in real] == [
        (a.shape, a.stride(), a.dtype) for a in fake
    ]


def test_refusals():
    image, boxes = Cropper("boxes").inputs()
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        rkt.crop(image.float().requires_grad_(), 4, boxes=boxes).output.sum().backward()
    with pytest.raises(TypeError, match=r"image must be a torch\.Tensor"):
        rkt.crop(image.numpy(), 4, boxes=boxes)
    with pytest.raises(TypeError, match=r"dtype must be .* got 'int32'"):
        rkt.crop(image, 4, boxes=boxes, dtype=torch.int32)
    with pytest.raises(ValueError, match="quads must have shape"):
        rkt.crop(image, 4, quads=boxes)


@every_kind
def test_malformed_regions_are_named_as_they_were_passed(kind):
    image, given = Cropper(kind).inputs()
    uneven = [given[0], given[1, :-1]]
    for bad in "text", ["text"], [given, None], uneven, [each.tolist() for each in uneven]:
        with pytest.raises((TypeError, ValueError), match=f"^{kind}"):
            rkt.crop(image, 4, **{kind: bad})


@every_kind
@pytest.mark.parametrize(
    "options", [{}, {"antialias": False, "border": "replicate", "channels_first": False}]
)
def test_on_another_device(kind, options):
    model = Cropper(kind, **options)
    with patch.object(portable, "_SERVED", set()):
        model.check(model)


def two_images():
    """The first holds an infinity, which only its own regions may see."""
    images = noise(2, 40, 52, 3).astype(np.float32)
    images[0, -1] = images[0, 0, 0] = np.inf
    return images, np.vstack([regions("boxes")["boxes"][[4, 3, 0]], [[-9, -9, -1, -1]]], dtype="f4")


def assert_keeps_images_apart(run):
    """`run` takes the images, the boxes and their `image_index`, and crops with a fill of 7."""
    images, boxes = two_images()
    index = np.array([1, 1, 0, 0])
    want = rk.crop(images, SIZE, boxes=boxes, image_index=index, fill=7).output
    assert np.isfinite(want).all()
    assert_close(np.asarray(run(*map(torch.tensor, (images, boxes, index)))[0]), want)


class BatchCropper(torch.nn.Module):
    def forward(self, images, boxes, index):
        return rkt.crop(images, SIZE, boxes=boxes, image_index=index, fill=7)


def test_an_infinity_stays_in_its_image_on_another_device():
    with patch.object(portable, "_SERVED", set()):
        assert_keeps_images_apart(BatchCropper())


def test_another_device_takes_few_samples_at_a_time(monkeypatch):
    sample, counts = crops._grid_sample, []
    monkeypatch.setattr(crops, "_BATCH_SAMPLES", 1000)
    monkeypatch.setattr(
        crops, "_grid_sample", lambda x, grid: counts.append(grid.shape[2]) or sample(x, grid)
    )
    image, boxes = noise(40, 52, 3), [[n, 3, n + 20, 18] for n in range(9)] + [[0, 0, 52, 40]]
    with patch.object(portable, "_SERVED", set()):
        got = rkt.crop(torch.tensor(image), 10, boxes=boxes).output
    assert_close(got.numpy(), rk.crop(image, 10, boxes=boxes).output)
    assert counts == [1200, 1200, 1200, 2400]


@pytest.mark.parametrize("sides", [(1, 1), (1, 9), (70, 150)])
@every_kind
def test_tiny_pictures_and_tiny_crops_on_another_device(kind, sides):
    image, options = noise(*sides, 3), regions(kind, *sides, (2, 3)) | NORMALISED
    with patch.object(portable, "_SERVED", set()):
        got = rkt.crop(torch.tensor(image), (2, 3), **options)
    assert_close(arrays(got), rk.crop(image, (2, 3), **options))


@pytest.mark.parametrize("kind", ["boxes", "quads"])
def test_widths_at_a_tie_are_the_same_on_another_device(kind):
    rng = np.random.default_rng(0)
    corners, down = rng.integers(0, 200, (300, 2)), 8 * rng.integers(1, 30, 300)
    sides = np.stack([down // 8 * (2 * rng.integers(1, 60, 300) + 1), down], axis=1)
    boxes = np.vstack([[127, 41, 518, 225], np.hstack([corners, corners + sides])]) / 10
    quads = torch.tensor(boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]])
    given = {kind: quads if kind == "quads" else torch.tensor(boxes), "keep_aspect": True}

    def widths():
        crops = rkt.crop(torch.zeros(9, 9), (4, 64), **given, antialias=False)
        rectified = rkt.roi_perspective_transform(torch.zeros(1, 1, 9, 9), quads, (5, 64))
        return crops.width.tolist(), rectified.width.tolist()

    want = widths()
    with patch.object(portable, "_SERVED", set()):
        assert widths() == want
    assert want[0][0] == 9


@pytest.mark.parametrize("channels", [None, []])
@pytest.mark.parametrize("rows", [2, 3])
def test_empties_on_another_device(channels, rows):
    image, sets = torch.tensor(noise(2, 8, 8, 3)), [torch.zeros(0, 5 - rows, 3), [np.eye(rows, 3)]]
    want = arrays(rkt.crop(image, SIZE, matrices=sets, channels=channels))
    with patch.object(portable, "_SERVED", set()):
        assert_close(arrays(rkt.crop(image, SIZE, matrices=sets, channels=channels)), want)


@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
@every_kind
def test_bad_regions_on_another_device(kind):
    image, given = noise(40, 52, 3), with_one_sound(kind, UNSOUND[kind])
    want = rk.crop(image, SIZE, **{kind: given}, mean=3, dtype="float64")
    given = torch.tensor(np.concatenate([given, given[:1] * np.nan]))
    with patch.object(portable, "_SERVED", set()):
        got = arrays(rkt.crop(torch.tensor(image), SIZE, **{kind: given}, mean=3, dtype="float64"))
    assert_close([each[:-1] for each in got], want)
    assert np.isnan(got[0][-1]).all()


@pytest.mark.slow
@every_kind
def test_compiles_once_for_any_sizes(kind):
    torch.compiler.reset()
    model = Cropper(kind)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    model.check(compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        model.check(compiled, 30, 71, 5)


@pytest.mark.slow
def test_a_cuda_graph_needs_no_upload(gpu):  # noqa: F811
    model = Cropper("matrices")
    inputs = model.inputs()
    want = arrays(model(*inputs))
    gpu.enter()
    gpu.capturing = True
    for _ in range(3):
        assert_close(arrays(model(*inputs)), want)
    with without_planning():
        assert_close(arrays(model(*inputs)), want)


@pytest.mark.slow
def test_export(tmp_path):
    model = Cropper("quads")
    program = torch.export.export(model, model.inputs(), dynamic_shapes=model.dynamic_shapes())
    torch.export.save(program, tmp_path / "crop.pt2")
    model.check(torch.export.load(tmp_path / "crop.pt2").module(), 30, 71, 5)
    plain = program.run_decompositions(rkt.decompositions())
    assert "roikernels" not in plain.graph_module.code
    model.check(plain.module(), 30, 71, 5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("kind", "dynamo"), [("boxes", True), *[(k, False) for k in KINDS]])
def test_onnx(kind, dynamo, tmp_path):
    from tests.shipping.test_onnx import exported

    model, axes = Cropper(kind), [{0: "height", 1: "width"}, {0: "count"}]
    _, run = exported(model, model.inputs(count=2), axes, model.dynamic_shapes(), dynamo, tmp_path)
    for each in run, runtimes.openvino(tmp_path / "model.onnx"):
        for sizes in (40, 52, 7), (30, 71, 1), (30, 71, 0):
            model.check(each, *sizes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_infinity_stays_in_its_image_in_onnx(tmp_path):
    from tests.shipping.test_onnx import exported

    inputs = *map(torch.tensor, two_images()), torch.zeros(4, dtype=torch.int64)
    assert_keeps_images_apart(exported(BatchCropper(), inputs, [{}] * 3, None, False, tmp_path)[1])
    assert_keeps_images_apart(runtimes.openvino(tmp_path / "model.onnx"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_without_antialiasing_has_static_shapes_and_only_casts_its_bytes(tmp_path):
    import onnx

    from tests.shipping.test_onnx import exported

    model = Cropper("matrices", antialias=False)
    operators, run = exported(model, model.inputs(), [{}, {}], None, False, tmp_path)
    model.check(run)
    assert not operators & {"Loop", "NonZero", "If"}
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert {node.op_type for node in nodes if "input_0" in node.input} == {"Cast"}


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@every_kind
def test_jax(jax, kind):
    import roikernels.jax as rkj

    image, given = noise(2, 40, 52, 3), regions(kind)[kind].astype(np.float32)
    options = NORMALISED | {"dtype": jax.numpy.float16, "std": np.array([58.0, 57, 56])}
    want = rk.crop(image, SIZE, **{kind: given}, image_index=INDEX, **options)
    listed = rkj.crop(image, SIZE, **{kind: [given[:3], given[3:]]}, **options)
    assert isinstance(listed, rkj.Crops)
    assert_close(arrays(listed), want)

    padded = np.concatenate([given, given[:1] * np.nan]), np.append(INDEX, -1)
    run = jax.jit(
        lambda given, index: rkj.crop(image, SIZE, **{kind: given}, image_index=index, **options)
    )
    got = arrays(run(*padded))
    assert_close([each[:-1] for each in got], want)
    assert not any(each[-1].any() for each in got)


def test_jax_vmap_and_grad(jax):
    import roikernels.jax as rkj

    images, boxes = noise(2, 40, 52, 3).astype(np.float32), regions("boxes")["boxes"]
    got = jax.vmap(lambda image: rkj.crop(image, SIZE, boxes=boxes).output)(images)
    assert_close(np.asarray(got[1]), rk.crop(images[1], SIZE, boxes=boxes).output)
    with pytest.raises(NotImplementedError, match="crop has no gradient"):
        jax.grad(lambda image: rkj.crop(image, SIZE, boxes=boxes).output.sum())(images[0])
