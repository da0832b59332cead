"""Seeded random window pooling, against the reference and against PyTorch."""

import numpy as np
import pytest

import roikernels

from .arrays import LAYOUTS, assert_close, channels_to_end
from .calls import MAXIMA, Call
from .examples import WINDOW_OPERATORS, for_each

every_rank = pytest.mark.parametrize("rank", [1, 2, 3])


def trials(backend):
    """Nearly every new window is a new CUDA kernel, which the emulator takes a while to build."""
    return 4 if backend.name == "emulator" else 25


def random_x(rng, rank, special):
    """Few distinct values, so that ties are everywhere."""
    sides = rng.integers(1, [40, 13, 7][rank - 1], rank)
    x = rng.integers(-3, 4, (rng.integers(1, 3), rng.choice([1, 3, 4]), *sides)).astype(np.float32)
    for value in special:
        x[rng.random(x.shape) < rng.choice([0, 0.03, 0.6], p=[0.5, 0.4, 0.1])] = value
    return LAYOUTS[rng.choice(["dense", "innermost", "sliced"])](x)


def random_sizes(rng, rank, low, high):
    sizes = tuple(rng.integers(low, high + 1, rank).tolist())
    return sizes[0] if rng.random() < 0.4 else sizes


def random_options(rng, name, rank):
    if name.startswith("adaptive"):
        return {"output_size": random_sizes(rng, rank, 1, 7)}
    pairs = rng.integers(0, 3, (rank, 2)).tolist()
    paddings = [0, random_sizes(rng, rank, 0, 2), pairs, "same", "Valid", "SAME"]
    options = {
        "kernel_size": random_sizes(rng, rank, 1, 4),
        "stride": random_sizes(rng, rank, 1, 4) if rng.random() < 0.8 else None,
        "padding": paddings[rng.integers(len(paddings))],
        "dilation": random_sizes(rng, rank, 1, 3) if rng.random() < 0.3 else 1,
        "ceil_mode": rng.random() < 0.5,
    }
    return options | ({"count_include_pad": rng.random() < 0.5} if name == "avg_pool" else {})


@every_rank
@for_each(WINDOW_OPERATORS)
def test_against_the_reference(backend, name, rank):
    rng, checked = np.random.default_rng(rank), 0
    while checked < trials(backend):
        call = Call(name, random_x(rng, rank, [np.nan, -np.inf]), random_options(rng, name, rank))
        if not call.is_possible():
            with pytest.raises(ValueError, match=r"\d"):
                call.forward(backend)
            continue
        call.check(backend)
        last = call.map_x(channels_to_end).forward(backend, channel_axis=-1)
        assert_close(last, channels_to_end(call.expected()))
        if name in MAXIMA:
            got = call.forward(backend, return_indices=True)
            assert_close(got, call.expected(return_indices=True), tolerance=0)
        checked += 1


@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 1, 1)], ids=str)
@for_each(["max_pool", "avg_pool"])
def test_common_windows_at_every_width(backend, name, window):
    """These have fast paths, whose vectors end somewhere else at each width."""
    rng = np.random.default_rng(0)
    options = dict(zip(["kernel_size", "stride", "padding"], window, strict=True))
    sizes = [(6, 16), (5, 33), (3, 4, 7), (4, 3), (5, 7), (4, 8), (3, 9), (4, 64), (4, 5, 8)]
    cases = [(size, layout) for size in sizes for layout in ("dense", "innermost")]
    for size, layout in cases[: 5 if backend.name == "emulator" else None]:
        x = rng.integers(-3, 4, (1, 4, *size)).astype(np.float32)
        x.flat[rng.integers(0, x.size, 4)] = np.nan, np.nan, np.inf, -np.inf
        Call(name, LAYOUTS[layout](x), options | {"ceil_mode": size[0] == 5}).check(backend)


def options_that_torch_has(rng, name, x):
    rank = x.ndim - 2
    if name.startswith("adaptive"):
        return random_options(rng, name, rank)
    kernel = rng.integers(1, np.minimum(x.shape[2:], 4) + 1)
    options = {
        "kernel_size": kernel.tolist(),
        "stride": rng.integers(1, 4, rank).tolist(),
        "padding": rng.integers(0, kernel // 2 + 1).tolist(),
        "ceil_mode": rng.random() < 0.5,
    }
    if name == "avg_pool":
        return options | {"count_include_pad": rng.random() < 0.5}
    return options | {"dilation": rng.integers(1, 3, rank).tolist()}


@every_rank
@for_each(WINDOW_OPERATORS)
def test_against_torch(backend, name, rank):
    torch = pytest.importorskip("torch")
    peer = getattr(torch.nn.functional, f"{name}{rank}d")
    rng, checked = np.random.default_rng(10 + rank), 0
    while checked < trials(backend):
        x = random_x(rng, rank, [-np.inf])
        # One NaN at most: of several in a window, PyTorch picks the last and we the first.
        x[tuple(rng.integers(x.shape))] = rng.choice([np.nan, 0])
        call = Call(name, x, options_that_torch_has(rng, name, x))
        if not call.is_possible():
            continue
        tensor = torch.tensor(x.copy(), requires_grad=True)
        want = peer(tensor, **call.arguments)
        grad_output = call.upstream(tuple(want.shape))
        want.backward(torch.from_numpy(grad_output))
        assert_close(call.forward(backend), want.detach().numpy())
        assert_close(call.backward(backend, grad_output), tensor.grad.numpy())
        if name in MAXIMA:
            indices = peer(tensor, **call.arguments, return_indices=True)[1]
            assert_close(call.forward(backend, return_indices=True)[1], indices.numpy())
        checked += 1


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("stride", [1, 2, 3, 4, 5])
@for_each(["max_pool", "avg_pool"])
def test_rows_cut_into_several_items(backend, name, stride):
    """Each item pads its own stretch of a row, and threads take several items in turn."""
    x = np.random.default_rng(stride).random((1, 2, 3, 35_003 * stride), np.float32)
    options = {"kernel_size": (2, 3), "stride": (1, stride), "padding": ((1, 0), (2, 1))}
    call = Call(name, x, options | {"dilation": (1, 1 + stride % 2), "ceil_mode": True})
    grad_output = call.output(backend)
    with roikernels.cpu_backend("numpy"):
        want = call.results(backend, grad_output)
    assert_close(call.results(backend, grad_output), want)
