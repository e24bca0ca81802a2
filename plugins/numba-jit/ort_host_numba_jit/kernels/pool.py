"""The native code of the thread pool: a driver that walks a table of steps, and the workers that help it.

A run takes the first crew of workers that is free, and uses no more of it than its even part of the cores.

A crew meets on a board that outlives every run. For a step, the driver gives each thread a share: a range of tasks
with all that is needed to call them. Any thread may claim a task of any share by counting that share's ticket down.
A step cannot end before a claimed task is reported, and a worker reads nothing but tickets until it has claimed one.
So no worker can touch a run that has ended, and no run waits for a worker that holds no task.

Arm may reorder plain accesses, so each is ordered by an atomic one:

- The driver writes a share and then its ticket. A thread reads a share only after it has counted that ticket down.
- A worker adds to FINISHED after its tasks and their status. The driver reads that before it writes another share.
- One driver clears BUSY after its last write to the board, and the next sets it before its first read.
- A worker sets ASLEEP and then reads its ticket, and the driver does the reverse. Only this needs fences.
- A board is linked to the others after its threads have started, and a stale count of them is only too low.
- A worker's lock is on the board before its thread starts, and the driver reads it only after it has seen ASLEEP.
"""

import numpy as np

from ort_host.sdk import Record
from ort_host_numba_jit.kernels.indices import quotient
from ort_host_numba_jit.llvm.atomics import SPINS_PER_YIELD, Atomic, relax
from ort_host_numba_jit.llvm.builder import Builder
from ort_host_numba_jit.llvm.memory import Pointer
from ort_host_numba_jit.llvm.system_calls import now, roughly_now
from ort_host_numba_jit.llvm.values import INT64, Value
from ort_host_numba_jit.runtime.abi import (
    BUSY,
    CALL_WORDS,
    CORES,
    FINISHED,
    LINE_WORDS,
    NEXT_BOARD,
    RUNS,
    SHARES,
    STATUS,
    THREADS,
    Share,
    Status,
)

# From its lowest bits, a ticket counts the unclaimed tasks, those that others took, and the step's threads.
_TAKEN_SHIFT, _THREADS_SHIFT = 24, 48
_UNCLAIMED = (1 << _TAKEN_SHIFT) - 1

LEAVE = -2
"""The status that ends a loop. The run goes on."""

_SPIN_NANOSECONDS = 400_000
_SLICE_NANOSECONDS = 100_000_000


class Driver(Record):
    """Runs the steps of a table from the one in `task`.

    Its `args` are a word for the result, then the table, the first board, the bytes of `local` for each thread and the
    number of threads. It returns 0 when all is done. Otherwise it returns 1 + the step at which it stopped, and the
    result is that step's status, or 0 if the step has yet to run because Python should have a turn.

    A step without a kernel is a loop. In place of tasks and args it has the number of its calls and the word at which
    they start. Those are made over and over, until one returns a status.
    """

    def emit(self, k: Builder) -> None:
        _Run(k).emit()


class Worker(Record):
    """Serves the board in `local` for ever, as the thread whose number is in `task`."""

    def emit(self, k: Builder) -> None:
        board = _Board(k, k.local(INT64))
        with k.loop_while(lambda: k.constant(True, bool)):
            ticket = board.wait_for_share(k.task)
            finished = board.work(k.task, ticket >> _THREADS_SHIFT)
            with k.when(finished > 0):
                board.finished.add(finished)


