"""The headline measure: how fast each engine repeats a run, as a multiple of onnxruntime's speed."""

import statistics
import sys
from collections.abc import Mapping
from functools import partial

from benchmarks.engines import PEER
from benchmarks.race import Entrant, median_ratio, race
from benchmarks.report import Report, Settings
from benchmarks.tasks import infer
from benchmarks.workloads import HEADLINE, WORKLOADS


def measure(settings: Settings) -> Report:
    results = {}
    for name in settings.names or HEADLINE:
        print(f"Racing on {name}", file=sys.stderr)
        workload = WORKLOADS[name]
        results[name] = race(workload.model(), partial(infer, feeds=workload.feeds(settings.batch_scale)), settings)
    return summarize(results, settings)


def summarize(results: Mapping[str, Mapping[str, Entrant]], settings: Settings) -> Report:
    title = f"Speed as a multiple of {PEER}'s"
    if settings.batch_scale > 1:
        title += f", batches {settings.batch_scale} times as large"
    columns = [f"{engine} {unit}" for engine in settings.rivals for unit in ("ms", "speed", "error")]
    report = Report(title, ["Workload", f"{PEER} ms", *columns])
    for name, entrants in results.items():
        cells = [cell for engine in settings.rivals for cell in _enter(report, name, engine, entrants)]
        report.rows.append([name, _milliseconds(entrants[PEER]), *cells])

    count = len(results.keys() & HEADLINE)
    if count > 1:
        _add_summary(report, settings, count)
    return report


def _enter(report: Report, name: str, engine: str, entrants: Mapping[str, Entrant]) -> list[str]:
    entrant = entrants[engine]
    if entrant.failure:
        report.note_failure(name, engine, entrant.failure)
        return ["-"] * 3
    speed = median_ratio(entrants[PEER].seconds, entrant.seconds)
    agrees = report.check_agreement(name, engine, entrant.error, WORKLOADS[name].tolerance)
    times = {"seconds": entrant.seconds, "peer_seconds": entrants[PEER].seconds}
    report.records.append(
        {"workload": name, "engine": engine, "speed": speed, "error": entrant.error, "agrees": agrees, **times}
    )
    return [_milliseconds(entrant), f"{speed:.2f}", f"{entrant.error:.0e}" + ("" if agrees else " (wrong)")]


def headline_speeds(report: Report, engine: str) -> list[float]:
    """A wrong answer has no speed."""
    records = [record for record in report.records if record["engine"] == engine and record["agrees"]]
    return [record["speed"] for record in records if record["workload"] in HEADLINE]


def _add_summary(report: Report, settings: Settings, count: int) -> None:
    means, worsts = [f"Geometric mean of {count}", ""], [f"Worst of {count}", ""]
    for engine in settings.rivals:
        speeds = headline_speeds(report, engine)
        caveat = "" if len(speeds) == count else f" (of {len(speeds)})"
        means += ["", f"{statistics.geometric_mean(speeds):.2f}{caveat}" if speeds else "-", ""]
        worsts += ["", f"{min(speeds):.2f}{caveat}" if speeds else "-", ""]
    report.rows += [means, worsts]


def _milliseconds(entrant: Entrant) -> str:
    milliseconds = statistics.median(entrant.seconds) * 1000
    return f"{milliseconds:.3g}" if milliseconds < 100 else f"{milliseconds:.0f}"
