"""Swap the poolers of torchvision's Mask R-CNN for ours, and time both.

    python examples/mask_rcnn_swap.py [--size 512] [--repeats 5]

It needs torchvision, downloads nothing (the weights are random), and uses a GPU if there is one.
"""

import argparse
import statistics
import time

import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from roikernels.torch.vision import MultiScaleRoIAlign

POOLERS = "box_roi_pool", "mask_roi_pool"


def swap_poolers(model):
    """Assign them to a built model, since its constructor insists on torchvision's own class."""
    for name in POOLERS:
        old = getattr(model.roi_heads, name)
        new = MultiScaleRoIAlign(old.featmap_names, old.output_size, old.sampling_ratio)
        setattr(model.roi_heads, name, new)


def record_inputs(model, images):
    """Detect, and keep what each pooler was given."""
    inputs = {}
    for name in POOLERS:
        pooler = getattr(model.roi_heads, name)
        pooler.register_forward_pre_hook(lambda _, given, n=name: inputs.update({n: given}))
    with torch.no_grad():
        return model(images)[0], dict(inputs)


def milliseconds(pooler, features, boxes, shapes, repeats):
    """The median time of a forward and a backward pass, after one run that compiles."""
    features = {name: level.detach().requires_grad_() for name, level in features.items()}

    def now():
        if boxes[0].is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() * 1000

    forward, backward = [], []
    for _ in range(repeats + 1):
        start = now()
        pooled = pooler(features, boxes, shapes)
        forward.append(now() - start)
        grad = torch.ones_like(pooled)
        start = now()
        torch.autograd.grad(pooled, list(features.values()), grad, allow_unused=True)
        backward.append(now() - start)
    return statistics.median(forward[1:]), statistics.median(backward[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=512, help="the image's side in pixels")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    size, device = arguments.size, "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    counts = {"rpn_post_nms_top_n_test": size * 2, "box_detections_per_img": max(size // 5, 1)}
    model = MaskRCNN(backbone, 3, min_size=size, max_size=size, **counts).to(device).eval()
    images = [torch.rand(3, size, size, device=device)]

    theirs = {name: getattr(model.roi_heads, name) for name in POOLERS}
    before, inputs = record_inputs(model, images)
    swap_poolers(model)
    after, _ = record_inputs(model, images)
    torch.testing.assert_close(after["scores"], before["scores"], rtol=0, atol=1e-3)
    print(f"Both models give the same {len(after['scores'])} scores, on the {device.upper()}.")

    print(f"{'':40}{'forward':>12}{'backward':>12}")
    for name, given in inputs.items():
        poolers = {"torchvision": theirs[name], "roikernels": getattr(model.roi_heads, name)}
        for library, pooler in poolers.items():
            forward, backward = milliseconds(pooler, *given, arguments.repeats)
            label = f"{name}, {len(given[1][0])} boxes, {library}"
            print(f"{label:40}{forward:9.2f} ms{backward:9.2f} ms")


if __name__ == "__main__":
    main()
