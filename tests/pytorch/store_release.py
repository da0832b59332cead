"""Wrote the files in stored/, each folder with that release of the package on the path.

test_stored.py reads them, and they must never be written again. Pickles name this module, so call
`main` after importing it.
"""

import io
import zipfile
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import roikernels
import roikernels.torch as rkt
from roikernels.torch import vision

STORED = Path(__file__).parent / "stored"
ROIS = [[0, 1.3, 0.7, 9.4, 7.83], [1, -1.7, 2.3, 6.1, 11.3], [1, 4.3, 3.1, 7.7, 5.9]]


def inputs():
    """The features, boxes and offsets."""
    x = (torch.arange(240.0, dtype=torch.float64) ** 2 % 37).reshape(2, 4, 5, 6)
    offsets = torch.linspace(-1, 1, 24, dtype=torch.float64).reshape(3, 2, 2, 2)
    return [t.requires_grad_() for t in (x, torch.tensor(ROIS, dtype=torch.float64), offsets)]


def turned(rois):
    return torch.cat([rois, rois[:, 1:2]], 1)


def cornered(rois):
    return rois[:, [0, 1, 2, 3, 2, 3, 4, 1, 4]]


class EveryOperator(torch.nn.Module):
    """Each option has a value other than its default in some call."""

    def forward(self, x, rois, offsets):
        fixed, bare, half = rois.detach(), rois[:, 1:], {"spatial_scale": 0.5}
        maps, scales = [x, x[:, :, ::2, ::2] * 2], (0.5, 0.25)
        rule = {"canonical_size": 12, "canonical_level": 3, "image_index": [1, 0, 0]}
        moves = {"group_size": (1, 2), "sample_per_part": 2, "trans_std": 0.3}
        return (
            rkt.roi_align(x, rois, (2, 3), **half, sampling_ratio=1, aligned=False),
            rkt.roi_align(x.movedim(1, -1), [bare[:1], bare[1:]], 2, channel_axis=-1),
            rkt.psroi_align(x, fixed, 2, **half, sampling_ratio=3),
            rkt.multiscale_roi_align(maps, bare, 2, spatial_scales=scales, **rule),
            rkt.multiscale_roi_align(maps, rois, 2, spatial_scales=scales, levels=[1, 1, 0]),
            rkt.prroi_pool(x, bare, 2, **half, position_sensitive=True, boxes_per_image=[2, 1]),
            rkt.psroi_pool(x, fixed, 2, **half),
            vision.ps_roi_pool(x, rois, 2, 0.5),
            rkt.deformable_psroi_pool(x, fixed, offsets, 2, **half, **moves),
            rkt.deformable_psroi_pool(x, fixed, None, 2, **half),
            rkt.roi_pool(x, fixed, (1, 2), **half),
            rkt.roi_align_rotated(x, turned(fixed), 2, **half, sampling_ratio=2, clockwise=True),
            *rkt.roi_perspective_transform(x, cornered(fixed), (2, 3), **half, keep_aspect=False),
            *rkt.max_pool(x, 3, 2, ((1, 0), 1), ceil_mode=True, return_indices=True),
            rkt.max_pool(x, 2, dilation=(2, 1)),
            rkt.avg_pool(x, 4, 3, "same", count_include_pad=True),
            rkt.adaptive_max_pool(x.flatten(2), 4),
            rkt.adaptive_avg_pool(x, (2, 1)),
        )


class EveryOperatorOf020(EveryOperator):
    """Adds what release 0.2.0 added, and results that are named tuples."""

    def forward(self, x, rois, offsets):
        fixed, picture = rois.detach(), x.detach().movedim(1, -1)
        boxes, rotated, scores = fixed[:, 1:], turned(fixed)[:, 1:], fixed[:, 2]
        value, shapes = x.flatten(2).mT.unflatten(2, (2, 2)), [(4, 6), (2, 3)]
        locations = offsets.view(2, 1, 2, 3, 2) / 3 + 0.5
        points = locations, locations[..., 0] ** 2
        inside = boxes / 5 + 1.5
        colours = {"channels": [2, 0], "mean": (1, 2), "std": 4, "channels_first": False}
        return (
            *super().forward(x, rois, offsets),
            rkt.deformable_psroi_pool(x, fixed, offsets, 2, group_size=1, convention="mmcv"),
            rkt.avg_pool(x, 3, divisor_override=2),
            rkt.deformable_attention(value, shapes, *points, points_per_level=[1, 2]),
            rkt.box_iou(boxes, boxes.roll(1, 0), paired=True, over="first"),
            rkt.box_iou_rotated(rotated, rotated, clockwise=True),
            rkt.nms(boxes, scores, 0.1, groups=fixed[:, 0]),
            rkt.nms_rotated(rotated, scores, 0.05, size=4),
            rkt.crop(picture, (2, 3), boxes=inside, image_index=[1, 0, 0], **colours),
            rkt.roi_perspective_transform(x, cornered(fixed), (2, 3)),
        )


