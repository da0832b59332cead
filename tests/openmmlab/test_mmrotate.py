"""mmrotate's shipped configs with random weights, its training script and its validation."""

import re
from multiprocessing import dummy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.openmmlab.test_models import SIDES, shrink
from tests.operators.processes import ROOT, run_python

pytestmark = pytest.mark.slow


RTMDET = "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py"
# mmrotate refuses the mmdetection that the other tests need, though it runs on it.
AS_MMDET_3_0 = """
import sys, types
sys.modules["mmdet.version"] = types.SimpleNamespace(__version__="3.0.0", version_info=(3, 0, 0))
"""


@pytest.fixture
def shipped(ops, monkeypatch):
    """Return the folder of mmrotate's configs and scripts."""
    monkeypatch.setattr(pytest.importorskip("mmdet"), "__version__", "3.0.0")
    monkeypatch.delattr("mmengine.runner.checkpoint.CheckpointLoader.load_checkpoint")
    return Path(pytest.importorskip("mmrotate").__file__).parent / ".mim"


def read_config(shipped, path):
    """Return a shipped config, made narrow and with no pretrained weights."""
    from mmengine import Config

    config = Config.fromfile(shipped / "configs" / path)
    model = config.model
    for part in model, *model.get("bbox_head_refine", []):
        shrink(part)
    if "ResNet" in model.backbone.type:
        model.backbone.base_channels = model.backbone.stem_channels = 4
        model.neck.in_channels = [channels // 16 for channels in model.neck.in_channels]
    return config


def batch():
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData
    from mmrotate.structures import RotatedBoxes

    boxes, samples = [[40, 36, 44, 28, -0.3], [85, 60, 60, 32, -0.6]], []
    for _ in range(2):
        facts = {"img_shape": SIDES, "ori_shape": SIDES, "scale_factor": (1.0, 1.0)}
        samples.append(DetDataSample(metainfo=facts))
        truth = {"bboxes": RotatedBoxes(boxes), "labels": torch.tensor([3, 7])}
        samples[-1].gt_instances = InstanceData(**truth)
    images = torch.randint(0, 256, (2, 3, *SIDES), dtype=torch.uint8)
    return {"inputs": list(images), "data_samples": samples}


@pytest.mark.parametrize(
    ("path", "learner"),
    [
        (RTMDET, "bbox_head.rtm_reg.0.weight"),  # Only the IoU loss reaches this.
        (
            "r3det/r3det-oc_r50_fpn_1x_dota.py",
            "bbox_head_refine.0.feat_refine_module.conv_1_1.weight",
        ),
        ("s2anet/s2anet-le135_r50_fpn_1x_dota.py", "bbox_head_refine.0.or_conv.weight"),
    ],
    ids=["rotated_rtmdet", "r3det", "s2anet"],
)
def test_a_training_step_and_a_prediction(shipped, path, learner):
    from mmengine import DefaultScope
    from mmengine.model import revert_sync_batchnorm
    from mmrotate.registry import MODELS

    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmrotate"):
        model = revert_sync_batchnorm(MODELS.build(read_config(shipped, path).model))
    model.init_weights()
    losses = model.train()(**model.data_preprocessor(batch(), True), mode="loss")
    model.parse_losses(losses)[0].backward()
    assert model.get_parameter(learner).grad.any()
    torch.optim.SGD(model.parameters(), 1e-4).step()
    assert all(parameter.isfinite().all() for parameter in model.parameters())

    with torch.no_grad():
        results = model.eval().test_step(batch())
    for result in results:
        found = result.pred_instances
        assert found.bboxes.shape == (20, 5)
        assert found.bboxes.isfinite().all()
        assert (found.scores.diff() <= 0).all()


def draw_pictures(folder, count):
    """Write pictures of bright bars, with their corners in the format of the DOTA data set."""
    import cv2

    rng = np.random.default_rng(0)
    for name in "images", "annfiles":
        (folder / name).mkdir(parents=True)
    for number in range(count):
        picture, lines = rng.integers(0, 60, (128, 128, 3), np.uint8), []
        for centre, name in ((40, 40), "plane"), ((90, 85), "ship"):
            corners = cv2.boxPoints((centre, (50, 22), rng.uniform(0, 180))).astype(np.int32)
            cv2.fillPoly(picture, [corners], (250, 200, 150))
            lines.append(" ".join([*map(str, corners.ravel()), name, "0\n"]))
        cv2.imwrite(str(folder / f"images/P{number}.png"), picture)
        (folder / f"annfiles/P{number}.txt").write_text("".join(lines))


def test_an_epoch_and_its_validation_through_the_launcher(shipped, tmp_path):
    draw_pictures(tmp_path / "trainval", 4)
    config = read_config(shipped, RTMDET)
    config.train_cfg.update(max_epochs=1, val_interval=1)
    config.default_hooks.logger.interval = 1
    for loader in config.train_dataloader, config.val_dataloader:
        loader.update(batch_size=2, num_workers=1)
        loader.dataset.update(data_root=str(tmp_path), img_shape=(128, 128))
        for step in loader.dataset.pipeline:
            step.update({name: (128, 128) for name in ("scale", "size") if name in step})
    config.dump(tmp_path / "config.py")
    (tmp_path / "sitecustomize.py").write_text(AS_MMDET_3_0)
    script = shipped / "tools/train.py", tmp_path / "config.py", "--work-dir", tmp_path / "run"
    settings = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "ROIKERNELS_CPU_BACKEND": "numpy"}
    printed = run_python("-m", "roikernels.torch.mmcv", *script, seconds=400, **settings)
    losses = [float(loss) for loss in re.findall(r"Epoch\(train\).* loss_bbox: (\S+)", printed)]
    assert [0 < loss < 9 for loss in losses] == [True, True]
    assert re.search(r"\| ship +\| 4 ", printed)  # The metric's table counts the true boxes.
    assert re.search(r"Epoch\(val\) \[1\]\[2/2\] +dota/mAP: [01]\.", printed)
    assert (tmp_path / "run/epoch_1.pth").exists()


def test_the_dota_metric(shipped, monkeypatch):
    """Its detections carry their scores as a sixth column."""
    evaluation = pytest.importorskip("mmrotate.evaluation")
    # Threads replace its four spawned workers, each of which would import everything again.
    monkeypatch.setattr(evaluation.functional.mean_ap, "get_context", lambda method: dummy)

    truth = torch.tensor([[50, 50, 40, 10, 0.7], [150, 80, 30, 12, -0.4], [90, 200, 60, 20, 0]])
    found = torch.cat([truth + 0.05, truth[:1] * torch.tensor([1, 1, 1, 1, -1])])
    sample = {
        "img_id": "P0001",
        "gt_instances": {"bboxes": truth, "labels": torch.tensor([0, 1, 1])},
        "ignored_instances": {"bboxes": truth[:0], "labels": torch.zeros(0, dtype=torch.long)},
        "pred_instances": {
            "bboxes": found,
            "scores": torch.tensor([0.8, 0.7, 0.6, 0.9]),
            "labels": torch.tensor([0, 1, 1, 0]),
        },
    }
    metric = evaluation.DOTAMetric()
    metric.dataset_meta = {"classes": ("plane", "ship", "harbor")}
    metric.process({}, [sample])
    # The best plane is turned the wrong way, which halves that class's precision.
    assert metric.evaluate(1)["dota/mAP"] == pytest.approx((0.5 + 1) / 2)
