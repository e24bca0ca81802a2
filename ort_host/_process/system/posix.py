"""Linux and macOS."""

import ctypes
import os
import platform
import stat
import sys

from ort_host._process.files import read_bytes

_PROCESSORS = "/sys/devices/system/cpu"


def require_private(place: str | int) -> None:
    """Raises if another user could have written a folder or an open file."""
    status = os.stat(place)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("other users can write here")


def open_replaceable(path: str) -> int:
    """For reading. The file can be replaced or removed while it is open or mapped.

    A link or a pipe in its place is neither followed nor waited for.
    """
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def replace_mapped(new: str, old: str) -> None:
    """Whoever has the old file open or mapped keeps its contents."""
    os.replace(new, old)


def change_time(path: str) -> int:
    """When the file last changed in any way. Unlike the time of modification, copying tools do not put it back."""
    return os.stat(path).st_ctime_ns


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def processor_count() -> int:
    """The physical cores that this process may run on. Two threads of one would share its multipliers.

    Apple's efficiency cores are left out, as kernels would wait for them.
    """
    if hasattr(os, "sched_getaffinity"):
        return len({*map(_core_of, os.sched_getaffinity(0))})
    levels = [f"hw.perflevel{level}" for level in range(_sysctl_number("hw.nperflevels"))]
    fast = [level for level in levels if not _sysctl(f"{level}.name").startswith(b"Efficiency")]
    return sum(_sysctl_number(f"{level}.physicalcpu") for level in fast) or os.cpu_count() or 1


def processor_name() -> str:
    """`platform` calls all of Apple's processors "arm", though they differ in their instructions."""
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or platform.processor()


def _core_of(processor: int) -> bytes | int:
    """Some containers hide the topology."""
    siblings = f"{_PROCESSORS}/cpu{processor}/topology/thread_siblings_list"
    return read_bytes(siblings) if os.access(siblings, os.R_OK) else processor


def _sysctl(name: str) -> bytes:
    """Empty if there is no such value."""
    if sys.platform != "darwin":
        return b""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)
