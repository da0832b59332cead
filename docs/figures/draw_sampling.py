"""Draws sampling.png: the weight that each pixel has in two outputs of each RoI operator.

The weights are the library's own gradients. From the project's root:

    python -m docs.figures.draw_sampling
"""

from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Polygon

import roikernels as rk

SIDE, BINS = 16, 3
SHOWN = {(0, 0): "#0b62c4", (2, 1): "#d9480f"}  # an output's (row, column), and its colour
BOX = [1.7, 2.4, 13.4, 12.8]
ROTATED = [8, 8, 11.5, 8.5, 0.45]
QUAD = [2.4, 3.6, 12.6, 1.3, 13.7, 13.4, 1.6, 10.7]
OFFSETS = np.zeros((1, 2, BINS, BINS))
OFFSETS[0, :, 0, 0], OFFSETS[0, :, 2, 1] = (1.5, -0.9), (-2.2, 1.3)

# The operator, what it does, its box, channels and options, and how far it shifts coordinates.
PANELS = [
    ("roi_pool", "the largest pixel of a rounded bin", BOX, 1, {}, 0),
    ("roi_align", "2 by 2 bilinear samples in a bin", BOX, 1, {"sampling_ratio": 2}, 0.5),
    ("prroi_pool", "the exact integral over a bin", BOX, 1, {}, 0),
    ("psroi_pool", "whole pixels, each bin from its own channel", BOX, BINS**2, {}, 0),
    (
        "deformable_psroi_pool",
        "samples moved by each bin's offset",
        *(BOX, BINS**2, {"offsets": OFFSETS, "sample_per_part": 2}, 0),
    ),
    ("roi_align_rotated", "samples in a turned bin", ROTATED, 1, {"sampling_ratio": 2}, 0.5),
    ("roi_perspective_transform", "one sample for each output", QUAD, 1, {"keep_aspect": False}, 0),
]


def picture(name, box, channels, options):
    x = np.random.default_rng(3).random((1, channels, SIDE, SIDE))
    colours = np.ones((SIDE, SIDE, 3))
    for (row, column), colour in SHOWN.items():
        grad = np.zeros((1, 1, BINS, BINS))
        grad[0, 0, row, column] = 1
        backward = getattr(rk, f"{name}_backward")
        weights = backward(grad, x, [box], output_size=BINS, **options)[0].sum(0)
        colours -= (weights / weights.max())[..., None] * (1 - np.array(to_rgb(colour)))
    return colours.clip(0, 1)


def corners_of(box):
    if len(box) == 4:
        return np.array(box)[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    if len(box) == 8:
        return np.reshape(box, (4, 2))
    cos, sin = np.cos(box[4]), np.sin(box[4])
    local = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2 * box[2:4]
    return local @ [[cos, -sin], [sin, cos]] + box[:2]


def draw_box(axes, box, shift):
    corners = corners_of(box) - shift
    axes.add_patch(Polygon(corners, fill=False, linewidth=1.6))
    if len(box) == 8:
        blank = np.zeros((1, 1, SIDE, SIDE))
        matrix = rk.roi_perspective_transform(blank, [box], BINS, keep_aspect=False).matrix[0]
        points = matrix @ [*np.indices((BINS, BINS)).reshape(2, -1), np.ones(BINS**2)]
        axes.plot(*points[:2] / points[2], "k.")
        return
    for t in np.arange(1, BINS) / BINS:
        for starts, ends in ([0, 3], [1, 2]), ([0, 1], [3, 2]):
            axes.plot(*((1 - t) * corners[starts] + t * corners[ends]).T, "k", linewidth=0.7)


def main():
    figure = Figure(figsize=(13, 7.4), layout="constrained")
    *panels, key = figure.subplots(2, 4).flat
    for axes, (name, caption, box, channels, options, shift) in zip(panels, PANELS, strict=True):
        axes.imshow(picture(name, box, channels, options))
        edges = np.arange(SIDE + 1) - 0.5
        axes.hlines(edges, *edges[[0, -1]], color="0.85", linewidth=0.5, zorder=0.5)
        axes.vlines(edges, *edges[[0, -1]], color="0.85", linewidth=0.5, zorder=0.5)
        draw_box(axes, box, shift)
        axes.set(xticks=[], yticks=[], xlabel=caption)
        axes.set_title(name, family="monospace", weight="bold")
    handles = [Patch(color=colour, label=f"weights of output {at}") for at, colour in SHOWN.items()]
    handles.append(Line2D([], [], color="k", label="the box and its 3 by 3 bins"))
    title = "Each square is a pixel.\nA darker one weighs more.\n"
    key.legend(handles=handles, loc="center", frameon=False, title=title, fontsize=11)
    key.set_axis_off()
    figure.savefig(Path(__file__).with_name("sampling.png"), dpi=100)


if __name__ == "__main__":
    with rk.cpu_backend("numpy"):
        main()
