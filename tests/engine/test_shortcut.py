"""A run that skips the plan is like any other."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import ort_host
from graphs import make_model, node
from ort_host.engine.prepared import PreparedModel
from ort_host.errors import Fail, InvalidArgument
from ort_host.sdk import hookimpl

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FEED = {"x": X, "rows": np.array([1, 0])}
NODES = [node("Gather", ["x", "rows"], ["picked"]), node("Neg", ["picked"], ["negated"])]
EXPECTED = {"picked": X[::-1], "negated": -X[::-1]}


@pytest.fixture
def session():
    session = ort_host.InferenceSession(make_model(NODES, FEED, ["negated", "picked"]))
    session.run(None, FEED)
    return session


@pytest.mark.parametrize("names", [None, ["picked"], ["picked", "negated"], ("negated", "picked")])
def test_a_repeated_call_skips_the_plan_and_gives_new_arrays(session, names):
    with mock.patch.object(PreparedModel, "run", None):
        first, second = session.run(names, FEED), session.run(names, FEED | {"x": X + 1})
    np.testing.assert_array_equal(first, [EXPECTED[name] for name in names or ["negated", "picked"]])
    assert all(result.flags.owndata and result.flags.carray for result in first + second)


def test_an_output_that_is_named_twice_is_two_arrays(session):
    assert not np.shares_memory(*session.run(["picked", "picked"], FEED))


@pytest.mark.parametrize("x", [np.asfortranarray(X), X.tolist(), X.astype(">f4"), np.ma.array(X)])
def test_other_forms_of_a_feed_give_the_same(session, x):
    for _ in range(2):
        np.testing.assert_array_equal(session.run(["picked"], FEED | {"x": x})[0], EXPECTED["picked"], strict=True)


@pytest.mark.parametrize(
    ("feed", "error", "words"),
    [
        (FEED | {"x": X.astype(np.int32)}, InvalidArgument, "is int32"),
        (FEED | {"x": X.reshape(3, 2)}, InvalidArgument, "has the shape"),
        (FEED | {"rows": np.array([0, 2])}, InvalidArgument, "Gather.*index 2 is out of bounds"),
        (FEED | {"more": X}, InvalidArgument, "no input 'more'"),
        ({"x": X, "row": FEED["rows"]}, ValueError, "missing"),
    ],
)
def test_a_wrong_feed_is_still_named(session, feed, error, words):
    with pytest.raises(error, match=words):
        session.run(None, feed)


def test_a_run_with_options_or_after_closing_takes_no_shortcut(session):
    options = ort_host.RunOptions()
    options.terminate = True
    with pytest.raises(Fail, match="stopped"):
        session.run(None, FEED, options)
    session.close()
    with pytest.raises(Fail, match="closed"):
        session.run(None, FEED)


def test_a_new_shape_skips_the_plan_only_with_the_sizes_that_the_model_fixes():
    model = make_model([node("Tanh", ["x"], ["y"])], {"x": X})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    session, large = ort_host.InferenceSession(model), np.ones((50_000, 3), np.float32)
    session.run(None, {"x": X})
    with mock.patch.object(PreparedModel, "run", None):
        np.testing.assert_allclose(session.run(None, {"x": large})[0], np.tanh(large), 1e-6)
    with pytest.raises(InvalidArgument, match="has the shape"):
        session.run(None, {"x": large.reshape(-1, 5)})


def test_a_tool_that_wraps_compiled_functions_sees_every_call_and_only_its_inputs():
    class Doubling:
        @hookimpl(wrapper=True)
        def compile(self):
            infos = yield
            return [replace(info, compute=lambda *x, own=info.compute: [2 * y for y in own(*x)]) for info in infos]

    options, bound = ort_host.SessionOptions(), np.zeros_like(X)
    options.add_tool(Doubling())
    session = ort_host.InferenceSession(make_model(NODES, FEED, ["negated"]), options)
    binding = session.io_binding()
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("negated", ort_host.OrtValue.ortvalue_from_numpy(bound))
    session.run_with_iobinding(binding)
    results = [bound, *(session.run(None, FEED)[0] for _ in range(2))]
    np.testing.assert_array_equal(results, [2 * EXPECTED["negated"]] * 3)