class DropIns(torch.nn.Module):
    """Calls everything that `torch.jit.script` can compile."""

    def __init__(self):
        super().__init__()
        self.align = vision.RoIAlign((2, 3), 0.5, 2, True)
        self.pyramid = vision.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=48)

    def forward(self, x, rois, offsets):
        boxes, maps = rois[:, 1:], {"a": x, "b": x[:, :, ::2, ::2]}
        rotated = torch.cat([boxes, 10 * boxes[:, :1]], 1).detach()
        return (
            self.align(x, rois),
            self.pyramid(maps, [boxes], [(10, 12)]),
            vision.roi_pool(x, [boxes[:1], boxes[1:]], 2, 0.5),
            vision.ps_roi_align(x, rois, 2, 0.5, 3),
            vision.ps_roi_pool(x, rois, 2, 0.5),
            vision.nms(boxes, rois[:, 2], 0.1),
            vision.batched_nms(boxes, rois[:, 2], rois[:, 0], 0.1),
            vision.box_iou(boxes, offsets.view(6, 4) + 3, "cxcywh"),
            vision.box_iou(rotated, rotated, "cxcywhr"),
        )


def multi_scale_deformable_attention_v2(
    value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list, method=""
):
    raise AssertionError("the layer was not swapped")


class Attention(torch.nn.Module):
    """Reaches the attention through an attribute and through its module, as `transformers` does."""

    def __init__(self):
        super().__init__()
        self.core = multi_scale_deformable_attention_v2

    def forward(self, x, rois, offsets):
        locations = offsets.view(2, 1, 2, 3, 2) / 3 + 0.5
        given = x.view(2, 30, 2, 2), [(5, 6)], locations, rois[:, 1].expand(2, 1, 2, 3), [3]
        return self.core(*given), multi_scale_deformable_attention_v2(*given)


def trained(model):
    """The results, and the gradients of their squares."""
    given = inputs()
    results = tree_leaves(model(*given))
    loss = sum(result.square().sum() for result in results if result.requires_grad)
    return [result.detach() for result in results], torch.autograd.grad(loss, given)


def modules():
    half = {"spatial_scale": 0.5}
    return {
        "align": rkt.RoIAlign(2, **half, aligned=False),
        "sensitive": rkt.PSRoIAlign(2, **half),
        "pyramid": rkt.MultiScaleRoIAlign(2, spatial_scales=(0.5, 0.25), canonical_size=24),
        "precise": rkt.PrRoIPool(2, **half),
        "tracker": rkt.PrRoIPool2D(1, 2, 0.5),
        "mean": rkt.PSRoIPool(2, **half, convention="torchvision"),
        "maximum": rkt.RoIPool(2, **half),
        "rotated": rkt.RoIAlignRotated(2, **half),
        "perspective": rkt.RoIPerspectiveTransform((2, 3), **half),
        "deformable": rkt.DeformablePSRoIPool(4, 2, **half, hidden_features=3).double(),
        "vision_align": vision.RoIAlign(2, 0.5, 2),
        "vision_maximum": vision.RoIPool(2, 0.5),
        "vision_sensitive": vision.PSRoIAlign(2, 0.5, 2),
        "vision_mean": vision.PSRoIPool(2, 0.5),
        "vision_pyramid": vision.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=48),
    }


@torch.no_grad()
def pooled_by(named_modules):
    x, rois, _ = inputs()
    maps = [x, x[:, :, ::2, ::2]]
    special = {
        "pyramid": (maps, rois),
        "rotated": (x, turned(rois)),
        "perspective": (x, cornered(rois)),
        "vision_pyramid": (dict(zip("ab", maps, strict=True)), [rois[:, 1:]], [(10, 12)]),
    }
    found = {name: each(*special.get(name, (x, rois))) for name, each in named_modules.items()}
    return {**found, "perspective": tuple(found["perspective"])}


class Calls(TorchDispatchMode):
    """Collects the calls of our ops."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if op.namespace == "roikernels":
            self.found.append((op, args, results))
        return results


MODELS = {"0.1.0": EveryOperator, "0.2.0": EveryOperatorOf020}


def save_script(program, path):
    """Save a TorchScript program without its debugging files, which hold the sources' paths."""
    torch.jit.save(program, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(entry, source.read(entry))


@roikernels.cpu_backend("numpy")
def main():
    folder, model = STORED / roikernels.__version__, MODELS[roikernels.__version__]()
    folder.mkdir()
    example = tuple(t.detach() for t in inputs())
    program = torch.export.export(model, example)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program.pt2")
    with Calls() as calls:
        expected = {"program": trained(model)}
    expected["calls"] = [(op.name().split("::")[1], *rest) for op, *rest in calls.found]
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("roikernels::")]
    schemas = [torch._C._get_schema(*name.partition(".")[::2]) for name in sorted(names)]
    expected["schemas"] = [str(schema) for schema in schemas]

    torch.manual_seed(0)
    every = torch.nn.ModuleDict(modules())
    torch.nn.init.normal_(every["deformable"].predictor[-1].weight)
    expected["modules"] = pooled_by(every)
    torch.save(every, folder / "modules.pt")
    torch.save(every.state_dict(), folder / "state.pt")

    if roikernels.__version__ != "0.1.0":
        from roikernels.torch.transformers import swap_attention

        save_script(torch.jit.script(DropIns()), folder / "scripted.pt")
        save_script(torch.jit.trace(model, example, check_trace=False), folder / "traced.pt")
        swap_attention(layer := Attention())
        torch.save(layer, folder / "swapped.pt")
        expected |= {"scripted": trained(DropIns()), "swapped": trained(layer)}
    torch.save(expected, folder / "expected.pt")
