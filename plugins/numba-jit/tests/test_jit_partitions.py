"""What numba-jit claims, when it lowers again, and what happens to a call that it cannot serve."""

import gc
import logging
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto, helper

import ort_host
from graphs import CPU, JIT, make_model, node, operators_on
from jit import check_nodes, jit_session, lowered_steps
from ort_host.errors import Fail, InvalidArgument
from ort_host_numba_jit import compiler, partition
from ort_host_numba_jit.frontend.panels import Panels
from ort_host_numba_jit.runtime import pool, system
from ort_host_numba_jit.runtime.variant import Unsupported

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def reasons(session):
    nodes = [found for part in session.get_provider_graph_assignment_info() for found in part.get_nodes()]
    return {found.op_type: found.declined[JIT] for found in nodes if JIT in found.declined}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_it_is_the_first_default_provider():
    assert ort_host.get_available_providers()[0] == JIT


def test_it_declines_with_a_reason():
    feeds = {"x": floats(3, 3), "wide": np.ones(2, np.int64)}
    nodes = [node("Det", ["x"], ["a"]), node("MatMul", ["wide", "wide"], ["b"]), node("Transpose", ["x"], ["c"])]
    found = reasons(ort_host.InferenceSession(make_model(nodes, feeds, "abc")))
    assert "no code for Det" in found["Det"]
    assert "int64" in found["MatMul"]
    assert "computes nothing" in found["Transpose"]


def test_a_shape_that_arrives_as_an_input_is_symbolic():
    nodes = [node("Reshape", ["x", "shape"], ["r"]), node("Relu", ["r"], ["y"])]
    feeds = [
        {"x": floats(rows * columns), "shape": np.array([rows, columns])} for rows, columns in [(3, 4), (5, 9), (7, 2)]
    ]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds)
    assert len(programs) == 1


def test_an_axis_that_arrives_as_an_input_is_guarded():
    x = floats(3, 4, 5)
    check_nodes(
        [node("ReduceSum", ["x", "axes"], ["y"])], *({"x": x, "axes": np.array([axis])} for axis in (0, 2, -2, 0))
    )


def test_a_size_that_depends_on_data_ends_the_partition():
    nodes = [
        node("Abs", ["x"], ["size"]),
        node("ReduceMax", ["size"], ["most"]),
        node("Cast", ["most"], ["count"], to=TensorProto.INT64),
        node("ConstantOfShape", ["count"], ["zeros"]),
        node("Exp", ["zeros"], ["y"]),
    ]
    session = ort_host.InferenceSession(make_model(nodes, {"x": floats(2)}))
    assert [(part.ep_name, len(part.get_nodes())) for part in session.get_provider_graph_assignment_info()] == [
        (JIT, 3),
        (JIT, 2),
    ]
    for count in (3, 8, 0):
        assert session.run(None, {"x": np.array([-count, 0], np.float32)})[0].tolist() == [1] * count


def test_sizes_with_one_name_may_differ():
    model = make_model([node("Neg", ["a"], ["p"]), node("Abs", ["b"], ["q"])], {"a": floats(4), "b": floats(4)}, "pq")
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    session = jit_session(model)
    for sizes in [(4, 4), (3, 9), (9, 3)]:
        results = session.run(None, {"a": floats(sizes[0]), "b": floats(sizes[1])})
        assert tuple(map(len, results)) == sizes


def test_an_if_is_part_of_the_partition_and_each_branch_is_lowered_once():
    def branch(op_type):
        return helper.make_graph(
            [node(op_type, ["r"], ["out"])], op_type, [], [helper.make_empty_tensor_value_info("out")]
        )

    nodes = [
        node("Relu", ["x"], ["r"]),
        node("Equal", ["rate", "usual"], ["is_usual"]),
        node("If", ["is_usual"], ["y"], then_branch=branch("Neg"), else_branch=branch("Sqrt")),
    ]
    feeds = [{"x": floats(5), "rate": np.array(rate)} for rate in (16, 8, 16, 4)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants={"usual": 16})
    assert [len(steps) for steps in programs] == [1, 1]


