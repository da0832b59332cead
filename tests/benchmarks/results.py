"""Gathers pytest-benchmark's records into one comparison for each case."""

import json
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.cases import CPU_TARGETS, ENOUGH_BANDWIDTH, GPU_TARGETS, Case, Target

OURS = ("numba", "numpy", "ours")
LEVEL = 1.05  # Up to this share of the peer's time counts as level with it.


def save(records, path):
    """Replace the file in one step, so that it is whole whenever the process dies."""
    partial = Path(f"{path}.partial")
    partial.write_text(json.dumps({"machine_info": {"cpu": {}}, "benchmarks": records}))
    partial.replace(path)


def load(paths):
    """The records of files from --benchmark-json, --benchmark-save or --save-each."""
    runs = [json.loads(Path(path).read_text()) for path in paths]
    return [
        {**record, "cpu": run["machine_info"]["cpu"].get("brand_raw")}
        for run in runs
        for record in run["benchmarks"]
    ]


class Comparison(NamedTuple):
    """One of our back ends on one case. What was not run is None."""

    case: Case
    info: dict
    seconds: float
    forward_seconds: float | None
    peer: dict | None  # the fastest
    peer_seconds: float | None
    target: Target

    @property
    def ratio(self):
        return self.peer_seconds and self.peer_seconds / self.seconds

    @property
    def forwards(self):
        return self.forward_seconds and self.seconds / self.forward_seconds

    @property
    def share(self):
        return self.info["bytes"] / self.seconds / self.info["copy_bandwidth"]

    @property
    def is_met(self):
        kind, value = self.target
        if kind == "host":
            return self.info["host"] < value
        if kind == "forwards":
            return self.forwards and self.forwards <= value
        if kind == "bandwidth":
            return self.ratio and self.ratio >= 1 and self.share >= value
        if self.share >= ENOUGH_BANDWIDTH and (self.ratio or 1) * LEVEL >= 1:
            return True
        return self.ratio and self.ratio >= value


def comparisons(records, contender):
    """For "numba", "numpy" or "ours", which is the GPU's.

    Times are medians. A contender that has several runs counts with the middle one.
    """
    table, runs, cases = "gpu" if contender == "ours" else "cpu", {}, {}
    for record in records:
        info = record["extra_info"]
        if info.get("table") == table:
            entry = record["stats"]["median"], info
            runs.setdefault((Case(*info["case"]), info["contender"]), []).append(entry)
    for (case, name), entries in runs.items():
        entries.sort(key=lambda entry: entry[0])
        cases.setdefault(case, {})[name] = entries[len(entries) // 2]
    found = {}
    for case, entries in cases.items():
        if contender not in entries:
            continue
        peers = [entry for name, entry in entries.items() if name not in OURS]
        peer_seconds, peer = min(peers, key=lambda entry: entry[0], default=(None, None))
        forward = cases.get(case._replace(variant="forward"), {}).get(contender, [None])[0]
        target = case.target(GPU_TARGETS if table == "gpu" else CPU_TARGETS)
        if contender == "numpy":
            target = case.numpy_target
        seconds, info = entries[contender]
        found[case] = Comparison(case, info, seconds, forward, peer, peer_seconds, target)
    return found
