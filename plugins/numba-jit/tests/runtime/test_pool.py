import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from jit import HOST, install_pool, load
from ort_host_numba_jit.llvm.atomics import Atomic
from ort_host_numba_jit.runtime import pool
from ort_host_numba_jit.runtime.abi import LINE_WORDS, SHARES, Share
from ort_host_numba_jit.runtime.pool import run
from systems import needs_fork

LOCAL_BYTES = 64


@pytest.fixture(autouse=True)
def pool_with_code(cache_folder):
    install_pool()


def sleep(k, milliseconds):
    name, amount = ("Sleep", milliseconds) if k.target.system == "win32" else ("usleep", milliseconds * 1000)
    k.intrinsic(name, np.int32, 1, amount)


@dataclass(frozen=True)
class Count:
    """Counts its calls, notes whose local block it has, and fails unless all earlier steps are complete."""

    def emit(self, k):
        done, calls, earlier = Atomic(k.pointer(np.int64)), k.pointer(np.int64), k.size()
        with k.when(done.load() < earlier):
            k.fail(1)
        calls[k.task] += 1
        k.local(np.int64)[0] += 1
        done.add(1)


@dataclass(frozen=True)
class Fail:
    def emit(self, k):
        task, status = k.size(), k.size()
        k.fail(k.where(k.task == task, status, 0))


@dataclass(frozen=True)
class Meet:
    """Waits until a word, which each task raises, reaches a goal. Fails after some seconds."""

    def emit(self, k):
        arrived, goal, naps = Atomic(k.pointer(np.int64)), k.size(), k.variable(0)
        arrived.add(1)
        with k.loop_while(lambda: arrived.load() < goal):
            sleep(k, k.constant(1, np.int32))
            naps.value += 1
            with k.when(naps.value > 20_000):
                k.fail(1)


@dataclass(frozen=True)
class Nap:
    def emit(self, k):
        sleep(k, k.size().astype(np.int32))


def table_of(*steps):
    """From (kernel, tasks, args) triples."""
    header, arguments = [len(steps)], []
    for kernel, tasks, args in steps:
        header += [load(kernel, HOST), tasks, 1 + 3 * len(steps) + len(arguments)]
        arguments += args
    return np.array(header + arguments, np.int64)


