"""A large result's memory is used again, but only once nothing shows it any more."""

import tracemalloc

import numpy as np
import pytest

import ort_host
from graphs import make_model, node
from ort_host_numba_jit.runtime.results import LARGE_BYTES

ROW = np.zeros((1, LARGE_BYTES // 16), np.float32)
FEED = {"x": np.float32([[0], [1], [2], [3]]), "row": ROW}


@pytest.fixture
def session():
    session = ort_host.InferenceSession(make_model([node("Add", ["x", "row"], ["y"])], FEED, dynamic=True))
    session.run(None, FEED)
    return session


@pytest.mark.parametrize("hold", [lambda y: y, lambda y: y[1:].T, np.from_dlpack, memoryview])
def test_a_result_never_changes_while_something_holds_it(session, hold):
    held = hold(session.run(None, FEED)[0])
    before = np.array(held)
    for _ in range(2):
        [later] = session.run(None, FEED | {"row": ROW + 9})
        assert (later.min(), later.max(), later.flags.carray) == (9, 12, True)
    np.testing.assert_array_equal(held, before)


def test_one_dropped_result_is_kept_until_the_arena_shrinks_or_the_session_closes(session):
    shrinking = ort_host.RunOptions()
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def blocks():
        return tracemalloc.get_traced_memory()[0] // LARGE_BYTES

    held = session.run(None, FEED)  # Takes the one that the fixture dropped.
    tracemalloc.start()
    try:
        results = [session.run(None, FEED) for _ in range(3)]
        assert blocks() == 3
        results.clear()
        assert blocks() == 1
        results += session.run(None, FEED)
        assert blocks() == 1
        session.run(None, FEED)
        session.run(None, FEED | {"x": FEED["x"][:1]}, shrinking)
        assert blocks() == 1
        session.run(None, FEED)
        session.close()
        assert blocks() == 1
        del results, held
        assert blocks() == 0
    finally:
        tracemalloc.stop()
