"""Each element-wise operator and reduction on each dtype, at the values where implementations differ."""

import numpy as np
import pytest
from onnx import helper

import ort_host
from graphs import NUMPY, make_model, node
from jit import HOST, OTHER_WIDTHS, check_nodes, jit_session, lowered_steps

FLOATS = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-6, -1e-6, 3.0, -7.25, 20.0, -20.0, 80.0, np.inf, -np.inf, np.nan]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def samples(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array(FLOATS, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, high, high - 1, 0, 1, 2, 7, *([-1, -7] if low else [])], dtype)


def each_alone(op_types, inputs, feeds, **attributes):
    """Element by element, so that a huge value cannot hide an error in a small one."""
    nodes = [node(op_type, inputs, [op_type], **attributes) for op_type in op_types]
    model = make_model(nodes, feeds, op_types, opset=22, dynamic=True)
    expected = ort_host.InferenceSession(model, providers=[NUMPY]).run(None, feeds)
    for op_type, actual, due in zip(op_types, jit_session(model).run(None, feeds), expected, strict=True):
        assert (actual.dtype, actual.shape) == (due.dtype, due.shape), op_type
        if due.dtype.kind == "f":
            np.testing.assert_allclose(actual, due, rtol=2e-6, atol=3e-7, err_msg=op_type)
        else:
            np.testing.assert_array_equal(actual, due, err_msg=op_type)


def test_unary_float32_operators():
    op_types = "Neg Abs Sign Sqrt Floor Ceil Round IsNaN IsInf Exp Log Sin Cos Tanh Erf Sigmoid Softplus Reciprocal"
    activations = "Relu LeakyRelu ThresholdedRelu Elu Selu HardSigmoid HardSwish Softsign Mish Gelu"
    each_alone([*op_types.split(), *activations.split()], ["x"], {"x": samples(np.float32)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64, *INTEGERS])
def test_binary_operators(dtype):
    values = samples(dtype)
    feeds = {"a": values[:, None], "b": values}
    each_alone(["Add", "Sub", "Mul", "Max", "Min", "Equal", "Less", "GreaterOrEqual"], ["a", "b"], feeds)
    divisors = {**feeds, "b": values if values.dtype.kind == "f" else values[values != 0]}
    each_alone(["Div", "Pow" if values.dtype.kind == "f" else "Mod"], ["a", "b"], divisors)
    each_alone(["Mod"], ["a", "b"], divisors, fmod=1)


@pytest.mark.parametrize("source", [np.float32, np.float64, np.int8, np.uint16, np.int64, bool])
def test_casts(source):
    targets = [np.dtype(dtype) for dtype in (np.float32, np.float64, np.uint8, np.int32, np.int64, bool)]
    nodes = [node("Cast", ["x"], [to.name], to=helper.np_dtype_to_tensor_dtype(to)) for to in targets]
    x = samples(source) if np.dtype(source).kind in "iu" else np.array([0, 0.25, 1, 2.75, 100.5]).astype(source)
    check_nodes(nodes, {"x": x}, outputs=[to.name for to in targets])


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_integer_division_by_zero_is_an_error_and_the_session_lives_on(op_type):
    feeds = {"a": np.arange(11), "b": np.arange(1, 12)}
    session = jit_session(make_model([node(op_type, ["a", "b"], ["y"])], feeds))
    with pytest.raises(ort_host.errors.InvalidArgument, match=f"{op_type}.*division by zero"):
        session.run(None, {**feeds, "b": np.arange(-10, 1)})
    assert session.run(None, feeds)[0].tolist() == ([0] * 11 if op_type == "Div" else [*range(11)])


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
@pytest.mark.parametrize("axes", [[0], [2], [0, 2], [0, 1, 2]])
def test_reductions_keep_nan_and_infinities(target, axes):
    rng = np.random.default_rng(0)
    feeds = [{"x": rng.standard_normal(shape, np.float32)} for shape in [(3, 5, 17), (2, 3, 131), (9, 2, 8), (0, 3, 4)]]
    feeds[0]["x"][0, :3, 16] = np.nan, np.inf, -np.inf
    op_types = ["ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL2"]
    nodes = [node(op_type, ["x", "axes"], [op_type]) for op_type in op_types]
    check_nodes(nodes, *feeds, outputs=op_types, constants={"axes": axes}, target=target)


def test_a_large_reduction_to_few_results_is_split_in_two():
    x = np.random.default_rng(0).random((150, 151, 3), np.float32)
    with lowered_steps() as programs:
        check_nodes([node("ReduceMax", ["x", "axes"], ["y"])], {"x": x}, {"x": x[:5, :2]}, constants={"axes": [0, 1]})
    assert [len(steps) for steps in programs] == [2]


def test_int64_sums_are_exact():
    check_nodes([node("ReduceSum", ["x"], ["y"])], {"x": np.full((3, 7), 2**57 + 1)})


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("shape", [(2, 21, 5, 37), (700, 3)])
def test_a_softmax_over_planes_or_short_rows_runs_across_them(op_type, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32) * 30
    x.flat[::41], x.flat[::211], x.flat[::307], x[0] = -np.inf, np.nan, np.inf, -np.inf
    with lowered_steps() as programs:
        check_nodes([node(op_type, ["x"], ["y"], axis=1)], {"x": x}, dynamic=False)
    assert "Softmax" not in [type(step).__name__ for step in programs[0]]


def test_softmax_of_infinities_and_nan():
    x = np.array([[0, -np.inf, 1], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1], [-3e38, -3e38, 0]], np.float32)
    each_alone(["Softmax", "LogSoftmax"], ["x"], {"x": x})


def test_a_chain_with_views_and_broadcasts_is_one_loop():
    nodes = [
        node("Add", ["x", "row"], ["shifted"]),
        node("Transpose", ["shifted"], ["turned"]),
        node("Sigmoid", ["turned"], ["gate"]),
        node("Mul", ["turned", "gate"], ["y"]),
    ]
    with lowered_steps() as programs:
        check_nodes(nodes, {"x": np.eye(5, 19, dtype=np.float32), "row": np.arange(19, dtype=np.float32)})
    assert [len(steps) for steps in programs] == [1]


def test_a_long_sum_stays_accurate():
    x = np.full((1 << 20, 3), 0.1, np.float32)
    for feeds in ({"x": x}, {"x": x.reshape(-1, 1)}):
        model = make_model([node("ReduceMean", ["x", "axes"], ["y"])], feeds, constants={"axes": [0]})
        np.testing.assert_allclose(jit_session(model).run(None, feeds)[0], 0.1, rtol=1e-4)


@pytest.mark.parametrize("largest_quotient", [2.0, 2.0**12, 2.0**25, 2.0**27, 2.0**40])
def test_the_remainder_of_floats_is_exact_also_next_to_a_multiple(largest_quotient):
    random = np.random.default_rng(0)
    b = (random.standard_normal(4096) * 2.0 ** random.integers(-140, 60, 4096)).astype(np.float32)
    near = (b * np.rint(random.uniform(-largest_quotient, largest_quotient, b.size))).astype(np.float32)
    a = np.stack([near, np.nextafter(near, np.float32(0)), np.nextafter(near, 2 * near)])
    feeds = {"a": a, "b": b}
    [y] = jit_session(make_model([node("Mod", ["a", "b"], ["y"], fmod=1)], feeds)).run(None, feeds)
    np.testing.assert_array_equal(y.view(np.uint32), np.fmod(a, b).view(np.uint32))