def execute(table, arrays, threads, check=None):
    """The outcome, and each thread's local block. No block beyond those may be used."""
    local = np.zeros((threads + 8, LOCAL_BYTES // 8), np.int64)
    bases = [array.ctypes.data for array in arrays]
    outcome = run(table.ctypes.data, bases, local.ctypes.data, LOCAL_BYTES, threads, check)
    assert not local[threads:].any()
    return outcome, local[:threads, 0]


def counting_steps(task_counts):
    starts = np.cumsum([0, *task_counts]).tolist()
    return [(Count(), tasks, [0, 0, 1, 8 * start, start]) for tasks, start in zip(task_counts, starts, strict=False)]


TASK_COUNTS = [0, 1, 2, 3, 0, 7, 64, 1, 1000, 5] * 3


def check_counting(table, threads):
    done, calls = np.zeros(1, np.int64), np.zeros(sum(TASK_COUNTS), np.int64)
    outcome, tasks_by_thread = execute(table, [done, calls], threads)
    assert outcome is None
    assert np.all(calls == 1)
    assert tasks_by_thread.sum() == calls.size
    return tasks_by_thread


def meet(threads):
    return execute(table_of((Meet(), threads, [0, 0, threads])), [np.zeros(1, np.int64)], threads)[0]


@pytest.fixture
def counting():
    return table_of(*counting_steps(TASK_COUNTS))


def new_pool(monkeypatch, cores):
    monkeypatch.setattr(pool, "default_thread_count", lambda: cores)
    monkeypatch.setattr(pool, "workers", pool._Workers())


@pytest.fixture
def two_cores(monkeypatch):
    new_pool(monkeypatch, 2)


@pytest.fixture
def eight_cores(monkeypatch):
    new_pool(monkeypatch, 8)


@pytest.fixture
def occupied_pool():
    """Another thread is in the middle of a step on two threads."""
    arrived, table = np.zeros(1, np.int64), table_of((Meet(), 2, [0, 0, 3]))
    with ThreadPoolExecutor(1) as other:
        running = other.submit(execute, table, [arrived], 2)
        while arrived[0] < 2 and not running.done():
            time.sleep(0.001)
        yield
        arrived[0] = 3
        assert running.result()[0] is None


def test_every_task_runs_once_and_after_all_earlier_steps(counting):
    for threads in [1, 2, 5, 2, 3] * 40:
        check_counting(counting, threads)


def test_an_empty_table_succeeds():
    assert execute(table_of(), [], 2)[0] is None


def test_tasks_really_run_side_by_side_also_after_the_workers_have_slept():
    for _ in range(3):
        assert meet(4) is None
        time.sleep(0.02)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("tasks", "failing"), [(1, 0), (50, 0), (50, 49)])
def test_a_status_stops_the_run_and_leaves_the_pool_usable(counting, threads, tasks, failing):
    first, last = counting_steps([4, 4])
    done, calls = np.zeros(1, np.int64), np.zeros(8, np.int64)
    outcome, _ = execute(table_of(first, (Fail(), tasks, [failing, -(2**40)]), last), [done, calls], threads)
    assert outcome == (1, -(2**40))
    assert calls.tolist() == [1] * 4 + [0] * 4
    check_counting(counting, threads)


def test_many_callers_share_one_table_and_a_bounded_number_of_workers(counting, eight_cores):
    before = threading.active_count()
    with ThreadPoolExecutor(12) as callers:
        list(callers.map(lambda n: check_counting(counting, 1 + n % 8), range(600)))
    assert threading.active_count() - before <= sum(8 // runs - 1 for runs in range(1, 5))
    assert meet(8) is None


def test_a_caller_that_finds_every_core_taken_runs_alone(counting, two_cores, occupied_pool):
    assert check_counting(counting, 2)[1] == 0


def test_two_runs_have_half_of_the_cores_each(counting, eight_cores, occupied_pool):
    assert meet(4) is None
    assert not check_counting(counting, 8)[4:].any()


def test_a_run_gives_up_threads_when_another_starts(eight_cores):
    arrived, done, calls = np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(500, np.int64)
    table = table_of((Meet(), 8, [2, 0, 9]), *counting_steps([500]))
    with ThreadPoolExecutor(1) as other:
        first = other.submit(execute, table, [done, calls, arrived], 8)
        while arrived[0] < 8 and not first.done():
            time.sleep(0.001)
        # The second run lets the first go on, and stays until that has counted.
        second = table_of((Meet(), 1, [0, 0, 9]), (Meet(), 1, [1, 0, 501]))
        assert execute(second, [arrived, done], 2)[0] is None
    outcome, tasks_by_thread = first.result()
    assert (outcome, tasks_by_thread[:4].sum()) == (None, 500)


def test_one_thread_needs_no_pool(counting, monkeypatch):
    monkeypatch.setattr(pool, "workers", pool._Workers())
    check_counting(counting, 1)
    assert pool.workers.board == 0


def test_a_run_finishes_when_no_worker_can_start(counting, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(pool, "workers", pool._Workers())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert not check_counting(counting, 3)[1:].any()


def test_idle_workers_go_to_sleep_and_wake_for_the_next_run():
    def all_asleep():
        words = (SHARES + worker * LINE_WORDS + Share.ASLEEP for worker in (1, 2))
        return all(ctypes.c_int64.from_address(pool.workers.board + 8 * word) for word in words)

    def blocked():
        before = time.process_time()
        time.sleep(0.1)
        return time.process_time() - before < 0.02

    for _ in range(2):
        assert meet(3) is None
        assert any(blocked() and all_asleep() for _ in range(100)), "a worker is still spinning"


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_run_compiles_and_has_its_own_workers(counting, occupied_pool):
    child = os.fork()
    if child == 0:
        failed = True
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            load(Fail(), HOST.with_vectors(2, 2))
            check_counting(counting, 2)
            failed = meet(2) is not None
        finally:
            os._exit(failed)
    assert os.waitpid(child, 0)[1] == 0


def test_a_long_run_resumes_where_it_gave_python_a_turn():
    first, last = counting_steps([4, 4])
    done, calls, seen = np.zeros(1, np.int64), np.zeros(8, np.int64), []
    table = table_of(first, (Nap(), 2, [140]), last)
    assert execute(table, [done, calls], 2, check=lambda: seen.append(done[0]))[0] is None
    assert 4 in seen
    assert np.all(calls == 1)


def test_ctrl_c_stops_a_long_run_and_frees_the_workers():
    done, calls = np.zeros(1, np.int64), np.zeros(1, np.int64)
    table = table_of(*[(Nap(), 2, [20])] * 500, *counting_steps([1]))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            execute(table, [done, calls], 2)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert done[0] == 0
    assert meet(2) is None


def test_the_interpreter_exits_cleanly_while_workers_spin():
    script = """
import numpy as np
from jit import HOST, install_pool, load
from ort_host_numba_jit.runtime.pool import run
install_pool()
class Nothing:
    def __repr__(self): return "Nothing()"
    def emit(self, k): pass
table = np.array([1, load(Nothing(), HOST), 64, 0])
class RunsDuringShutdown:
    def __del__(self, run=run, table=table, address=table.ctypes.data): print(run(address, [], 0, 0, 4))
last = RunsDuringShutdown()
run(table.ctypes.data, [], 0, 0, 4)
"""
    folder = Path(sys.modules["jit"].__file__).parent
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "None\n", "")
