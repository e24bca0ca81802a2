"""Runs a table of kernel calls without the GIL, on threads that the whole process shares."""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from ort_host.sdk import Array
from ort_host_numba_jit.native.atomics import LINE_WORDS
from ort_host_numba_jit.native.compiler import Kernel, load
from ort_host_numba_jit.native.driver import BOARD_WORDS, MAX_THREADS, Driver, Share, Worker, share_word
from ort_host_numba_jit.native.target import Target

_WORD_BYTES = 8
_read_word = ctypes.c_uint64.from_address
_KernelFunction = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)
_allocate_zeroed = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def run(
    table: int,
    bases: Sequence[int],
    local: int,
    local_bytes: int,
    threads: int,
    check: Callable[[], object] | None = None,
) -> tuple[int, int] | None:
    """Run a table's steps in order. Gives None, or (step, status) for the first task whose status was not 0.

    `table` is the address of int64 words: the number of steps, and for each its function's address, its number of tasks
    and the word of this table at which its args start. Nothing writes to it. `local` is the address of `threads` blocks
    of `local_bytes` each, both multiples of 64.

    The caller works too, and works alone while another run has the workers. About every 100 ms, between two steps,
    signal handlers run and `check` is called; either may raise to abandon the run.
    """
    if threads > _workers.threads:
        threads = _workers.grow(threads)
    words = array("q", (0, table, _workers.board, local_bytes, threads, *bases))
    args = words.buffer_info()[0]
    step = 0
    while stopped := _function(Driver)(args, args + 5 * _WORD_BYTES, step, local):
        step = stopped - 1
        if status := words[0]:
            return step, status
        if check is not None:
            check()
    return None


def address_of(array: Array) -> int:
    """Where an array's first element is. It reads NumPy's own field, at a tenth of the cost of `array.ctypes.data`."""
    return _read_word(id(array) + object.__basicsize__).value


@cache
def _function(kernel: Callable[[], Kernel]) -> Callable[[int, int, int, int], int]:
    return _KernelFunction(load(kernel(), Target.host()))


class _Workers:
    """Daemon threads that stay in native code. Their board and locks are never freed, so any moment is safe to exit."""

    def __init__(self) -> None:
        self.threads = 1
        """How many threads a run can use, counting its caller."""
        self.board = 0
        self._lock = threading.Lock()

    def grow(self, threads: int) -> int:
        """Start workers for a run on `threads` threads, and give the number that it can have."""
        with self._lock, suppress(RuntimeError, MemoryError):  # a run needs no worker, so make do with fewer
            while self.threads < min(threads, MAX_THREADS):
                self._start_worker()
        return min(threads, self.threads)

    def _start_worker(self) -> None:
        self.board = self.board or _new_board()
        number, serve = self.threads, _function(Worker)
        ctypes.c_int64.from_address(self.board + share_word(number, Share.LOCK) * _WORD_BYTES).value = _held_lock()
        thread = threading.Thread(target=serve, args=(0, 0, number, self.board), name=f"ort-host-{number}", daemon=True)
        # Counted first, so that an interrupt cannot lead to two workers with one number and one local block.
        self.threads += 1
        thread.start()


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
    """A forked child has none of the threads, and may have inherited the board in the middle of a step."""
    global _workers
    _workers = _Workers()


_workers = _Workers()
os.register_at_fork(after_in_child=_forget_workers)