class _Run:
    def __init__(self, k: Builder) -> None:
        self.k = k
        _, table, self.first_board, self.local_bytes, self.threads = (k.size() for _ in range(5))
        self.table = k.pointer_at(table, INT64)
        self.own_board = k.variable(0)
        self.status = k.variable(0)

    def emit(self) -> None:
        k = self.k
        deadline = roughly_now(k) + _SLICE_NANOSECONDS
        self._count_run(1)
        with k.loop(k.task, self.table[0]) as step:
            header = 1 + CALL_WORDS * step
            with k.when((self.table[header + 1] > 1) & (self.own_board.value == 0)), k.when(self._fair_threads() > 1):
                self._take_board()
            self._step_or_loop(header)
            with k.when(self.status.value != 0):
                self._stop(step)
            with k.when(roughly_now(k) > deadline):
                self._stop(step + 1)
        self._leave()

    def _count_run(self, change: int) -> None:
        with self.k.when(self.first_board != 0):
            self._board(self.first_board).runs.add(change)

    def _fair_threads(self) -> Value:
        k, threads = self.k, self.k.variable(self.threads)
        with k.when(self.threads > 1):
            first = self._board(self.first_board)
            threads.value = k.minimum(self.threads, quotient(first.cores.load(), first.runs.load()))
        return threads.value

    def _take_board(self) -> None:
        k, address = self.k, self.k.variable(self.first_board)
        with k.loop_while(lambda: (address.value != 0) & (self.own_board.value == 0)):
            board = self._board(address.value)
            with k.when(board.busy.load() == 0), k.when(board.busy.replace(0, 1)):
                self.own_board.value = address.value
            address.value = board.next.load()
        self.status.value = k.where(self.own_board.value == 0, Status.NO_CREW, 0)

    def _board(self, address: Value) -> "_Board":
        return _Board(self.k, self.k.pointer_at(address, INT64))

    def _step_or_loop(self, header: Value) -> None:
        k = self.k
        is_loop = self.table[header] == 0
        first = k.where(is_loop, self.table[header + 2], header)
        end = first + CALL_WORDS * k.where(is_loop, self.table[header + 1], 1)
        call = k.variable(first)
        with k.loop_while(lambda: (call.value < end) & (self.status.value == 0)):
            function, tasks, start = (self.table[call.value + word] for word in range(CALL_WORDS))
            self._step(function, tasks, self.table + start)
            following = call.value + CALL_WORDS
            call.value = k.where(is_loop & (following == end), first, following)
        self.status.value = k.where(is_loop & (self.status.value == LEAVE), 0, self.status.value)

    def _step(self, function: Value, tasks: Value, args: Pointer) -> None:
        k = self.k
        board, threads = self._board(self.own_board.value), k.variable(1)
        with k.when((tasks > 1) & (self.own_board.value != 0)):
            threads.value = k.minimum(k.minimum(self._fair_threads(), tasks), board.threads.load())
        with k.when(threads.value > 1):
            self._step_together(board, function, tasks, args, threads.value)
        with k.otherwise():
            task = k.variable(0)
            with k.loop_while(lambda: (task.value < tasks) & (self.status.value == 0)):
                self.status.value = _call(k, function, args.address(), k.bases.address(), task.value, self._local())
                task.value += 1

    def _step_together(self, board: "_Board", function: Value, tasks: Value, args: Pointer, threads: Value) -> None:
        k = self.k
        goal = board.finished.load() + tasks
        with k.loop(threads) as thread:
            share = board.share(thread)
            start, end = tasks * thread // threads, tasks * (thread + 1) // threads
            share[Share.END] = end
            share[Share.FUNCTION] = function
            share[Share.ARGS] = args.address()
            share[Share.BASES] = k.bases.address()
            share[Share.LOCAL] = self._local()
            share[Share.LOCAL_BYTES] = self.local_bytes
            Atomic(share + Share.TICKET).store(threads << _THREADS_SHIFT | end - start)
        board.wake(threads)
        board.wait_until_finished(goal, board.work(k.constant(0, INT64), threads))
        self.status.value = board.status.load()

    def _local(self) -> Value:
        return self.k.local(np.uint8).address()

    def _stop(self, step: Value) -> None:
        self._leave()
        self.k.args[0] = self.status.value
        self.k.fail(step + 1)

    def _leave(self) -> None:
        board = self._board(self.own_board.value)
        with self.k.when(self.own_board.value != 0):
            with self.k.when(self.status.value != 0):
                board.status.store(0)
            board.busy.store(0)
        self._count_run(-1)


