"""Draws zone_plate.png: rings that grow finer outwards, shrunk four times by `crop`.

From the project's root:

    python -m docs.figures.draw_zone_plate
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import roikernels as rk

SIDE, SHRINK = 512, 4


def main():
    # A ring is 4 pixels wide at the edge's middle, and so 1 pixel of the crop.
    radius = np.hypot(*np.indices((SIDE, SIDE)) - (SIDE - 1) / 2)
    plate = np.round(127.5 + 127.5 * np.cos(np.pi * radius**2 / (2 * SIDE))).astype(np.uint8)
    panels = {f"The picture, {SIDE} pixels a side": plate}
    for antialias in False, True:
        crops = rk.crop(plate, SIDE // SHRINK, boxes=[[0, 0, SIDE, SIDE]], antialias=antialias)
        panels[f"crop to {SIDE // SHRINK}, antialias={antialias}"] = crops.output[0, 0]

    # Each panel has exactly the picture's pixels, so that drawing it resamples nothing.
    gap, caption, dots = 16, 48, 128
    width, height = 3 * SIDE + 2 * gap, SIDE + caption
    figure = Figure(figsize=(width / dots, height / dots), dpi=dots)
    for number, (title, pixels) in enumerate(panels.items()):
        left, each = number * (SIDE + gap), SIDE // len(pixels)
        figure.figimage(pixels.repeat(each, 0).repeat(each, 1), left, cmap="gray", vmin=0, vmax=255)
        figure.text((left + SIDE / 2) / width, (SIDE + 16) / height, title, ha="center", size=13)
    path = Path(__file__).with_name("zone_plate.png")
    figure.savefig(path)
    Image.open(path).convert("L").quantize(32).save(path, optimize=True)


if __name__ == "__main__":
    with rk.cpu_backend("numpy"):
        main()
