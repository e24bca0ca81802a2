"""Where the last axis is short, vectors run along another one, whose elements lie a few apart."""

import numpy as np
import pytest

import ort_host
from graphs import JIT, make_model, node, operators_on
from jit import HOST, OTHER_WIDTHS, check_nodes, launches

rng = np.random.default_rng(0)
TARGETS = [HOST, *OTHER_WIDTHS]


def numbers(dtype, *shape):
    return (rng.random(shape) * (2 if dtype is bool else 100)).astype(np.uint8).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64, np.float16, bool])
@pytest.mark.parametrize(("width", "target"), [(2, TARGETS[1]), (3, HOST), (4, HOST), (7, TARGETS[2]), (8, TARGETS[2])])
def test_short_rows_are_split_and_joined(dtype, width, target):
    nodes = [
        node("Transpose", ["rows"], ["turned"]),
        node("Transpose", ["planes"], ["woven"]),
        node("Concat", ["rows", "woven"], ["joined"], axis=1),
    ]
    feeds = {"rows": numbers(dtype, 4200, width), "planes": numbers(dtype, width, 4200)}
    check_nodes(nodes, feeds, outputs=["turned", "woven", "joined"], dynamic=False, target=target, tolerance=0)


@pytest.mark.parametrize("target", TARGETS)
def test_a_formula_runs_along_the_long_axis(target):
    nodes = [node("Mul", ["x", "scale"], ["scaled"]), node("Sub", ["scaled", "shift"], ["y"])]
    feeds = {"x": numbers(np.float32, 131, 2), "scale": numbers(np.float32, 2), "shift": numbers(np.float32, 131, 1)}
    with launches() as found:
        check_nodes(nodes, feeds, dynamic=False, target=target, tolerance=0)
    assert [each.step.result.out.shape for each in found] == [(2, 131)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMax", "ReduceMin", "ArgMax"])
def test_a_reduction_runs_along_the_long_axis_and_keeps_nan(op_type, axis, target):
    x = numbers(np.float32, 333, 2)
    x[[5, 332], 1] = np.nan
    reduce = node(op_type, ["x"], ["y"], axis=axis) if op_type == "ArgMax" else node(op_type, ["x", "axes"], ["y"])
    with launches() as found:
        check_nodes([reduce], {"x": x}, constants={"axes": [axis]}, dynamic=False, target=target, tolerance=0)
    assert {each.step.across for each in found if hasattr(each.step, "across")} == {axis == 1}


@pytest.mark.parametrize("target", TARGETS)
def test_bytes_are_transposed_in_blocks(target):
    feeds = [{"x": numbers(np.uint8, 2, rows, columns)} for rows, columns in [(70, 131), (16, 64), (3, 5)]]
    with launches() as found:
        check_nodes([node("Transpose", ["x"], ["y"], perm=[0, 2, 1])], *feeds, target=target)
    assert type(found[0].step).__name__ == "TransposingMap"


@pytest.mark.parametrize(("side", "compiled"), [(10, []), (100, ["Transpose"])])
def test_a_lone_transpose_is_compiled_if_its_copy_is_large(side, compiled):
    feeds = {"x": numbers(np.float32, side, side)}
    session = ort_host.InferenceSession(make_model([node("Transpose", ["x"], ["y"])], feeds))
    np.testing.assert_array_equal(session.run(None, feeds)[0], feeds["x"].T)
    assert operators_on(session, JIT) == compiled
