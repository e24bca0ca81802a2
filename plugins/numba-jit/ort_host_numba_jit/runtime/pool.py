"""Runs a table of kernel calls without the GIL, on threads that the whole process shares."""

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ort_host.sdk import Array, default_thread_count, is_interruption
from ort_host_numba_jit.runtime.abi import (
    BOARD_WORDS,
    CORES,
    LINE_WORDS,
    MAX_THREADS,
    NEXT_BOARD,
    SHARES,
    THREADS,
    Share,
    Status,
)
from ort_host_numba_jit.runtime.resident import resident

_WORD_BYTES = 8
_allocate_zeroed = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def run(
    table: int,
    bases: list[int | Array],
    local: int,
    local_bytes: int,
    threads: int,
    check: Callable[[], object] | None = None,
) -> tuple[int, int] | None:
    """Makes a table's calls in order. Gives None, or (call, status) for the first task whose status was not 0.

    Nothing writes to the table. Each of `bases` is an address or a contiguous array. `local` is the address of
    `threads` aligned blocks of `local_bytes` each.

    The caller works too. About every 100 ms, between two calls, signal handlers run and `check` is called; either may
    raise to abandon the run.
    """
    if threads > workers.threads:
        threads = workers.grow(threads)
    call = 0
    while report := resident.enter(table, workers.board, local_bytes, threads, local, call, bases):
        status, stopped = struct.unpack("qq", report)
        call = stopped - 1
        if status == Status.NO_CREW:
            threads = threads if workers.add_crew() else 1
        elif status:
            return call, status
        if check is not None:
            check()
    return None


class _Workers:
    """Daemon threads that stay in native code, in a crew for each run that may be under way beside the others.

    A run needs the nth crew only if n runs share the cores, so that one is at most an nth as large as the first.
    """

    def __init__(self) -> None:
        self.threads = 1
        """The most that a run has been given, counting its caller."""
        self.board = 0
        self._crews: list[_Crew] = []
        self._cores = 0
        self._lock = threading.Lock()

    def grow(self, threads: int) -> int:
        """Start workers for a run on `threads` threads, and give the number that it can have."""
        threads = min(threads, MAX_THREADS)
        with self._lock, _making_do():
            self._crews, self._cores = self._crews or [_Crew()], max(self._cores or default_thread_count(), threads)
            first = self._crews[0]
            first.word(CORES).value, self.board = self._cores, first.board
            for number, crew in enumerate(self._crews, 1):
                crew.grow(min(threads, self._cores // number))
            self.threads = first.threads
        return min(threads, self._crews[0].threads if self.board else 1)

    def add_crew(self) -> bool:
        """Whether there were cores and threads for one."""
        with self._lock, _making_do():
            threads = min(self.threads, self._cores // (len(self._crews) + 1))
            if threads > 1:
                crew, last = _Crew(), self._crews[-1]
                try:
                    crew.grow(threads)
                finally:
                    self._crews.append(crew)
                    last.word(NEXT_BOARD).value = crew.board
                return True
        return False


class _Crew:
    """Its board and locks are never freed, so any moment is safe to exit."""

    def __init__(self) -> None:
        self.threads, self.board = 1, _new_board()

    def word(self, position: int) -> ctypes.c_int64:
        return ctypes.c_int64.from_address(self.board + position * _WORD_BYTES)

    def grow(self, threads: int) -> None:
        for number in range(self.threads, threads):
            self.word(SHARES + number * LINE_WORDS + Share.LOCK).value = _held_lock()
            arguments = 0, 0, number, self.board
            thread = threading.Thread(target=resident.serve, args=arguments, name=f"ort-host-{number}", daemon=True)
            # Counted first, so that an interrupt cannot lead to two workers with one number and one local block.
            self.word(THREADS).value = self.threads = number + 1
            thread.start()


@contextmanager
def _making_do() -> Iterator[None]:
    """A run needs no worker, so it goes on with those that could be started."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_interruption(error):
            raise


def _new_board() -> int:
    address: int | None = _allocate_zeroed(BOARD_WORDS + LINE_WORDS, _WORD_BYTES)
    if address is None:
        raise MemoryError
    return address + -address % (LINE_WORDS * _WORD_BYTES)


def _held_lock() -> int:
    lock: int | None = _allocate_lock()
    if lock is None:
        raise MemoryError
    _acquire_lock(lock, 1)
    return lock


def _forget_workers() -> None:
    """A forked child has none of the threads, and may have inherited the board in the middle of a call."""
    global workers
    workers = _Workers()


workers = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
