"""Runs a single operator, for tests of kernels."""

import numpy as np

from graphs import make_model, node, run
from ort_host.testing.node_cases import assert_same


def one_node_model(op_type, *inputs, opset=29, outputs=1, **attributes):
    """A model and its feeds. An input of None is omitted, and so is an attribute."""
    names = ["" if value is None else f"x{position}" for position, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    only = node(op_type, names, [f"y{position}" for position in range(outputs)], **attributes)
    return make_model([only], feeds, opset=opset, dynamic=True), feeds


def compute(op_type, *inputs, **settings):
    """What the cpu provider makes of the inputs: one value, or a list if several `outputs` are asked for."""
    results = run(*one_node_model(op_type, *inputs, **settings))
    return results if len(results) > 1 else results[0]


def same(actual, expected, rtol=0.0, atol=0.0):
    assert_same(actual, np.asarray(expected) if isinstance(expected, np.generic) else expected, rtol, atol)
