"""How far apart correct runs of a dynamically quantized model lie.

A last bit can flip one 8-bit rounding, and the layers after it amplify that. So one input's distance from the peer is
largely chance. This measure shows the spread over many inputs, beside that of the peer without its own optimizations.
"""

import statistics

import numpy as np

from benchmarks.agreement import relative_error
from benchmarks.engines import ENGINES, PEER, Session
from benchmarks.feeds import Feeds
from benchmarks.report import Report, Settings
from benchmarks.workloads import WORKLOADS

QUANTIZED, ORIGINAL = "minilm-int8-1x128", "minilm-1x16"
INPUTS = 60


def measure(settings: Settings) -> Report:
    workload = WORKLOADS[QUANTIZED]
    model, inputs = str(workload.model()), [_rotated(workload.feeds(), 2 * turn + 1) for turn in range(INPUTS)]
    sessions = {engine: ENGINES[engine](model, settings.threads) for engine in settings.engines}
    sessions[f"{PEER}, optimization off"] = _unoptimized_peer(model)
    sessions[ORIGINAL] = ENGINES[PEER](str(WORKLOADS[ORIGINAL].model()), settings.threads)
    outputs = {engine: [session.run(None, feeds) for feeds in inputs] for engine, session in sessions.items()}
    exact = outputs.pop(ORIGINAL)

    report = Report(
        f"Relative error on {INPUTS} inputs of {QUANTIZED}",
        ["Engine", f"From {PEER}, median", "Worst", f"Within {workload.tolerance}", "From float32, median"],
    )
    for engine, own in outputs.items():
        errors = list(map(relative_error, own, outputs[PEER]))
        figures = {
            "median": statistics.median(errors),
            "worst": max(errors),
            "within": statistics.fmean(error <= workload.tolerance for error in errors),
            "from_float32": statistics.median(map(relative_error, own, exact)),
        }
        report.rows.append([engine, *map(format, figures.values(), (".3f", ".3f", ".0%", ".3f"))])
        report.records.append({"workload": QUANTIZED, "engine": engine, **figures})
    return report


def _rotated(feeds: Feeds, places: int) -> Feeds:
    """The same words between the first and the last token, starting elsewhere."""
    ids = feeds["input_ids"].copy()
    ids[:, 1:-1] = np.roll(ids[:, 1:-1], places, axis=1)
    return {**feeds, "input_ids": ids}


def _unoptimized_peer(model: str) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session: Session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session
