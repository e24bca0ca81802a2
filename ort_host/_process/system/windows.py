"""Windows. `posix` says what each function is for."""

import ctypes
import msvcrt
import os
import platform
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import cache

from ort_host._process.interruptions import ignoring

assert sys.platform == "win32"  # Type checkers stop here on other systems.

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel32.CreateFileW.restype = ctypes.c_ssize_t

_PROCESSOR_CORE, _CORE_RECORD = 0, struct.Struct("32xQH6x")  # It ends with the mask and the group of its threads.
_THIS_PROCESS, _ITS_TOKEN = c_void_p(-1), c_void_p(-4)
_GENERIC_READ, _READ_CONTROL, _READ_ATTRIBUTES = 0x80000000, 0x20000, 0x80
_SHARE_ALL, _OPEN_EXISTING = 7, 3
_DO_NOT_FOLLOW, _MAY_BE_FOLDER = 0x200000, 0x2000000
_TOKEN_USER, _FILE_OBJECT, _OWNER_AND_ACCESS_LIST, _BASIC_INFO = 1, 1, 5, 0
_ALLOWS, _ONLY_FOR_CHILDREN = 0, 8
# To write, to append, to delete a child, to delete, to change the list or the owner, and the two generic rights.
_WRITING = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
_ABOVE_SUSPICION = {"S-1-5-18", "S-1-5-32-544", "S-1-3-4"}  # The system, administrators and whoever owns the file.
_APPLICATIONS = "S-1-15-"  # A packaged application gets a right only if its user has it too.


def require_private(place: str | int) -> None:
    if isinstance(place, int):
        writers = _writers(c_void_p(msvcrt.get_osfhandle(place)))
    else:
        with _handle(place, _READ_CONTROL) as handle:
            writers = _writers(handle)
    if any(not writer.startswith(_APPLICATIONS) for writer in writers - _ABOVE_SUSPICION - {_user()}):
        raise PermissionError("other users can write here")


def open_replaceable(path: str) -> int:
    return msvcrt.open_osfhandle(_open(path, _GENERIC_READ, _DO_NOT_FOLLOW), os.O_RDONLY | os.O_NOINHERIT)


def replace_mapped(new: str, old: str) -> None:
    """A file in use cannot be replaced, but it can be moved away. Then its name is briefly free."""
    try:
        os.replace(new, old)
    except PermissionError:
        if not os.path.isfile(old):
            raise
        aside = f"{new}_old"
        os.rename(old, aside)
        try:
            os.replace(new, old)
        except OSError:
            os.rename(aside, old)
            raise
        with ignoring(OSError):
            os.unlink(aside)


def change_time(path: str) -> int:
    """Python gives the time of creation in its place."""
    times = (ctypes.c_int64 * 5)()
    with _handle(path, _READ_ATTRIBUTES) as handle:
        _check(_kernel32.GetFileInformationByHandleEx(handle, _BASIC_INFO, times, ctypes.sizeof(times)))
    return int(times[3])


def memory_bytes() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size.
    _check(_kernel32.GlobalMemoryStatusEx(status))
    return int(status[1])


def processor_count() -> int:
    """A mask covers 64 processors at most, so it counts only if it leaves some of those out."""
    allowed, present, size = c_size_t(), c_size_t(), c_uint32()
    _kernel32.GetProcessAffinityMask(_THIS_PROCESS, byref(allowed), byref(present))
    _kernel32.GetLogicalProcessorInformationEx(_PROCESSOR_CORE, None, byref(size))
    records = ctypes.create_string_buffer(size.value)
    if not _kernel32.GetLogicalProcessorInformationEx(_PROCESSOR_CORE, records, byref(size)):
        raise ctypes.WinError(ctypes.get_last_error())
    cores = [*_CORE_RECORD.iter_unpack(records.raw)]
    if allowed.value == present.value:
        return len(cores)
    return sum(bool(mask & allowed.value) for mask, group in cores if group == 0)


def processor_name() -> str:
    return os.environ.get("PROCESSOR_IDENTIFIER") or platform.processor()


def _writers(handle: c_void_p) -> set[str]:
    """The owner of a file, and all whom its access list allows to change it."""
    owner, entries, descriptor = c_void_p(), c_void_p(), c_void_p()
    wanted = _FILE_OBJECT, _OWNER_AND_ACCESS_LIST, byref(owner), None, byref(entries), None
    if error := _advapi32.GetSecurityInfo(handle, *wanted, byref(descriptor)):
        raise ctypes.WinError(error)
    try:
        if not entries:
            raise PermissionError("this file system lets everybody write")
        writers, entry, index = {_name(owner)}, c_void_p(), 0
        while _advapi32.GetAce(entries, index, byref(entry)):
            kind, flags, rights = struct.unpack("BB2xI", ctypes.string_at(entry, 8))
            if kind == _ALLOWS and rights & _WRITING and not flags & _ONLY_FOR_CHILDREN:
                writers.add(_name(c_void_p((entry.value or 0) + 8)))
            index += 1
        return writers
    finally:
        _kernel32.LocalFree(descriptor)


@cache
def _user() -> str:
    user = (c_void_p * 16)()
    _check(_advapi32.GetTokenInformation(_ITS_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), byref(c_uint32())))
    return _name(c_void_p(user[0]))


def _name(identifier: c_void_p) -> str:
    text = ctypes.c_wchar_p()
    _check(_advapi32.ConvertSidToStringSidW(identifier, byref(text)))
    name = text.value or ""
    _kernel32.LocalFree(text)
    return name


def _open(path: str, access: int, flags: int) -> int:
    handle: int = _kernel32.CreateFileW(path, c_uint32(access), _SHARE_ALL, None, _OPEN_EXISTING, flags, None)
    _check(handle != -1)
    return handle


@contextmanager
def _handle(path: str, access: int) -> Iterator[c_void_p]:
    handle = c_void_p(_open(path, access, _MAY_BE_FOLDER))
    try:
        yield handle
    finally:
        _kernel32.CloseHandle(handle)


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
