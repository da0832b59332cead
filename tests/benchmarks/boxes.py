"""Seeded boxes of the three kinds, sorted by image, with a leading image column."""

from typing import NamedTuple

import numpy as np

_OBJECTS = 3  # in each image, for piled boxes
_TILT = 0.15  # of a line of text, in radians
_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


class Boxes(NamedTuple):
    """The root of a box's area is log-normal, and its aspect ratio is log-uniform."""

    count: int
    median: float
    sigma: float = 0.95
    kind: str = "upright"
    aspect: tuple[float, float] = (1 / 3, 3)

    def draw(self, images, extent, piled):
        """Boxes within `extent`, a (width, height), and equally many in each image."""
        rng, each = np.random.default_rng(0), (images, self.count // images)
        side = rng.lognormal(np.log(self.median), self.sigma, each)
        stretch = np.exp(rng.uniform(*np.log(self.aspect), each) / 2)
        size = np.stack([side * stretch, side / stretch], -1)
        turn = {"upright": 0, "rotated": np.pi, "quad": _TILT}[self.kind]
        angle = rng.uniform(-turn, turn, each)
        centre = rng.uniform(0, extent, (*each, 2))
        if piled:
            pile = slice(None, None, 4)
            owner = rng.integers(min(_OBJECTS, each[1]), size=size[0, pile].shape[0])
            jitter = rng.normal(0, 0.1, (2, *size[:, pile].shape))
            centre[:, pile] = centre[:, owner] + jitter[0] * size[:, owner]
            size[:, pile], angle[:, pile] = size[:, owner] * np.exp(jitter[1]), angle[:, owner]

        if self.kind == "upright":
            numbers = np.clip([centre - size / 2, centre + size / 2], 0, extent - 1)
            numbers = np.concatenate(numbers, -1)
            numbers[..., 2:] = np.maximum(numbers[..., 2:], numbers[..., :2] + 1)
        else:
            numbers = self._turned(rng, centre, size, angle, extent)
        image = np.repeat(np.arange(images), each[1])
        return np.column_stack([image, numbers.reshape(len(image), -1)]).astype(np.float32)

    def _turned(self, rng, centre, size, angle, extent):
        corners = _CORNERS * size[..., None, :]
        if self.kind == "quad":
            corners += rng.uniform(-0.1, 0.1, corners.shape) * size[..., None, 1:]
        cos, sin = np.cos(angle), np.sin(angle)
        corners = corners @ np.moveaxis(np.array([[cos, -sin], [sin, cos]]), (0, 1), (-2, -1))
        # Wholly inside the map, since grid_sample treats the border differently.
        reach = np.abs(corners).max(-2)
        fit = np.minimum((0.4 * extent / reach).min(-1, keepdims=True), 1)
        margin = reach * fit + 0.05 * extent.min()
        centre = np.clip(centre, margin, extent - margin)
        if self.kind == "quad":
            return centre[..., None, :] + corners * fit[..., None]
        return np.concatenate([centre, size * fit, angle[..., None]], -1)
