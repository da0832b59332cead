"""Every back end, and the reference, reproduce the results recorded from other libraries."""

import json
from pathlib import Path

import numpy as np
import pytest

import roikernels
from roikernels._ops.operators import OPERATORS, RECORDS
from tests import reference
from tests.operators.arrays import (
    TOLERANCE,
    assert_close,
    channels_innermost,
    channels_to_end,
    channels_to_front,
    each,
    leaves,
)

FILES = sorted((Path(__file__).parent / "cases").glob("*.npz"))
every_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


def read_cases(path):
    with np.load(path) as archive:

        def resolve(node):
            return archive[node["array"]] if set(node) == {"array"} else node

        return json.loads(archive["index"].tobytes(), object_hook=resolve)["cases"]


def replay(case, call, args, options):
    """Yield each result beside its record, with the cells to ignore and a tolerance."""
    results = call(case["op"], *args, **options)
    results = results if isinstance(results, tuple) else (results,)
    masks = case.get("ignore") or [None] * len(case["outputs"])
    for position, (want, mask) in enumerate(zip(case["outputs"], masks, strict=True)):
        yield results[position], want, False if mask is None else mask, tolerance_of(want)
    options = {name: value for name, value in options.items() if name != "return_indices"}
    for name, want in case["grads"].items():
        got = call(f"{case['op']}_backward", case["grad_output"], *args, **options, wrt=name)
        # Paddle computes box gradients in float32, even for float64 boxes.
        yield got, want, False, max(tolerance_of(want), 1e-6 if name == "boxes" else 0)


def tolerance_of(recorded):
    return TOLERANCE.get(leaves(recorded)[0].dtype.name, 0)


def rearranged(case):
    """The same call with `x` in the other memory order, and an image column as `image_index`."""
    (x, second, *rest), options = case["args"], dict(case["kwargs"])
    if case["op"] not in OPERATORS:
        return [np.asfortranarray(x), second, *rest], options
    if options.get("channel_axis") == -1:
        x = channels_to_end(channels_to_front(x).copy())
    else:
        x = each(channels_innermost, x)
    if isinstance(second, np.ndarray) and "boxes" not in case["grads"]:
        options["image_index"], second = second[:, 0].astype(np.int64), second[:, 1:]
    return [x, second, *rest], options


def test_every_operator_has_recorded_results():
    assert {case["op"] for path in FILES for case in read_cases(path)} == set(RECORDS)


@every_file
def test_back_end(backend, path):
    def call(name, *args, **options):
        return backend.call(getattr(roikernels, name), *args, **options)

    for case in read_cases(path):
        for args, options in (case["args"], case["kwargs"]), rearranged(case):
            for got, want, ignore, tolerance in replay(case, call, args, options):
                assert [a.dtype for a in leaves(got)] == [a.dtype for a in leaves(want)]
                assert_close(got, want, ignore=ignore, tolerance=tolerance)


def call_reference(name, *args, channel_axis=1, **options):
    if channel_axis == -1:
        args = [channels_to_front(a) if np.ndim(a) > 2 else a for a in args]
        return channels_to_end(call_reference(name, *args, **options))
    if name.startswith("multiscale"):
        *features, sets, size = args
        rows = [[image, *box] for image, boxes in enumerate(sets) for box in boxes]
        args = *features, np.array(rows), size
    return getattr(reference, name)(*args, **options)


@every_file
def test_reference(path):
    for case in read_cases(path):
        for got, want, ignore, limit in replay(case, call_reference, case["args"], case["kwargs"]):
            assert_close(got, want, ignore=ignore, tolerance=limit)
