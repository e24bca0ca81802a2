from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ort_host
from graphs import CPU, JIT, make_model, node, operators_on, run
from jit import HOST, OTHER_WIDTHS, assert_same, check, jit_session, lowered_steps
from ort_host.errors import InvalidArgument

rng = np.random.default_rng(0)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH = 5


def floats(*shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def layer(op_type, size, shapes, optional="", **attributes):
    """A model and its feeds for each (steps, batch). `optional` has the first letters of the inputs to give."""
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[op_type] * size
    constants = {
        "w": floats(directions, rows, WIDTH, scale=0.5),
        "r": floats(directions, rows, size, scale=0.7 / size**0.5),
        "b": floats(directions, 2 * rows, scale=0.3),
        "p": floats(directions, 3 * size, scale=0.3),
    }
    feeds = []
    for steps, batch in shapes:
        state = (batch, directions, size) if attributes.get("layout") else (directions, batch, size)
        given = {"l": rng.integers(0, steps + 1, batch, np.int32), "h": floats(*state), "c": floats(*state)}
        x = floats(batch, steps, WIDTH) if attributes.get("layout") else floats(steps, batch, WIDTH)
        feeds.append({"x": x, **{name: value for name, value in given.items() if name in optional}})
    inputs = [name if name in optional else "" for name in ("blhcp" if op_type == "LSTM" else "blh")]
    outputs = ["y", "last_h", "last_c"][: 3 if op_type == "LSTM" else 2]
    recurrent = node(op_type, ["x", "w", "r", *inputs], outputs, hidden_size=size, **attributes)
    return make_model([recurrent], feeds[0], constants=constants, dynamic=True), feeds


@pytest.mark.parametrize(
    ("op_type", "size", "optional", "attributes"),
    [
        ("RNN", 1, "", {}),
        ("RNN", 17, "blh", {"direction": "bidirectional", "activations": ["Relu", "Relu"], "clip": 2.0}),
        ("GRU", 9, "bh", {"direction": "reverse", "layout": 1}),
        ("GRU", 33, "blh", {"direction": "bidirectional"}),
        ("GRU", 16, "bl", {"linear_before_reset": 1, "clip": 0.8}),
        ("LSTM", 7, "", {"input_forget": 1, "activations": ["Sigmoid", "Relu", "Sigmoid"]}),
        ("LSTM", 25, "blhcp", {"direction": "bidirectional", "layout": 1, "clip": 1.5}),
    ],
)
def test_a_recurrent_layer_serves_any_length_and_batch_with_one_program(op_type, size, optional, attributes):
    model, feeds = layer(op_type, size, [(4, 3), (5, 2), (2, 7), (9, 25), (3, 49)], optional, **attributes)
    with lowered_steps() as programs:
        check(model, *feeds)
    assert len(programs) == 1


@pytest.mark.parametrize("op_type", ["GRU", "LSTM"])
def test_one_step_and_no_steps_and_no_sequences_are_right(op_type):
    model, feeds = layer(op_type, 8, [(1, 1), (0, 2), (3, 0)], "bh")
    check(model, *feeds)


@pytest.mark.parametrize("target", OTHER_WIDTHS)
@pytest.mark.parametrize("op_type", ["GRU", "LSTM"])
def test_recurrent_layers_are_right_for_other_vector_widths(op_type, target):
    model, feeds = layer(op_type, 37, [(4, 3), (3, 35)], "blhcp", direction="bidirectional")
    check(model, *feeds, target=target)


@pytest.mark.parametrize("op_type", ["GRU", "LSTM"])
def test_threads_share_the_units_of_a_wide_layer_even_while_other_runs_hold_the_pool(op_type):
    model, [feed] = layer(op_type, 203, [(40, 2)], "blh")
    check(model, feed, threads=3)
    session, expected = jit_session(model, HOST, threads=3), run(model, feed)
    with ThreadPoolExecutor(3) as callers:
        for outputs in callers.map(lambda _: session.run(None, feed), range(12)):
            for actual, wanted in zip(outputs, expected, strict=True):
                assert_same(actual, wanted)


def test_a_nan_stays_in_its_own_sequence():
    model, [feed] = layer("LSTM", 8, [(4, 3)], "b")
    feed["x"][1, 2, 0] = np.nan
    check(model, feed)


@pytest.mark.parametrize("length", [-1, 5])
def test_a_sequence_length_out_of_range_is_an_error(length):
    model, [feed] = layer("GRU", 16, [(4, 3)], "bl", linear_before_reset=1, clip=0.8)
    feed["l"][1] = length
    with pytest.raises(InvalidArgument, match="sequence_lens must be"):
        jit_session(model).run(None, feed)


@pytest.mark.parametrize(
    "name", ["Affine", "Elu", "HardSigmoid", "LeakyRelu", "ScaledTanh", "Softplus", "Softsign", "ThresholdedRelu"]
)
def test_any_activation_takes_its_own_parameters(name):
    parameters = {"activation_alpha": [0.3, 0.4, 0.1], "activation_beta": [0.45, 0.2, 0.7]}
    model, feeds = layer("LSTM", 19, [(4, 3)], "bh", activations=["HardSigmoid", name, name], **parameters)
    check(model, *feeds)


def test_directions_with_different_activations_are_left_to_the_cpu_provider():
    model, _ = layer("RNN", 4, [(2, 2)], direction="bidirectional", activations=["Softsign", "Tanh"])
    assert operators_on(ort_host.InferenceSession(model, providers=[JIT, CPU]), CPU) == ["RNN"]


def quantized_layer(size, shapes, dtype, is_by_column, direction):
    """The weights take their whole range, and the zero points are anywhere in it."""
    random, limits = np.random.default_rng(size), np.iinfo(dtype)
    directions = 2 if direction == "bidirectional" else 1
    each = (directions, 4 * size) if is_by_column else (directions,)
    constants = {"b": random.standard_normal((directions, 8 * size), np.float32)}
    for name, depth in (("w", WIDTH), ("r", size)):
        constants[name] = random.integers(limits.min, limits.max + 1, (directions, depth, 4 * size), dtype)
        constants[f"{name}_scale"] = random.uniform(0.002, 0.01, each).astype(np.float32) / np.float32(depth**0.5)
        constants[f"{name}_zero"] = random.integers(limits.min, limits.max + 1, each, dtype)
    feeds = [
        {
            "x": random.standard_normal((steps, batch, WIDTH), np.float32),
            "h": random.standard_normal((directions, batch, size), np.float32),
        }
        for steps, batch in shapes
    ]
    inputs = ["x", "w", "r", "b", "", "h", "", "", "w_scale", "w_zero", "r_scale", "r_zero"]
    attributes = {"domain": "com.microsoft", "hidden_size": size, "direction": direction}
    lstm = node("DynamicQuantizeLSTM", inputs, ["y", "last_h", "last_c"], **attributes)
    return make_model([lstm], feeds[0], constants=constants, dynamic=True), feeds


@pytest.mark.parametrize("target", [HOST, *OTHER_WIDTHS])
@pytest.mark.parametrize(
    ("size", "dtype", "is_by_column", "direction"),
    [(1, np.int8, False, "forward"), (19, np.uint8, True, "bidirectional"), (70, np.int8, True, "reverse")],
)
def test_a_quantized_lstm_rounds_its_states_as_the_cpu_provider_does(size, dtype, is_by_column, direction, target):
    model, feeds = quantized_layer(size, [(3, 2), (1, 7), (2, 1), (0, 2)], dtype, is_by_column, direction)
    check(model, *feeds, target=target)


def test_threads_share_the_units_of_a_quantized_lstm():
    model, feeds = quantized_layer(300, [(2, 2)], np.uint8, False, "forward")
    check(model, *feeds, threads=3)


def test_each_chunk_of_a_large_batch_is_quantized_as_a_batch_of_its_own():
    model, [feed] = quantized_layer(8, [(3, 4 * 8 + 3)], np.int8, False, "forward")
    feed["x"][0, [0, -1], :2] = -9, 9  # The input's range is that of the whole batch.
    with lowered_steps() as programs:
        y = jit_session(model).run(None, feed)[0]
    [step] = (step for step in programs[0] if type(step).__name__ == "IntegerRecurrence")
    start = len(y[0, 0]) - len(y[0, 0]) % (step.TILES_PER_CHUNK * step.tile.rows)
    assert_same(y[:, :, start:], run(model, {name: value[:, start:] for name, value in feed.items()})[0])
