"""The tables that end a run, in Markdown.

python -m tests.benchmarks.report RESULTS.json ...
"""

import statistics
import sys

from tests.benchmarks.results import LEVEL, comparisons, load

LONG_CALL = 200e-6
_NOTHING = "-"
_RELATED = (
    "\\* The peer computes a related operator: adaptive `roi_align` for `prroi_pool`, or "
    "`psroi_pool` with other rounding. It is checked against our version of that operator, and "
    "our timed call against an independent result."
)


def duration(seconds):
    unit, size = ("s", 1) if seconds >= 0.9995 else ("ms", 1e-3)
    if seconds < 0.0009995:
        unit, size = "µs", 1e-6
    return f"{seconds / size:.3g} {unit}"


def markdown(rows):
    """Rows are dictionaries with the same keys."""
    lines = [list(rows[0]), *[list(row.values()) for row in rows]]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _verdict(is_met):
    return {True: "yes", False: "NO", None: _NOTHING}[is_met]


def _ratio(comparison):
    if comparison.target.kind == "forwards" and comparison.forwards:
        return f"{comparison.forwards:.2f} forwards"
    return f"{comparison.ratio:.2f}" if comparison.ratio else _NOTHING


def _columns(comparison):
    case, peer, (kind, value) = comparison.case, comparison.peer, comparison.target
    targets = {
        "ratio": f"{value:g}",
        "forwards": f"≤ {value:g} forwards",
        "host": f"host < {duration(value)}",
        "bandwidth": f"1 and {value:.0%}",
    }
    return {
        "Row": case.row.title,
        "Direction": case.variant.replace("_", ", "),
        "Layout": case.layout.upper(),
        "Ours": duration(comparison.seconds),
        "Fastest peer": peer["contender"] + "\\*" * peer["related"] if peer else _NOTHING,
        "Its time": duration(comparison.peer_seconds) if peer else _NOTHING,
        "Ratio": _ratio(comparison),
        "Target": targets[kind],
        "Met": _verdict(comparison.is_met),
        "Of copy": f"{comparison.share:.0%}",
        **({"Serial": f"{comparison.info['serial']:.1%}"} if "serial" in comparison.info else {}),
    }


def _section(title, rows, found):
    bandwidth = found[0].info["copy_bandwidth"] / 1e9
    met = sum(bool(comparison.is_met) for comparison in found)
    note = [_RELATED] * any(c.peer and c.peer["related"] for c in found)
    summary = f"A copy moves {bandwidth:.1f} GB/s. {met} of {len(found)} targets are met."
    return "\n\n".join([f"### {title}", markdown(rows), summary, *note])


def cpu_table(records):
    numba, numpy = comparisons(records, "numba"), comparisons(records, "numpy")
    if not (main := numba or numpy):
        return None
    rows = [_columns(comparison) for comparison in main.values()]
    for case, row in zip(main, rows, strict=True) if numba and numpy else ():
        alone = numpy.get(case)
        row["NumPy alone"] = duration(alone.seconds) if alone else _NOTHING
        row["Its ratio"] = _ratio(alone) if alone else _NOTHING
        row["Its target"] = f"{case.numpy_target.value:g}" if main[case].peer else _NOTHING
        row["Met too"] = _verdict(alone and alone.is_met)
    found = list(main.values())
    title = f"CPU, float32, {found[0].info['contender']}, threads: {found[0].info['threads']}"
    return _section(title, rows, found)


def gpu_table(records):
    if not (found := list(comparisons(records, "ours").values())):
        return None
    rows = [
        {
            **dict(list(_columns(c).items())[:3]),
            "Type": c.case.row.dtype or c.case.dtype,
            **_columns(c),
            "Our host time": duration(c.info["host"]),
            "Its host time": duration(c.peer["host"]) if c.peer else _NOTHING,
        }
        for c in found
    ]
    return _section(f"GPU, device time: {found[0].info['card']}", rows, found)


def _scratch_figures(records):
    """For each row and back end, the case that needs the most."""
    for backend in ("numba", "numpy"):
        worst = {}
        for c in sorted(comparisons(records, backend).values(), key=lambda c: c.info["scratch"]):
            worst[c.case.name] = c
        for _, c in sorted(worst.items()):
            title = f"{c.case.row.title}, most scratch ({backend})"
            yield title, c.info["scratch"], c.case.scratch_bound(), "bytes"


def _figures(records):
    given = [f for record in records for f in record["extra_info"].get("figures", ())]
    return [*_scratch_figures(records), *given]


def missed_costs(records):
    return [title for title, value, limit, _ in _figures(records) if limit and value > limit]


def costs_table(records):
    formats = {"s": duration, "x": "{:.1f} times".format, "bytes": lambda n: f"{n / 1e6:.1f} MB"}
    formats["share"] = "{:.0%}".format
    rows = [
        {
            "Cost": title,
            "Measured": formats[unit](value),
            "Limit": formats[unit](limit) if limit else _NOTHING,
            "Met": _verdict(limit and value <= limit),
        }
        for title, value, limit, unit in _figures(records)
    ]
    return f"### Memory, growth, start-up and host time\n\n{markdown(rows)}" if rows else None


def sweep_table(records):
    """How many of the odd shapes we win, and the ten that we lose by the most."""
    if not (results := [r for record in records for r in record["extra_info"].get("odd", ())]):
        return None
    long = [ours <= LEVEL * theirs for *_, ours, theirs in results if theirs > LONG_CALL]
    slow = sum(ours > slow_limit(theirs) for *_, ours, theirs in results)
    rows = [
        {
            "Call": title,
            "Ours": duration(ours),
            "Peer": peer,
            "Its time": duration(theirs),
            "Within the rule": _verdict(ours <= slow_limit(theirs)),
        }
        for title, peer, ours, theirs in sorted(results, key=lambda r: slow_limit(r[3]) / r[2])[:10]
    ]
    median = statistics.median([theirs / ours for *_, ours, theirs in results])
    summary = (
        f"We are ahead or level on {sum(long)} of the {len(long)} calls that take the peer over "
        f"{duration(LONG_CALL)}. Over all {len(results)} the median ratio is {median:.1f}, "
        f"and {slow} take over twice the peer's time plus 150 µs. The ten worst:"
    )
    return f"### Odd shapes, one thread\n\n{summary}\n\n{markdown(rows)}"


def gpu_sweep_table(records):
    """Return how many of the GPU's odd shapes are within their limits, and the ten worst."""
    if not (
        results := [r["extra_info"]["gpu_odd"] for r in records if "gpu_odd" in r["extra_info"]]
    ):
        return None
    rows = [
        {
            "Call": title,
            "Ours": duration(ours),
            "Peer": peer,
            "Its time": duration(theirs),
            "Limit": duration(limit),
            "Met": _verdict(ours <= limit),
        }
        for title, peer, ours, theirs, limit in sorted(results, key=lambda r: r[4] / r[2])
    ]
    met = sum(ours <= limit for *_, ours, _, limit in results)
    summary = f"{met} of {len(rows)} calls are within their limits. The ten worst:"
    return f"### Odd shapes on the GPU\n\n{summary}\n\n{markdown(rows[:10])}"


def slow_limit(peer_seconds):
    return 2 * peer_seconds + 150e-6


def tables(records):
    sections = costs_table, cpu_table, gpu_table, sweep_table, gpu_sweep_table
    return "\n\n".join(filter(None, [section(records) for section in sections]))


if __name__ == "__main__":
    print(tables(load(sys.argv[1:])))
