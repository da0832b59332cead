"""Draws the speed-ups of a saved run on a GPU, and prints its tables.

python -m tests.benchmarks.chart RESULTS.json ... [--folder docs/figures]
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from tests.benchmarks.report import tables
from tests.benchmarks.results import comparisons, load
from tests.benchmarks.workloads import LAYOUTS

_COLOURS = {True: "#0b62c4", False: "#d9480f"}


def _label(case):
    layout = f", {case.layout.upper()}" * (case.layout in LAYOUTS)
    return case.row.title + layout + ", float16" * (case.dtype == "float16")


def draw(found, title, path):
    """One bar for each case that has a peer, from 1 to its ratio."""
    found = [c for c in found if c.ratio and "piled" not in c.case.variant]
    labels = list(dict.fromkeys(_label(c.case) for c in found))
    figure = Figure(figsize=(11, 1.6 + 0.27 * len(labels)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    panels = dict(zip(("forward", "backward"), panels, strict=True))
    for c in found:
        axes, y = panels[c.case.direction], labels.index(_label(c.case))
        axes.barh(y, c.ratio - 1, 0.7, left=1, color=_COLOURS[bool(c.is_met)])
        target = c.target.value if c.target.kind == "ratio" else 1
        axes.plot([target] * 2, [y - 0.45, y + 0.45], "k", linewidth=1.5)
        text = f"{c.ratio:.1f} ({c.peer['contender']})"
        axes.text(max(c.ratio, target, 1) * 1.08, y, text, va="center", fontsize=8)
    ratios = [c.ratio for c in found]
    for direction, axes in panels.items():
        axes.set(xscale="log", title=direction, xlabel="the fastest peer's time over ours")
        axes.set_xlim(min(*ratios, 1) * 0.8, max(*ratios, 20) * 6)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.axvline(1, color="0.4", linewidth=0.8)
    key = [Patch(color=_COLOURS[True], label="met"), Patch(color=_COLOURS[False], label="missed")]
    key.append(Line2D([], [], color="k", marker="|", linestyle="", markersize=12, label="target"))
    figure.legend(handles=key, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[2] / "docs/figures")
    args = parser.parse_args()
    records = load(args.results)
    print(tables(records))
    if gpu := list(comparisons(records, "ours").values()):
        draw(gpu, f"Device time on {gpu[0].info['card']}", args.folder / "gpu_speed.png")


if __name__ == "__main__":
    main()
