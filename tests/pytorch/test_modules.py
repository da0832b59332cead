"""The modules, and their use across processes."""

import copy
import io
import os
import pickle
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset

import roikernels
import roikernels.torch as rkt
from roikernels.torch import vision
from tests.pytorch.cases import BY_NAME, UPRIGHT, assert_identical

NAMES = {
    "roi_align": rkt.RoIAlign,
    "psroi_align": rkt.PSRoIAlign,
    "multiscale_roi_align": rkt.MultiScaleRoIAlign,
    "prroi_pool": rkt.PrRoIPool,
    "psroi_pool": rkt.PSRoIPool,
    "roi_pool": rkt.RoIPool,
    "roi_align_rotated": rkt.RoIAlignRotated,
    "roi_perspective_transform": rkt.RoIPerspectiveTransform,
}


def copies(module):
    pickled = pickle.dumps(module)
    assert b"roikernels.torch._" not in pickled
    return module, copy.deepcopy(module), pickle.loads(pickled)


@pytest.mark.parametrize("name", NAMES)
def test_a_module_and_its_copies_are_its_function(name):
    case = BY_NAME[name]
    x, boxes = case.tensors(channel_axis=-1).values()
    for module in copies(NAMES[name](**case.options, channel_axis=-1)):
        pooled = module(x, boxes[:, 1:], image_index=boxes[:, 0])
        assert_identical(pooled, case(x=x, boxes=boxes, channel_axis=-1))


def test_the_other_modules_and_their_copies_agree():
    x, boxes = BY_NAME["roi_align"].tensors(torch.float32).values()
    for module in (
        vision.RoIAlign(2, 0.5, 2),
        vision.RoIPool(2, 0.5),
        vision.PSRoIAlign(2, 0.5, 2),
        vision.PSRoIPool(2, 0.5),
        rkt.PrRoIPool2D(2, 3, 0.5),
        Detector().deformable.float(),
    ):
        assert_identical([each(x, boxes) for each in copies(module)], [module(x, boxes)] * 3)
    pyramid = vision.MultiScaleRoIAlign(["a", "b"], 2, 2)
    given = {"a": x, "b": x[:, :, ::2, ::2]}, [boxes[:, 1:]], [(10, 12)]
    want = pyramid(*given)
    assert_identical([each(*given) for each in copies(pyramid)], [want] * 3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_module_can_be_the_whole_model_for_the_torchscript_exporter():
    onnxruntime = pytest.importorskip("onnxruntime")
    x, boxes = BY_NAME["roi_align"].tensors(torch.float32).values()
    for module, features in [
        (rkt.RoIAlign(2, sampling_ratio=2), x),
        (rkt.DeformablePSRoIPool(4, 2).requires_grad_(False), x),
        (rkt.MultiScaleRoIAlign(2, spatial_scales=[1], sampling_ratio=2), [x]),
    ]:
        file, names = io.BytesIO(), ["x", "boxes"]
        torch.onnx.export(module, (features, boxes), file, input_names=names, dynamo=False)
        feed = {"x": x.numpy(), "boxes": boxes.numpy()}
        (got,) = onnxruntime.InferenceSession(file.getvalue()).run(None, feed)
        torch.testing.assert_close(torch.from_numpy(got), module(features, boxes))


def test_a_trackers_step():
    features, boxes = BY_NAME["prroi_pool"].tensors(channels_last=True).values()
    boxes[0, 3] = 0  # inside out, which gives no warning here
    pooled = rkt.PrRoIPool2D(2.0, 3, 1 / 2)(features, boxes.requires_grad_())
    pooled.view(len(boxes), -1).sum().backward()
    with pytest.warns(roikernels.BoxWarning):
        want = roikernels.prroi_pool_backward(
            torch.ones_like(pooled),
            features,
            boxes.detach(),
            (2, 3),
            spatial_scale=0.5,
            wrt="boxes",
        )
    assert_identical(boxes.grad, torch.from_numpy(want))


@pytest.mark.parametrize("channel_axis", [1, -1])
def test_the_deformable_layer_starts_plain_and_learns_a_shift(channel_axis):
    torch.manual_seed(0)
    options = {"output_size": 2, "group_size": 1, "channel_axis": channel_axis}
    x = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, 16)] * 2, indexing="ij"))[None]
    x, boxes = x.movedim(1, channel_axis), torch.tensor([[3.2, 4, 10, 11], [5, 2, 10, 7]])
    layer = rkt.DeformablePSRoIPool(2, hidden_features=8, **options)
    assert_identical(layer(x, boxes), rkt.deformable_psroi_pool(x, boxes, None, **options))
    assert len(layer(x, boxes[:0])) == 0

    target = rkt.deformable_psroi_pool(x, boxes, torch.ones(2, 2, 2, 2), **options)
    optimiser, losses = torch.optim.Adam(layer.parameters(), 0.03), []
    for _ in range(60):
        optimiser.zero_grad()
        losses.append((layer(x, boxes) - target).square().sum())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 100


def test_the_deformable_layer_checks_its_channels():
    with pytest.raises(ValueError, match="in_channels must be a multiple of 49"):
        rkt.DeformablePSRoIPool(256, 7)
    with pytest.raises(ValueError, match="in_channels=8"):
        rkt.DeformablePSRoIPool(8, 2)(torch.ones(1, 4, 5, 5), [[0, 0, 3, 3]])


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = torch.nn.Conv2d(4, 4, 1)
        self.shift = torch.nn.Parameter(torch.zeros(4))
        self.deformable = rkt.DeformablePSRoIPool(4, 2, group_size=1, hidden_features=4)
        torch.nn.init.normal_(self.deformable.predictor[-1].weight)
        self.double()

    def forward(self, x):
        features = rkt.max_pool(self.stem(x), 2, 1)
        boxes = [torch.tensor(UPRIGHT).double()[:, 1:] / 2] * len(x)
        precise = rkt.prroi_pool(features, [part + self.shift for part in boxes], 2)
        return (precise * self.deformable(features, boxes)).mean()


def train_on_one_image(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", f"file://{folder}/rendezvous", timedelta(minutes=2), world_size=2, rank=rank
    )
    model = torch.nn.parallel.DistributedDataParallel(Detector())
    with roikernels.cpu_backend("numpy"):
        model(BY_NAME["roi_align"].tensors()["x"][rank : rank + 1]).backward()
    torch.save([p.grad for p in model.parameters()], folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_give_the_gradients_of_one(tmp_path):
    torch.multiprocessing.spawn(train_on_one_image, (tmp_path,), nprocs=2)
    model = Detector()
    model(BY_NAME["roi_align"].tensors()["x"]).backward()
    want = [p.grad for p in model.parameters()]
    assert all(grad.any() for grad in want)
    for rank in 0, 1:
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), want)


class Crops(Dataset):
    """Enough work for the default back end to use its threads."""

    pool = rkt.RoIAlign(14, sampling_ratio=2)

    def __len__(self):
        return 2

    def __getitem__(self, item):
        x = torch.rand(1, 32, 64, 64, generator=torch.Generator().manual_seed(item))
        with roikernels.cpu_backend("numba"):
            return self.pool(x, torch.tensor([[1.5, 2, 60, 50]] * 64))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.slow
def test_data_loader_workers(start):
    pytest.importorskip("numba")
    want = [Crops()[0], Crops()[1]]  # before the fork, so that the parent has started its threads
    loader = DataLoader(Crops(), None, num_workers=1, timeout=120, multiprocessing_context=start)
    assert_identical(list(loader), want)