def test_outputs_that_are_views_of_one_value_get_memory_of_their_own():
    nodes = [node("Neg", ["x"], ["a"]), node("Flatten", ["a"], ["b"]), node("Identity", ["x"], ["c"])]
    feeds = {"x": floats(2, 3)}
    model = make_model(nodes, feeds, "abc")
    a, b, c = jit_session(model, graph_optimization_level=0).run(None, feeds)
    assert (a.tolist(), c.tolist()) == (b.tolist(), feeds["x"].tolist())
    assert not np.shares_memory(a, b)
    assert not np.shares_memory(c, feeds["x"])


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_is_named(index):
    model = make_model(
        [node("Gather", ["table", "ids"], ["y"], name="embed")], {"ids": np.arange(3)}, None, {"table": floats(5, 4)}
    )
    session = ort_host.InferenceSession(model)
    assert operators_on(session, JIT) == ["Gather"]
    with pytest.raises(InvalidArgument, match=f"'embed'.*index {index} .*size 5"):
        session.run(None, {"ids": np.array([0, index, 1])})
    assert session.run(None, {"ids": np.array([0, -5, 4])})[0].shape == (3, 4)


def test_shapes_that_do_not_fit_give_the_cpu_providers_error_and_no_fallback(caplog):
    feeds = {"a": floats(3), "b": floats(3)}
    session = ort_host.InferenceSession(make_model([node("Add", ["a", "b"], ["y"], name="sum")], feeds, dynamic=True))
    session.run(None, feeds)
    with pytest.raises(Fail, match=r"'sum'.*broadcast"):
        session.run(None, {"a": floats(3), "b": floats(4)})
    assert not warnings(caplog)


def product_model():
    weights = floats(96, 80)
    feeds = {"x": floats(3, 96)}
    return make_model([node("MatMul", ["x", "w"], ["y"])], feeds, None, {"w": weights}, dynamic=True), weights


def test_a_lowering_that_fails_falls_back_with_one_warning_on_the_weights_that_it_had_packed(caplog):
    model, weights = product_model()
    session = ort_host.InferenceSession(model)
    session.run(None, {"x": floats(3, 96)})
    with mock.patch.object(compiler, "fuse", side_effect=Unsupported("no luck")):
        for rows in (1, 0, 1, 3):
            x = floats(rows, 96)
            np.testing.assert_allclose(session.run(None, {"x": x})[0], x @ weights, atol=1e-4)
    [warning] = warnings(caplog)
    assert "no luck" in warning


def test_a_bug_of_the_compiler_falls_back_once_and_loudly():
    model, weights = product_model()
    session, x = ort_host.InferenceSession(model), floats(3, 96)
    with mock.patch.object(compiler, "fuse", side_effect=KeyError("slip")), pytest.warns(RuntimeWarning) as caught:
        results = [session.run(None, {"x": x})[0] for _ in range(2)]
    np.testing.assert_allclose(results, [x @ weights] * 2, atol=1e-4)
    assert ["has a bug" in str(found.message) and "slip" in str(found.message) for found in caught] == [True]
    assert operators_on(session, CPU) == ["MatMul"]


def test_a_callers_timeout_reaches_the_caller_and_demotes_nothing(caplog):
    session, feeds = ort_host.InferenceSession(product_model()[0]), {"x": floats(3, 96)}

    def expire(*_):
        raise LookupError("too late")

    previous = signal.signal(signal.SIGTERM, expire)
    try:
        with (
            mock.patch.object(compiler, "fuse", lambda _: signal.raise_signal(signal.SIGTERM)),
            pytest.raises(LookupError, match="too late"),
        ):
            session.run(None, feeds)
    finally:
        signal.signal(signal.SIGTERM, previous)
    session.run(None, feeds)
    assert (operators_on(session, JIT), warnings(caplog)) == (["MatMul"], [])


def test_compiling_one_partition_holds_up_no_other():
    slow, quick, declining = (ort_host.InferenceSession(product_model()[0]) for _ in range(3))
    feeds, has_begun, may_end = {"x": floats(3, 96)}, threading.Event(), threading.Event()

    def fuse(steps, plain=compiler.fuse):
        if not has_begun.is_set():
            has_begun.set()
            assert may_end.wait(60)
        return plain(steps)

    with mock.patch.object(compiler, "fuse", fuse), ThreadPoolExecutor(1) as other:
        waiting = other.submit(slow.run, None, feeds)
        assert has_begun.wait(60)
        quick.run(None, feeds)
        with mock.patch.object(compiler, "plan_scratch", side_effect=Unsupported("no luck")):
            declining.run(None, feeds)
        assert not waiting.done()
        may_end.set()
        assert waiting.result()[0].shape == (3, 80)


