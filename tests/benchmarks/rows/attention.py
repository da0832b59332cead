"""Deformable attention in a DETR's encoder and decoder."""

from functools import partial
from importlib.util import find_spec

import numpy as np

from tests.benchmarks.peer import Peer
from tests.benchmarks.rows.row import ArrayData, ArrayRow, bytes_of

WRT = ("value", "locations", "weights")
ENCODER_LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))
DECODER_LEVELS = ((80, 80), (40, 40), (20, 20))
_PILES = 4
_PEERS = (Peer("grid_sample", "rows.attention_peers.grid_sample"),)
if find_spec("torch_ms_deform_attn"):  # It builds from source, so no extra installs it.
    _PEERS += (Peer("torch_ms_deform_attn", "rows.attention_peers.extension", ("cpu",)),)


def _pixel_centres(shapes):
    grids = [(np.indices(shape)[::-1].reshape(2, -1).T + 0.5) / shape[::-1] for shape in shapes]
    return np.concatenate(grids)


def draw(shapes, images, queries, spread, dtype, piled, small, heads=8, channels=32, points=4):
    """Without `queries` there is one on every pixel. `spread` is in each level's pixels."""
    rng = np.random.default_rng(0)
    if small:
        shapes = [(height // 12, width // 12) for height, width in shapes]
        images, queries, heads = min(images, 2), queries and 20, 2
    centres = rng.random((images, queries, 2)) if queries else _pixel_centres(shapes)[None]
    if piled:  # a quarter of the queries look at a few objects
        own = centres[:, ::4]
        own[...] = rng.random((_PILES, 2))[rng.integers(_PILES, size=own.shape[:2])]
    shape = images, centres.shape[1], heads, len(shapes), points
    offsets = rng.standard_normal((*shape, 2), np.float32) * spread
    sides = np.array(shapes)[:, None, ::-1]
    positions = centres[:, :, None, None, None] * sides - 0.5 + offsets
    # The peer rounds positions otherwise, so at a whole one it could take the other derivative.
    positions += 0.002 * (np.abs(positions - positions.round()) < 0.001)
    locations = (positions + 0.5) / sides
    weights = rng.random(shape, np.float32)
    pixels = sum(height * width for height, width in shapes)
    arrays = {
        "value": rng.standard_normal((images, pixels, heads, channels), np.float32).astype(dtype),
        "locations": locations.astype(np.float32),  # as under autocast
        "weights": weights / weights.sum((3, 4), keepdims=True),
    }
    grad = rng.standard_normal((*shape[:2], heads * channels), np.float32).astype(dtype)
    return ArrayData("deformable_attention", arrays, {"shapes": tuple(shapes)}, grad, WRT)


def _least_bytes(data, direction):
    """Only the sampled part of the value must be read, which is the part that gets a gradient."""
    gradient = data.call("backward")()[0]
    return bytes_of(data, direction) - gradient[gradient == 0].nbytes


def row(title, *workload, **targets):
    drawn, given = partial(draw, *workload), {"wrt": WRT, "least_bytes": _least_bytes, **targets}
    return ArrayRow(title, "deformable_attention", drawn, _PEERS, **given)


ROWS = {
    # The GPU's targets are those against the flat baseline, the faster peer.
    "detr_encoder": row(
        "DETR encoder", ENCODER_LEVELS, 1, 0, 2.5, cpu_targets=(6, 6), gpu_targets=(2.5, 2)
    ),
    "detr_decoder": row("DETR decoder", DECODER_LEVELS, 1, 300, 4, cpu_targets=(5, 3)),
    "detr_decoder_16": row(
        "DETR decoder, 16 images", DECODER_LEVELS, 16, 300, 4, gpu_targets=(1.3, 1.3)
    ),
    "detr_decoder_4": row(
        "DETR decoder, the encoder's levels", ENCODER_LEVELS, 4, 300, 4, gpu_targets=(1.3, 1.3)
    ),
}


def odd_calls(rng):
    import torch

    while True:
        height, width = rng.integers(6, 60, 2).tolist()
        shapes = [(-(-height >> n), -(-width >> n)) for n in range(rng.integers(1, 5))]
        images, queries = int(rng.choice([1, 2, 4])), int(rng.choice([0, 1, 10, 100, 900]))
        heads, channels = int(rng.choice([1, 4, 8, 16])), int(rng.choice([4, 12, 16, 24, 32, 64]))
        points, dtype = int(rng.choice([1, 2, 3, 4, 8])), rng.choice(["float32"] * 3 + ["float64"])
        data = draw(shapes, images, queries, 2, dtype, False, False, heads, channels, points)
        data = data.map(lambda array, dtype=dtype: array.astype(dtype))
        direction = rng.choice(["forward", "backward"])
        title = (
            f"{'backward of ' * (direction == 'backward')}deformable_attention, "
            f"{data.arrays['weights'].shape} points on {data.arrays['value'].shape} {dtype}"
        )
        tensors = data.map(torch.from_numpy)
        yield title, data.call(direction), {p.name: p.call(tensors, direction) for p in _PEERS}
