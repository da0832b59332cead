"""mmdetection's shipped configs, made narrow, train and predict with random weights."""

from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

SIDES = 96, 128
NARROWER = {256: 32, 512: 32, 1024: 32}
WIDTHS = {"out_channels", "in_channels", "feat_channels", "embed_dims", "output_channels"}
WIDTHS |= {"conv_out_channels", "fc_out_channels", "feedforward_channels"}
FEWER = {"nms_pre": 60, "max_per_img": 20, "num": 16, "num_queries": 20, "num_layers": 1}
FEWER["score_thr"] = 0.0  # or random weights would find nothing


@pytest.fixture(autouse=True)
def _no_downloads(ops, monkeypatch):
    monkeypatch.delattr("mmengine.runner.checkpoint.CheckpointLoader.load_checkpoint")


def shrink(config):
    for name, value in config.items():
        if name == "init_cfg":
            config[name] = None
        elif isinstance(value, dict):
            shrink(value)
        elif name in WIDTHS and isinstance(value, int):
            config[name] = NARROWER.get(value, value)
        elif name in FEWER:
            config[name] = FEWER[name]


def build(path, **changes):
    mmdet = pytest.importorskip("mmdet")
    from mmdet.registry import MODELS
    from mmengine import Config, DefaultScope

    config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / path).model
    shrink(config)
    config.backbone.base_channels = config.backbone.stem_channels = 4
    config.neck.in_channels = [channels // 16 for channels in config.neck.in_channels]
    for name, value in changes.items():
        config[name].update(value)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(config)
    model.init_weights()
    return model


def batch():
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmengine.structures import InstanceData

    boxes, masks = torch.tensor([[8.0, 10, 70, 60], [50, 30, 120, 90]]), torch.zeros(2, *SIDES)
    masks[:, 30:60, 50:70] = 1
    samples = []
    for _ in range(2):
        facts = {"img_shape": SIDES, "ori_shape": SIDES, "scale_factor": (1.0, 1.0)}
        truth = {"labels": torch.tensor([3, 7]), "masks": BitmapMasks(masks.byte().numpy(), *SIDES)}
        samples.append(DetDataSample(metainfo=facts))
        samples[-1].gt_instances = InstanceData(bboxes=boxes, **truth)
    images = torch.randint(0, 256, (2, 3, *SIDES), dtype=torch.uint8)
    return {"inputs": list(images), "data_samples": samples}


@pytest.mark.parametrize(
    ("path", "changes", "learner"),
    [
        ("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", {}, "roi_head.mask_head.convs.0.conv.weight"),
        (
            "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
            {"positional_encoding": {"num_feats": 16}, "bbox_head": {"embed_dims": 32}},
            "encoder.layers.0.self_attn.sampling_offsets.weight",
        ),
        (
            "dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py",
            {},
            "roi_head.bbox_roi_extractor.roi_layers.0.offset_fc.4.weight",
        ),
        (
            "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
            {"backbone": {"zero_init_residual": False}},
            "backbone.layer2.0.conv2.conv_offset.weight",
        ),
    ],
    ids=["mask_rcnn", "deformable_detr", "deformable_pooling", "deformable_convolution"],
)
def test_a_training_step_and_a_prediction(ops, path, changes, learner):
    from mmengine.optim import OptimWrapper

    model = build(path, **changes).train()
    weight = model.get_parameter(learner)
    before = weight.detach().clone()
    losses = model.train_step(batch(), OptimWrapper(torch.optim.SGD(model.parameters(), 1e-4)))
    assert all(loss.isfinite() for loss in losses.values())
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert not torch.equal(weight, before)

    with torch.no_grad():
        results = model.eval().test_step(batch())
    for result in results:
        found = result.pred_instances
        assert found.bboxes.shape == (20, 4)
        assert found.bboxes.isfinite().all()
        assert (found.scores.diff() <= 0).all()
        assert "mask" not in path or found.masks.shape == (20, *SIDES)
