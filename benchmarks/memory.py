"""This process's resident memory, as Linux counts it. Elsewhere the figures are NaN."""

import math
from pathlib import Path


def resident_mib() -> float:
    return _status_mib("VmRSS")


def peak_resident_mib() -> float:
    # getrusage would report the parent's peak if that was higher.
    return _status_mib("VmHWM")


def _status_mib(field: str) -> float:
    status = Path("/proc/self/status")
    if not status.exists():
        return math.nan
    fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
    return int(fields[field].removesuffix("kB")) / 1024
