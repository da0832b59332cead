"""Fit a rotated box to a target by gradient descent on the loss (log IoU)² / 2.

python examples/fit_rotated_box.py [FIGURE.png]
"""

import sys
import time

import device
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import roikernels as rk

TARGET = np.array([[60, 45, 80, 24, 0.5]], np.float32)  # cx, cy, width, height, angle
START = np.array([[42, 66, 50, 30, -0.1]], np.float32)
STEPS, RATE = 200, 0.06


def fit(box, target, steps):
    """Return the box at the start and after each step."""
    boxes = [box]
    for _ in range(steps):
        iou = rk.box_iou_rotated(box, target, paired=True)
        by_iou = device.xp.log(iou) / iou  # The square makes the steps shrink near the target.
        gradient = rk.box_iou_rotated_backward(by_iou, box, target, paired=True)
        gradient[:, :4] *= box[:, 2] * box[:, 3]  # Lengths move in proportion to the box's size.
        box = box - RATE * gradient
        boxes.append(box)
    return device.to_host(device.xp.concatenate(boxes))


def draw(boxes, overlaps, path):
    figure = Figure(figsize=(10.5, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)

    def outline(box, **style):
        turn = {"angle": -np.degrees(box[4]), "rotation_point": "center"}
        left.add_patch(Rectangle(box[:2] - box[2:4] / 2, *box[2:4], **turn, **style))

    outline(TARGET[0], color="gold", alpha=0.5, linewidth=0, label="target")
    for box in boxes[1:90:10]:
        outline(box, fill=False, color="grey", linewidth=0.7)
    for step, name, colour in (0, "start", "red"), (-1, "fitted", "green"):
        label = f"{name}, IoU {overlaps[step]:.2f}"
        outline(boxes[step], fill=False, color=colour, linewidth=2, label=label)
    left.set(
        xlim=(5, 115), ylim=(90, 5), aspect="equal", title="Descent on centre, sides and angle"
    )
    left.legend(loc="lower right")
    right.plot(overlaps, linewidth=2)
    right.set(xlabel="step", ylabel="IoU with the target", xlim=(0, STEPS), ylim=(0, 1.02))
    right.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main(path="fit_rotated_box.png"):
    box, target = device.xp.asarray(START), device.xp.asarray(TARGET)
    fit(box, target, steps=1)  # The first calls compile.
    start = time.perf_counter()
    boxes = fit(box, target, STEPS)
    seconds = time.perf_counter() - start
    overlaps = rk.box_iou_rotated(boxes, TARGET)[:, 0]
    print(f"box_iou_rotated and its gradient, {device.description()}")
    print(f"{STEPS} steps in {seconds * 1e3:.0f} ms")
    print(f"IoU {overlaps[0]:.2f} -> {overlaps[-1]:.2f}")
    draw(boxes, overlaps, path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
