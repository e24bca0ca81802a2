"""Sizes that come from data."""

import numpy as np
import pytest
from onnx import TensorProto

import ort_host
from graphs import CPU, JIT, make_model, node, operators_on, run
from jit import OTHER_WIDTHS, assert_same, check_nodes, jit_session, lowered_steps
from ort_host.errors import InvalidArgument

rng = np.random.default_rng(0)
NON_ZERO = [node("NonZero", ["x"], ["y"])]


def sparse(shape, share, dtype=np.float32):
    return np.asarray(rng.integers(1, 99, shape) * (rng.random(shape) < share)).astype(dtype)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (77,), (3, 0), (9, 2), (2, 3, 33)])
def test_non_zero_lists_the_places_in_order(shape, dtype):
    check_nodes(NON_ZERO, *({"x": sparse(shape, share, dtype)} for share in (0.3, 0, 1, 0.03)))


@pytest.mark.parametrize("target", OTHER_WIDTHS)
def test_nan_is_not_zero_and_minus_zero_is(target):
    check_nodes(NON_ZERO, {"x": np.float32([np.nan, -0.0, 1e-45, 0, -np.inf] * 7)}, target=target)


def test_one_variant_serves_every_count_but_zero():
    nodes = [*NON_ZERO, node("Transpose", ["y"], ["places"]), node("GatherND", ["x", "places"], ["chosen"])]
    with lowered_steps() as programs:
        check_nodes(nodes, *({"x": np.float32(np.arange(40).reshape(5, 8) < count)} for count in (1, 7, 40, 2)))
    assert len(programs) == 1


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("is_constant", [False, True])
def test_compress_takes_a_shorter_condition(axis, is_constant):
    nodes = [node("Compress", ["x", "keep"], ["y"], **({} if axis is None else {"axis": axis}))]
    for share in (0.5, 0, 1):
        x, keep = {"x": sparse((19, 21), 1)}, {"keep": sparse(18, share, bool)}
        check_nodes(nodes, x if is_constant else x | keep, constants=keep if is_constant else None)


def test_a_condition_may_be_too_long_only_where_it_is_false():
    feeds = {"x": np.float32([5, 6]), "keep": np.array([False, True, False])}
    session = jit_session(make_model([node("Compress", ["x", "keep"], ["y"])], feeds))
    assert session.run(None, feeds)[0].tolist() == [6]
    with pytest.raises(InvalidArgument, match="index 2 is out of bounds"):
        session.run(None, feeds | {"keep": np.array([False, False, True])})


def unique(sorts, outputs=("y", "firsts", "inverse", "counts")):
    return [node("Unique", ["x"], outputs, sorted=sorts)]


@pytest.mark.parametrize("sorts", [0, 1])
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64, np.uint64, np.float16, np.float32, np.float64])
def test_unique_gives_values_places_and_counts(dtype, sorts):
    shapes = [((7, 30), 20), ((1, 1), 2), ((0, 3), 2), ((9, 9), 1), ((40, 50), 10_000)]
    check_nodes(unique(sorts), *({"x": rng.integers(-most, most, shape).astype(dtype)} for shape, most in shapes))


@pytest.mark.parametrize("sorts", [0, 1])
def test_unique_takes_the_ends_of_a_type(sorts):
    limits = np.iinfo(np.int64)
    check_nodes(unique(sorts), {"x": np.int64([limits.max, limits.min, 0, limits.min, -1, limits.max])})
    nans = np.uint32([0x7FC00001, 0xFFC00000]).view(np.float32)
    check_nodes(unique(sorts), {"x": np.float32([nans[0], 0, np.inf, -0.0, nans[1], -np.inf, 1e-45])})


def test_a_buffer_as_long_as_uniques_input_is_refused_and_left_as_it_was():
    feeds, bound = {"x": np.int64([3, 3, 1])}, np.int64([7, 7, 7])
    session = jit_session(make_model(unique(1, ["y"]), feeds))
    binding = session.io_binding()
    binding.bind_cpu_input("x", feeds["x"])
    binding.bind_ortvalue_output("y", ort_host.OrtValue.ortvalue_from_numpy(bound))
    with pytest.raises(InvalidArgument, match="does not fit"):
        session.run_with_iobinding(binding)
    assert bound.tolist() == [7, 7, 7]


def test_a_detectors_classes_do_not_multiply_its_variants():
    classes, nodes = range(8), []
    for n in classes:
        nodes += [
            node("Gather", ["scores", f"class{n}"], [f"scores{n}"]),
            node("Greater", [f"scores{n}", "least"], [f"keep{n}"]),
            node("Compress", [f"scores{n}", f"keep{n}"], [f"kept{n}"]),
            node("Shape", [f"kept{n}"], [f"count{n}"]),
            node("Concat", [f"count{n}", "most"], [f"limits{n}"], axis=0),
            node("ReduceMin", [f"limits{n}"], [f"k{n}"]),
            node("TopK", [f"kept{n}", f"k{n}"], [f"best{n}", f"places{n}"]),
        ]
    nodes += [node("Concat", [f"best{n}" for n in classes], ["all"], axis=0), node("Exp", ["all"], ["y"])]
    constants = {f"class{n}": n for n in classes} | {"least": np.float32(0.9), "most": [2]}
    pictures = [{"scores": rng.random((8, 9), np.float32)} for _ in range(60)]
    model = make_model(nodes, pictures[0], constants=constants)
    session = ort_host.InferenceSession(model)
    with lowered_steps() as programs:
        for feeds in pictures:
            assert_same(session.run(None, feeds)[0], run(model, feeds)[0])
    assert operators_on(session, CPU) == ["Concat"]
    assert len(programs) <= 4 * len(classes)


def test_half_precision_weights_stay_with_a_reader_behind_a_cut():
    nodes = [
        node("Compress", ["x", "keep"], ["rows"], axis=0),
        node("Cast", ["halves"], ["w"], to=TensorProto.FLOAT),
        node("Conv", ["rows", "w"], ["y"]),
    ]
    feeds = {"x": sparse((5, 16, 9), 1), "keep": sparse(5, 0.7, bool)}
    session = ort_host.InferenceSession(make_model(nodes, feeds, constants={"halves": sparse((32, 16, 3), 1, "f2")}))
    assert [part.ep_name for part in session.get_provider_graph_assignment_info()] == [JIT]
    assert session.run(None, feeds)[0].shape == (feeds["keep"].sum(), 32, 7)
