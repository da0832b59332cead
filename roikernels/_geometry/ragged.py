"""These functions handle rows of different lengths that are stored end to end."""

from itertools import pairwise

import numpy as np

from roikernels._core.device import HostArray

# A part is its number and the count of equal parts. None is the whole.
Part = tuple[HostArray, HostArray] | None


def row_starts(lengths: HostArray) -> HostArray:
    """Return where each row starts, and then where the last one ends."""
    starts = np.zeros(lengths.size + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    return starts


def ranges(firsts: HostArray, lengths: HostArray, starts: HostArray) -> HostArray:
    """Join `range(first, first + length)` of every row. `starts` comes from `row_starts`."""
    joined: HostArray = (firsts.ravel() - starts[:-1]).repeat(lengths.ravel())
    joined += np.arange(starts[-1])
    return joined


def part_of(firsts: HostArray, lengths: HostArray, part: Part) -> tuple[HostArray, HostArray]:
    """Return the firsts and lengths of one part of each range."""
    if part is None:
        return firsts, lengths
    number, total = part
    skipped = lengths * number // total
    return firsts + skipped, lengths * (number + 1) // total - skipped


def batches(costs: HostArray, budget: float) -> list[slice]:
    """Split items into runs that exceed the budget by at most one item's cost."""
    totals = costs.cumsum()
    if totals[-1] <= budget:
        return [slice(0, len(costs))]
    return equal_runs((totals - costs) // budget)


def equal_runs(keys: HostArray) -> list[slice]:
    """Return a slice for each run of equal keys."""
    edges = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
    return [slice(start, stop) for start, stop in pairwise(edges)]