def test_a_late_fallback_is_an_error_if_fallbacks_are_forbidden():
    session = jit_session(product_model()[0])
    with mock.patch.object(compiler, "fuse", side_effect=RuntimeError), pytest.raises(Fail, match="forbids"):
        session.run(None, {"x": floats(3, 96)})


def test_the_least_recently_used_variant_makes_room_and_its_code_is_freed(caplog):
    feeds = {"x": floats(2, 2, 2), "axes": np.array([0])}
    session = jit_session(make_model([node("ReduceSum", ["x", "axes"], ["y"])], feeds))
    session.run(None, feeds)
    gc.collect()
    with (
        mock.patch.object(partition, "_MOST_VARIANTS", 2),
        mock.patch.object(system, "free", wraps=system.free) as free,
        lowered_steps() as programs,
    ):
        for axis, lowerings in [(1, 1), (0, 1), (2, 2), (0, 2), (1, 3), (0, 3), (2, 4)]:
            [y] = session.run(None, {**feeds, "axes": np.array([axis])})
            np.testing.assert_allclose(y, feeds["x"].sum(axis, keepdims=True))
            assert (len(programs), free.call_count) == (lowerings, lowerings - 1)
    assert not warnings(caplog)


def test_a_lowering_that_fails_early_takes_no_call_from_a_variant():
    session = ort_host.InferenceSession(product_model()[0])
    session.run(None, {"x": floats(3, 96)})
    with mock.patch.object(compiler, "lower", side_effect=Unsupported("no luck")):
        session.run(None, {"x": floats(0, 96)})
    with mock.patch.object(pool, "run", wraps=pool.run) as native:
        session.run(None, {"x": floats(5, 96)})
    assert native.call_count == 1


def test_the_assignment_info_names_who_ran_the_latest_call(caplog):
    session = ort_host.InferenceSession(product_model()[0])
    with mock.patch.object(compiler, "fuse", side_effect=Unsupported("no luck")):
        session.run(None, {"x": floats(0, 96)})
    for rows, provider in [(3, JIT), (0, CPU), (3, JIT), (3, JIT), (0, CPU)]:
        session.run(None, {"x": floats(rows, 96)})
        assert operators_on(session, provider) == ["MatMul"]
    assert len(warnings(caplog)) == 1


def test_a_weight_is_packed_once_for_all_variants_and_its_original_is_let_go():
    originals = []

    def pack(tile, matrix, plain=Panels.pack):
        originals.append(weakref.ref(matrix if matrix.base is None else matrix.base))
        return plain(tile, matrix)

    nodes = [node("MatMul", ["x", "w"], ["p"]), node("ReduceSum", ["p", "axes"], ["y"])]
    feeds = {"x": floats(3, 96), "axes": np.array([0])}
    session = jit_session(make_model(nodes, feeds, None, {"w": floats(96, 80)}).SerializeToString())
    with mock.patch.object(Panels, "pack", pack), lowered_steps() as programs:
        for axis in (0, 1):
            session.run(None, feeds | {"axes": np.array([axis])})
    gc.collect()
    assert len(programs) == 2
    assert [original() for original in originals] == [None]


def test_sizes_of_unknown_number_may_come_from_an_earlier_partition(caplog):
    nodes = [
        node("Abs", ["x"], ["size"]),
        node("Shape", ["size"], ["shape"]),
        node("Shape", ["size"], ["end"], start=1),
        node("Slice", ["shape", "zero", "end"], ["front"]),
        node("NonZero", ["size"], ["places"]),
        node("Shape", ["places"], ["back"]),
        node("Concat", ["front", "back"], ["sizes"], axis=0),
        node("Expand", ["places", "sizes"], ["spread"]),
        node("Neg", ["spread"], ["y"]),
    ]
    feeds = {"x": floats(3, 1)}
    session = ort_host.InferenceSession(make_model(nodes, feeds, None, {"zero": [0]}, dynamic=True))
    assert session.run(None, feeds)[0].shape == (3, 2, 3)
    assert (operators_on(session, CPU), warnings(caplog)) == ([], [])
