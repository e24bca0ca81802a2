"""How many threads this process can keep busy."""

import math
import os
from collections.abc import Iterator
from itertools import accumulate

from ort_host._process.files import read_bytes
from ort_host._process.interruptions import ignoring
from ort_host._process.system import processor_count

_MEMBERSHIP = "/proc/self/cgroup"
_CGROUPS = "/sys/fs/cgroup"


def default_thread_count() -> int:
    """The physical cores that this process may run on, or its container's CPU quota if that is less.

    A fractional quota is rounded down, to at least 1: a thread that gets throttled holds up all the others.
    """
    quotas = [_quota(group) for group in _control_groups()]
    return max(1, int(min([processor_count(), *quotas])))


def _control_groups() -> Iterator[str]:
    """This process's groups and their ancestors. In a container, often only the root is mounted."""
    memberships = []
    with ignoring(OSError):
        memberships = os.fsdecode(read_bytes(_MEMBERSHIP)).splitlines()
    for membership in memberships:
        controllers, _, name = membership.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = f"{_CGROUPS}/cpu" if controllers else _CGROUPS
        yield from accumulate(filter(None, name.split("/")), os.path.join, initial=mount)


def _quota(group: str) -> float:
    """The processors' worth of time that a group may use. No limit is spelled "max" in version 2 and -1 in 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with ignoring(OSError, ValueError):
            files = filter(os.path.exists, (f"{group}/{name}" for name in names))
            words = [word for file in files for word in read_bytes(file).split()]
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                return int(words[0]) / int(words[1])
    return math.inf
