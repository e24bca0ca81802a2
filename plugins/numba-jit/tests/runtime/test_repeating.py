"""A small call that keeps coming is one native call, and gives what any other call gives."""

import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ort_host
from graphs import make_model, node
from jit import jit_session
from ort_host.errors import InvalidArgument
from ort_host_numba_jit import partition
from ort_host_numba_jit.runtime.variant import Call

X = np.arange(12, dtype=np.float32).reshape(3, 4)
FEED = {"x": X, "rows": np.array([2, 0]), "shape": np.array([4, 2])}
NODES = [
    node("Gather", ["x", "rows"], ["picked"]),
    node("ReduceMax", ["picked"], ["most"]),
    node("Sub", ["picked", "most"], ["lowered"]),
    node("Reshape", ["lowered", "shape"], ["y"]),
]


def check(session, feed=FEED, options=None):
    picked = np.asarray(feed["x"])[feed["rows"]]
    [y] = session.run(None, feed, options)
    assert_array_equal(y, (picked - picked.max()).reshape(feed["shape"]).astype(np.float32), strict=True)


def warmed(model, feed, threads=2):
    session = jit_session(model, threads=threads)
    for _ in range(2):
        session.run(None, feed)
    return session


def natively():
    return mock.patch.object(Call, "run", None)


@pytest.fixture
def session():
    return warmed(make_model(NODES, FEED, ["y"], dynamic=True), FEED)


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize("options", [None, ort_host.RunOptions()])
def test_other_values_of_the_same_shapes_need_no_python(threads, options):
    session = warmed(make_model(NODES, FEED, ["y"], dynamic=True), FEED, threads)
    with natively():
        check(session, FEED | {"x": X * X, "rows": np.array([1, 1])}, options)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": np.array([2, 4])},
        {"x": X.reshape(6, 2), "rows": np.array([5, 0, 1, 2])},
        {"x": np.asfortranarray(X)},
        {"x": X.astype(">f4")},
        {"x": X.tolist()},
    ],
)
def test_another_call_in_between_gets_its_own_answer(session, change):
    for feed in [FEED | change, FEED, *[FEED | change] * 3, FEED]:
        check(session, feed)


def test_variants_that_take_turns_are_each_prepared_once():
    feeds = [{"x": X, "axes": np.array([axis])} for axis in (0, 1)]
    session = jit_session(make_model([node("ReduceSum", ["x", "axes"], ["y"])], feeds[0]))
    with mock.patch.object(partition, "repetition", wraps=partition.repetition) as prepare:
        for axis in [0, 1, 0, 1, 0, 0, 1, 1] * 3:
            assert_array_equal(session.run(None, feeds[axis])[0], X.sum(axis, keepdims=True))
    assert prepare.call_count == 2


def test_a_deciding_input_may_be_changed_in_place():
    feed = FEED | {"shape": FEED["shape"].copy()}
    session = warmed(make_model(NODES, feed, ["y"], dynamic=True), feed)
    feed["shape"][:] = 1, 8
    check(session, feed)


def test_an_error_is_named_and_the_next_call_is_native_again(session):
    with pytest.raises(InvalidArgument, match="index 3 is out of bounds"):
        session.run(None, FEED | {"rows": np.array([0, 3])})
    with natively():
        check(session)


def test_labels_are_still_strings():
    feed = {"x": np.float32([1, 2])}
    labels = node("LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", keys_floats=[1.0, 2.0], values_strings=["a", "b"])
    model = make_model([labels], feed)
    session = warmed(model, feed)
    with natively():
        assert session.run(None, {"x": np.float32([2, 2])})[0].tolist() == ["b", "b"]


def test_threads_never_share_scratch_memory():
    x = np.ones((40, 200), np.float32)
    nodes = [node("CumSum", ["x", "axis"], ["sums"]), node("CumSum", ["sums", "axis"], ["y"])]
    session = warmed(make_model(nodes, {"x": x}, constants={"axis": np.array(1)}), {"x": x}, threads=1)
    with natively():
        [once] = session.run(None, {"x": x})
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: np.array_equal(session.run(None, {"x": x * n})[0], once * n), range(800))
    assert all(results)


def test_results_and_inputs_are_let_go(session):
    before = sys.getrefcount(X)
    with natively():
        result = weakref.ref(session.run(None, FEED)[0])
    gc.collect()
    assert result() is None and sys.getrefcount(X) == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_workers_of_its_own():
    feed = {"x": np.full(100_000, 4, np.float32)}
    session = warmed(make_model([node("Sqrt", ["x"], ["y"])], feed), feed)
    with natively():
        session.run(None, feed)
    if not (child := os.fork()):
        os._exit(not all((session.run(None, feed)[0] == 2).all() for _ in range(3)))
    assert os.waitpid(child, 0)[1] == 0
