"""Sessions under load, interruption and failure, on the default providers."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ort_host
from capped import run_capped
from graphs import JIT, make_model, node
from hosting import loop_body
from ort_host import errors, sdk
from ort_host._process import threads as _threads
from ort_host_numba_jit.runtime import pool
from serving import WIDTH, check, open_mixed, rows, weights

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def workers():
    return [thread for thread in threading.enumerate() if thread.name.removeprefix("ort-host-").isdigit()]


def test_one_session_gives_many_threads_their_own_answers_from_its_first_run_on():
    session = open_mixed()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: check(session, 1 + number * 37 % 300), range(400)))
    assert not any(stats.bytes_in_use for stats in session.get_allocator_stats().values())


def test_many_sessions_share_one_set_of_workers():
    check(open_mixed(), 300)
    before = workers()
    sessions = [open_mixed() for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, sessions * 3, [300] * 18))
    assert before and workers() == before


@on_linux
def test_an_idle_session_is_not_even_woken():
    def activity():
        statuses = [Path(f"/proc/self/task/{thread.native_id}/status").read_text() for thread in workers()]
        return [line for status in statuses for line in status.splitlines() if "State" in line or "ctxt" in line]

    session = open_mixed()
    check(session, 300)
    for _ in range(100):
        before = activity()
        time.sleep(0.3)
        if activity() == before and not any("running" in line for line in before):
            break
    else:
        pytest.fail("the workers keep running")
    assert before
    check(session, 300)


@pytest.mark.parametrize(("count", "threads"), [(300, 3), (1, 1)])
def test_a_run_keeps_to_its_containers_quota_and_to_the_threads_it_has_work_for(tmp_path, monkeypatch, count, threads):
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text("350000 100000\n")
    monkeypatch.setattr(_threads, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(_threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    asked, run = [], pool.run
    monkeypatch.setattr(pool, "run", lambda *arguments: asked.append(arguments[4]) or run(*arguments))
    check(open_mixed(threads=0), count)
    assert asked == [threads]


def endless_loop():
    body = loop_body([node("Neg", ["state"], ["next"])], "state", ["next"])
    given = {"x": rows(2), "count": np.array(2**62)}
    model = make_model([node("Loop", ["count", "", "x"], ["y"], body=body)], given)
    return ort_host.InferenceSession(model), given, {**given, "count": np.array(3)}, -rows(2)


def long_partition():
    """Hundreds of kernels in one native call, on a matrix that is large only in the long run."""
    nodes = [node("MatMul", [f"v{index}", "m"], [f"v{index + 1}"]) for index in range(200)]
    short = {"v0": np.ones((40, 40), np.float32), "m": np.eye(40, dtype=np.float32)}
    session = ort_host.InferenceSession(make_model(nodes, short, dynamic=True))
    assert [part.ep_name for part in session.get_provider_graph_assignment_info()] == [JIT]
    return session, {name: np.zeros((1500, 1500), np.float32) for name in short}, short, short["v0"]


@pytest.mark.parametrize("case", [endless_loop, long_partition])
@pytest.mark.parametrize("way", ["terminate", "ctrl-c"])
def test_a_long_run_can_be_stopped_and_the_session_goes_on(case, way):
    session, long, short, expected = case()
    session.run(None, short)
    options, main = ort_host.RunOptions(), threading.main_thread().ident
    stop, error, message = {
        "terminate": (lambda: setattr(options, "terminate", True), errors.Fail, "terminate is set"),
        "ctrl-c": (lambda: signal.pthread_kill(main, signal.SIGINT), KeyboardInterrupt, None),
    }[way]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, stop)
    try:
        with pytest.raises(error, match=message):
            timer.start()
            session.run(None, long, options if way == "terminate" else None)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    np.testing.assert_array_equal(session.run(None, short)[0], expected)


def test_a_failure_in_a_partition_names_it_and_leaves_the_session_usable():
    given = {"i": np.array([1, 2])}
    model = make_model([node("Gather", ["w", "i"], ["y"], name="pick")], given, constants={"w": weights()})
    session = ort_host.InferenceSession(model)
    with pytest.raises(errors.InvalidArgument, match=f"^the partition '{JIT}_0' on {JIT}: node 'pick'"):
        session.run(None, {"i": np.array([1, WIDTH])})
    np.testing.assert_array_equal(session.run(None, given)[0], weights()[1:3])


@on_linux
def test_a_run_that_runs_out_of_memory_leaves_the_session_usable():
    code = """
import pytest, numpy as np, ort_host
from graphs import make_model, node

def vectors(size):
    return {"a": np.ones((size, 2), np.float32), "b": np.ones((2, size), np.float32)}

model = make_model([node("MatMul", ["a", "b"], ["p"]), node("MatMul", ["p", "a"], ["y"])], vectors(3), dynamic=True)
for providers in (None, ["NumPyExecutionProvider"]):
    session = ort_host.InferenceSession(model, providers=providers)
    for _ in range(2):
        with pytest.raises(ort_host.errors.Fail, match="ran out of memory"):
            session.run(None, vectors(60_000))
        np.testing.assert_allclose(session.run(None, vectors(8))[0], np.full((8, 2), 16))
    assert not any(stats.bytes_in_use for stats in session.get_allocator_stats().values())
"""
    run_capped(code)


def test_a_run_in_progress_outlives_close_and_then_releases_the_state():
    entered, may_leave, released = threading.Event(), threading.Event(), []

    class Slow(sdk.ExecutionProvider):
        type = "Slow"

        def get_capability(self, graph):
            return [sdk.make_compute_capability(graph.nodes)]

        def compile(self, fused_nodes):
            def compute(state, x):
                entered.set()
                may_leave.wait(60)
                return [x + len(released)]

            return [sdk.NodeComputeInfo(compute, lambda: "state", released.append)]

    given = {"x": rows(1)}
    with ThreadPoolExecutor(1) as pool:
        with ort_host.InferenceSession(make_model([node("Relu", ["x"], ["y"])], given), providers=[Slow()]) as session:
            running = pool.submit(session.run, None, given)
            assert entered.wait(60)
        may_leave.set()
        np.testing.assert_array_equal(running.result()[0], rows(1))
    assert released == ["state"]
    session.close()
    for use in (lambda: session.run(None, given), session.get_inputs, session.set_providers):
        with pytest.raises(errors.Fail, match="the session is closed"):
            use()
