"""The rarer element-wise functions and norms, and sizes that take a detour."""

import numpy as np
import pytest
from onnx import TensorProto

from graphs import make_model, node
from jit import check_nodes, jit_session, lowered_steps
from ort_host.errors import InvalidArgument

rng = np.random.default_rng(0)
RARE = ["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]
SPECIAL = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 89.4, -89.4, 1e-45]


def floats(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("op_type", RARE)
def test_a_function_is_within_6_ulp_over_the_whole_range(op_type):
    anywhere = rng.integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    x = np.concatenate([anywhere, 2 * floats(200_000), 1 + floats(9999) / 1000, np.float32(SPECIAL)])
    [actual] = jit_session(make_model([node(op_type, ["x"], ["y"])], {"x": x})).run(None, {"x": x})
    with np.errstate(all="ignore"):
        expected = getattr(np, op_type.lower().replace("a", "arc", op_type[0] == "A"))(x.astype(float)).astype(x.dtype)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    np.testing.assert_array_max_ulp(actual[is_finite], expected[is_finite], 6)


@pytest.mark.parametrize(
    ("op_type", "function"), [("Exp", np.exp), ("Tanh", np.tanh), ("Sin", np.sin), ("Cos", np.cos)]
)
def test_vector_code_for_float64_is_within_4_ulp(op_type, function):
    anywhere = rng.integers(0, 2**64, 9999, np.uint64).view(np.float64)
    x = np.concatenate([anywhere, rng.uniform(-750, 750, 99_999), floats(99_999, dtype=np.float64), SPECIAL])
    x = np.concatenate([np.arange(700_000) * (np.pi / 2), x])
    [actual] = jit_session(make_model([node(op_type, ["x"], ["y"])], {"x": x})).run(None, {"x": x})
    with np.errstate(all="ignore"):
        expected = function(x)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    np.testing.assert_array_max_ulp(actual[is_finite], expected[is_finite], 4)


@pytest.mark.parametrize("op_type", [*RARE, "Sin", "Tanh", "Erf", "Sigmoid", "Softplus", "Gelu", "Elu", "LogSoftmax"])
def test_float64_keeps_its_digits(op_type):
    check_nodes([node(op_type, ["x"], ["y"])], {"x": 2 * floats(3, 13, dtype=np.float64)}, tolerance=1e-14)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Celu", {"alpha": 0.7}),
        ("Shrink", {"bias": 0.2, "lambd": 0.6}),
        ("LRN", {"size": 5, "alpha": 0.3}),
        ("LRN", {"size": 4, "alpha": 0.3, "beta": 0.6}),
        ("LpNormalization", {"p": 1, "axis": 1}),
        ("LpNormalization", {"p": 2}),
        ("MeanVarianceNormalization", {}),
        ("ReduceLogSumExp", {}),
    ],
)
def test_small_operators(op_type, attributes):
    x = floats(2, 7, 3, 9)
    x[0, :, 0] = 0
    check_nodes([node(op_type, ["x"], ["y"], **attributes)], {"x": x})


def test_log_sum_exp_of_extreme_rows():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [np.inf, np.inf]])
    feeds = [{"x": x}, {"x": np.float32([[0, -30]])}]
    check_nodes([node("ReduceLogSumExp", ["x", "axes"], ["y"])], *feeds, constants={"axes": [1]})


def test_dropout_keeps_everything():
    nodes = [node("Dropout", ["x", "ratio"], ["y", "mask"]), node("ReduceMin", ["mask"], ["all"])]
    check_nodes(nodes, {"x": floats(9), "ratio": np.array(0.5, np.float32)}, outputs=["y", "mask", "all"])


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_bits_can_be_shifted_out(direction):
    feeds = {"x": rng.integers(0, 256, 37, np.uint8), "n": rng.integers(0, 11, 37, np.uint8)}
    check_nodes([node("BitShift", ["x", "n"], ["y"], direction=direction)], feeds)


def test_powers_of_integers_are_exact():
    feeds = {"x": rng.choice(np.int32([-7, -1, 1, 2, 3]), 99), "n": rng.integers(-3, 40, 99)}
    nodes = [node("Pow", ["x", "n"], ["y"])]
    check_nodes(nodes, feeds, {**feeds, "n": np.array([-3])}, {"x": np.int32([0, 0]), "n": np.array([0, 2])})
    with pytest.raises(InvalidArgument, match="division by zero"):
        jit_session(make_model(nodes, feeds)).run(None, {**feeds, "x": np.zeros(99, np.int32)})


@pytest.mark.parametrize(("to", "dtype"), [(TensorProto.FLOAT, np.float32), (TensorProto.INT32, np.int32)])
def test_a_range_up_to_a_converted_size_is_symbolic(to, dtype):
    nodes = [
        node("Size", ["x"], ["size"]),
        node("Mod", ["size", "period"], ["rest"]),
        node("Cast", ["rest"], ["limit"], to=to),
        node("Range", ["start", "limit", "step"], ["y"]),
    ]
    constants = {"period": 100, "start": dtype(-3), "step": dtype(2)}
    with lowered_steps() as programs:
        check_nodes(nodes, *({"x": floats(size)} for size in (180, 5, 291)), constants=constants)
    assert len(programs) == 1
