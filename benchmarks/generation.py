"""Greedy decoding with a key-value cache, in tokens a second. Every token must be onnxruntime's."""

import statistics
from functools import partial

from benchmarks.engines import PEER
from benchmarks.race import median_ratio, race
from benchmarks.report import Report, Settings
from benchmarks.tasks import continue_text
from benchmarks.workloads import LANGUAGE_MODELS

PROMPT_TOKENS = 16
NEW_TOKENS = 48


def measure(settings: Settings) -> Report:
    report = Report(
        f"Generating {NEW_TOKENS} tokens after a prompt of {PROMPT_TOKENS}",
        ["Model", "Engine", "Tokens a second", "Speed", "Same tokens"],
    )
    for name in settings.names or LANGUAGE_MODELS:
        decoder = LANGUAGE_MODELS[name]
        task = partial(continue_text, prompt=decoder.prompt(PROMPT_TOKENS), count=NEW_TOKENS)
        entrants = race(decoder.model(), task, settings)
        for engine, entrant in entrants.items():
            if entrant.failure:
                report.note_failure(name, engine, entrant.failure)
                continue
            rate = NEW_TOKENS / statistics.median(entrant.seconds)
            speed = median_ratio(entrants[PEER].seconds, entrant.seconds)
            agrees = report.check_agreement(name, engine, entrant.error, tolerance=0)
            report.rows.append([name, engine, f"{rate:.1f}", f"{speed:.2f}", "yes" if agrees else "no"])
            report.records.append(
                {"workload": name, "engine": engine, "tokens_a_second": rate, "speed": speed, "agrees": agrees}
            )
    return report
