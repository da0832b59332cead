"""Runs the manual's recipes on other libraries' models, which get random weights.

Those libraries patch PyTorch when they are imported, so test_recipes.py gives each a process.
"""

import copy
import importlib.util
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import roikernels.torch as rkt
from roikernels.torch import ms_deform_attn
from roikernels.torch.transformers import swap_attention
from tests.pytorch.store_release import Calls

MANUAL = (Path(__file__).parents[2] / "docs/guide/attention.md").read_text(encoding="utf-8")
PICTURE = np.random.default_rng(0).integers(256, size=(160, 160, 3), dtype=np.uint8)


def check(recipe, run, op, count, **names):
    """Check that a line of the manual keeps a result, and leads to `count` calls of our op."""
    assert recipe in MANUAL
    want = run()
    exec(recipe, {"swap_attention": swap_attention, "MSDA": ms_deform_attn, "rkt": rkt, **names})
    with Calls() as calls:
        got = run()
    assert [called.name() for called, *_ in calls.found].count(f"roikernels::{op}_forward") == count
    assert all(tensor.numel() for tensor in want)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def shaken(model):
    """Move the weights off the zeros that would hide where a layer samples."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model.eval()


def with_gradients(output, model):
    """Return an output, and the gradients of the layers that place the samples."""
    offsets = [p for name, p in model.named_parameters() if "sampling_offsets" in name]
    return [output, *torch.autograd.grad(output.sin().mean(), offsets)]


def ultralytics():
    import torchvision
    import ultralytics

    model = ultralytics.RTDETR("rtdetr-l.yaml")
    network, pictures = copy.deepcopy(shaken(model.model)).train(), torch.rand(2, 3, 160, 160)

    def predict():
        model.predictor = None  # It holds a copy of the network from its first call.
        return [model.predict(PICTURE, imgsz=160, conf=0, verbose=False)[0].boxes.conf]

    check("swap_attention(model.model)", predict, "deformable_attention", 6, model=model)
    check(
        "ultralytics.nn.modules.transformer.multi_scale_deformable_attn_pytorch = "
        "MSDA.multi_scale_deformable_attn_pytorch",
        lambda: with_gradients(network(pictures)[0], network),
        "deformable_attention",
        6,
        ultralytics=ultralytics,
    )

    yolo = ultralytics.YOLO("yolo11n.yaml")
    shaken(yolo.model)
    check(
        "torchvision.ops.nms = rkt.vision.nms",
        lambda: [yolo.predict(PICTURE, imgsz=160, conf=1e-9, iou=0.3, verbose=False)[0].boxes.data],
        "nms",
        1,
        torchvision=torchvision,
    )


def rfdetr():
    import rfdetr

    model = rfdetr.RFDETRNano(pretrain_weights=None, device="cpu", resolution=320)
    network, pictures = copy.deepcopy(shaken(model.model.model)), torch.rand(1, 3, 320, 320)
    check(
        "swap_attention(model.model.model)",
        lambda: [torch.from_numpy(model.predict(PICTURE, threshold=0).confidence)],
        "deformable_attention",
        2,
        model=model,
    )
    check(
        "rfdetr.models.ops.modules.ms_deform_attn.ms_deform_attn_core_pytorch = "
        "MSDA.ms_deform_attn_core_pytorch",
        lambda: with_gradients(network(pictures)["pred_boxes"], network),
        "deformable_attention",
        2,
        rfdetr=rfdetr,
    )


def groundingdino():
    """Its whole model downloads a tokenizer, so this loads only the file of its attention."""
    folder = Path(importlib.util.find_spec("groundingdino").origin).parent
    with patch.object(sys, "path", [str(folder / "models/GroundingDINO"), *sys.path]):
        from ms_deform_attn import MultiScaleDeformableAttention

    model, query = shaken(MultiScaleDeformableAttention(16, 2, 2, 3)), torch.rand(26, 3, 16)
    given = {
        "reference_points": torch.rand(3, 26, 2, 2),
        "level_start_index": torch.tensor([0, 20]),
    }
    given["spatial_shapes"] = torch.tensor([[4, 5], [2, 3]])
    check(
        "swap_attention(model)",
        lambda: with_gradients(model(query, **given), model),
        "deformable_attention",
        1,
        model=model,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
    print("checked")