class _Board:
    def __init__(self, k: Builder, words: Pointer) -> None:
        self.k = k
        self.words = words
        self.busy, self.finished, self.status = (Atomic(words + word) for word in (BUSY, FINISHED, STATUS))
        self.runs, self.cores, self.threads, self.next = (Atomic(words + w) for w in (RUNS, CORES, THREADS, NEXT_BOARD))

    def share(self, thread: Value) -> Pointer:
        return self.words + (SHARES + thread * LINE_WORDS)

    def work(self, thread: Value, threads: Value) -> Value:
        """Do a thread's own share and then what is left of the others. Gives the number of tasks claimed.

        It takes others' tasks from the end, so that each thread's data stay in one piece, and mostly in its own cache.
        """
        k = self.k
        claimed = k.variable(0)
        with k.loop(thread, thread + threads) as owner:
            share = self.share(k.where(owner < threads, owner, owner - threads))
            tickets = Atomic(share + Share.TICKET)
            ticket = k.variable(tickets.load())
            with k.loop_while(lambda: _admits(ticket.value, thread)):
                is_own, taken = owner == thread, ticket.value >> _TAKEN_SHIFT & _UNCLAIMED
                with k.when(tickets.replace(ticket.value, ticket.value - 1 + k.where(is_own, 0, 1 << _TAKEN_SHIFT))):
                    last = share[Share.END] - taken - 1
                    self._run_task(share, last - k.where(is_own, (ticket.value & _UNCLAIMED) - 1, 0), thread)
                    claimed.value += 1
                ticket.value = tickets.load()
        return claimed.value

    def _run_task(self, share: Pointer, task: Value, thread: Value) -> None:
        k = self.k
        with k.when(self.status.load() == 0):
            local = share[Share.LOCAL] + thread * share[Share.LOCAL_BYTES]
            status = _call(k, share[Share.FUNCTION], share[Share.ARGS], share[Share.BASES], task, local)
            with k.when(status != 0):
                self.status.replace(0, status)

    def wait_until_finished(self, goal: Value, own_tasks: Value) -> None:
        """The driver's tasks are never added to `finished`, which saves it a write to a contended line."""
        k = self.k
        spins = k.variable(0)
        with k.loop_while(lambda: self.finished.load() != goal - own_tasks):
            spins.value += 1
            relax(k, spins.value)

    def wait_for_share(self, thread: Value) -> Value:
        """Spin for a while and then sleep, until the thread's share has a task. Gives its ticket."""
        k = self.k
        share = self.share(thread)
        tickets = Atomic(share + Share.TICKET)
        ticket, spins = k.variable(tickets.load()), k.variable(0)
        deadline = k.variable(now(k) + _SPIN_NANOSECONDS)
        with k.loop_while(lambda: ~_admits(ticket.value, thread)):
            spins.value += 1
            relax(k, spins.value)
            with k.when(spins.value % SPINS_PER_YIELD == 0), k.when(now(k) > deadline.value):
                self._sleep(share, thread)
                deadline.value = now(k) + _SPIN_NANOSECONDS
            ticket.value = tickets.load()
        return ticket.value

    def _sleep(self, share: Pointer, thread: Value) -> None:
        """Block on a lock of Python's C API, which needs no GIL. Whoever clears ASLEEP from outside releases it."""
        k = self.k
        asleep = Atomic(share + Share.ASLEEP)
        asleep.store(1)
        _fence(k)
        cancelled = k.variable(False)
        with k.when(_admits(Atomic(share + Share.TICKET).load(), thread)):
            cancelled.value = asleep.replace(1, 0)
        with k.when(~cancelled.value):
            k.intrinsic("PyThread_acquire_lock", np.int32, 1, share[Share.LOCK], k.constant(1, np.int32))

    def wake(self, threads: Value) -> None:
        k = self.k
        _fence(k)
        with k.loop(1, threads) as thread:
            share = self.share(thread)
            asleep = Atomic(share + Share.ASLEEP)
            with k.when(asleep.load() == 1), k.when(asleep.replace(1, 0)):
                k.function.call("PyThread_release_lock", "void", ("i64", share[Share.LOCK].name))


def _admits(ticket: Value, thread: Value) -> Value:
    """A worker that is late from a wider step must keep out, since this run has no local memory for it."""
    return ((ticket & _UNCLAIMED) > 0) & (thread < ticket >> _THREADS_SHIFT)


def _call(k: Builder, function: Value, args: Value, bases: Value, task: Value, local: Value) -> Value:
    return task.derive(f"call i64 {k.pointer_at(function, np.uint8).name}({args}, {bases}, {task}, {local})")


def _fence(k: Builder) -> None:
    """Of a thread that goes to sleep and one that gives it work, this lets at least one see the other."""
    k.function.do("fence seq_cst")
