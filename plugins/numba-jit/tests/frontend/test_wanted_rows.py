"""Layers of which only a few rows are read compute only those."""

import numpy as np
import pytest

from graphs import node
from jit import check_nodes, lowered_steps
from ort_host_numba_jit.ir.sizes import hint

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32) / 4


WEIGHTS = {"u": floats(24, 40), "w": floats(40, 24), "b": floats(40), "g": floats(24), "last": np.int64([-1])}
WEIGHTS |= {"end": np.int64([2**62]), "one": np.int64([1]), "four": np.int64([4]), "zero": np.int64(0)}
BLOCK = [
    node("Add", ["x", "places"], ["r"]),
    node("LayerNormalization", ["r", "g"], ["n"]),
    node("MatMul", ["n", "u"], ["p"]),
    node("Add", ["p", "b"], ["q"]),
    node("Gelu", ["q"], ["a"]),
    node("MatMul", ["a", "w"], ["d"]),
    node("Mul", ["d", "gate"], ["e"]),
    node("Add", ["r", "e"], ["h"]),
]
FIRST = node("Gather", ["h", "zero"], ["y"], axis=1)


def rows_of_products(nodes, outputs=None, **constants):
    """For the first of several calls, which has 30 tokens. One program serves them all."""
    feeds = [
        {"x": floats(batch, count, 24), "places": floats(count, 24), "gate": floats(batch, 1, 24)}
        for batch, count in ((2, 30), (3, 9), (2, 50))
    ]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, outputs=outputs, constants=WEIGHTS | constants, dynamic=True)
    assert len(programs) <= 2
    return [hint(step.result.out.shape[-2]) for step in programs[0] if type(step).__name__ == "Product"]


@pytest.mark.parametrize(
    ("picker", "rows"),
    [
        (FIRST, 1),
        (node("Gather", ["h", "last"], ["y"], axis=-2), 1),
        (node("Slice", ["h", "last", "end", "one"], ["y"]), 1),
        (node("Slice", ["h", "one", "four", "one"], ["y"]), 3),
        (node("Slice", ["h", "one", "end", "one"], ["y"]), 30),
        (node("Slice", ["h", "one", "four", "last"], ["y"]), 30),
        (node("Gather", ["h", "zero"], ["y"], axis=0), 30),
        (node("Gather", ["h", "zero"], ["y"], axis=2), 30),
    ],
)
def test_only_the_picked_rows_are_computed(picker, rows):
    assert rows_of_products([*BLOCK, picker]) == [rows, rows]


def test_what_others_read_is_computed_once_and_whole():
    assert rows_of_products([*BLOCK, FIRST], outputs=["y", "h"]) == [30, 30]
    assert rows_of_products([*BLOCK, FIRST], outputs=["y", "a"]) == [30, 1]


@pytest.mark.parametrize(
    "mixer", [node("Softmax", ["q"], ["a"], axis=1), node("LayerNormalization", ["q", "scale"], ["a"], axis=1)]
)
def test_what_mixes_the_rows_gets_them_all(mixer):
    feeds = {"x": floats(2, 30, 24), "places": floats(30, 24), "gate": floats(2, 30, 1)}
    nodes = [*BLOCK[:4], mixer, *BLOCK[5:], FIRST]
    with lowered_steps() as programs:
        check_nodes(nodes, feeds, constants=WEIGHTS | {"scale": floats(30, 40)}, dynamic=False)
    assert [step.result.out.shape[-2] for step in programs[0] if type(step).__name__ == "Product"] == [30, 1]


def test_a_fused_norm_passes_on_both_its_results():
    skip = node("SkipLayerNormalization", ["d", "r", "g"], ["m", "", "", "s"], domain="com.microsoft")
    assert rows_of_products([*BLOCK[:6], skip, node("Mul", ["m", "s"], ["h"]), FIRST]) == [1, 1]
