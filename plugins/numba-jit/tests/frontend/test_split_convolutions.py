"""Strided, long and transposed convolutions that become several of Winograd's."""

import numpy as np
import pytest

from graphs import node
from jit import HOST, OTHER_WIDTHS, check_nodes, lowered_steps
from ort_host_numba_jit.frontend.operators import split_convolutions

rng = np.random.default_rng(0)
TARGETS = [HOST, *OTHER_WIDTHS]


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def winograds(op_type, w, sizes, target=HOST, spoil=lambda x: x, **attributes):
    """Checks a layer at each of the sizes, and counts the steps of that kind for the first."""
    channels, maps = w.shape[:2] if op_type == "ConvTranspose" else w.shape[1::-1]
    nodes = [node(op_type, ["x", "w", "b"], ["c"], **attributes), node("LeakyRelu", ["c"], ["y"])]
    feeds = [{"x": spoil(floats(2, channels, *size))} for size in sizes]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants={"w": w, "b": floats(maps)}, target=target, tolerance=3e-5)
    return [type(step).__name__ for step in programs[0]].count("Winograd")


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(split_convolutions, "_LEAST_SAVING", 0)
    monkeypatch.setattr(split_convolutions, "_MOST_SHARE", 1.2)


def test_a_layer_is_split_only_if_that_saves_much():
    w = floats(64, 64, 11)
    assert [winograds("Conv", w, [[length]], pads=[5, 5]) for length in (3000, 300)] == [2, 0]


@pytest.mark.parametrize("seed", range(12))
def test_the_summands_add_up_for_any_window_and_size(seed, at_any_size):
    random = np.random.default_rng(seed)
    rank = 1 + seed % 2
    strides = random.integers(1, 5 - rank, rank)
    kernel = np.where(strides > 1, random.integers(2 * strides + 1, 10), random.integers(11, 14, rank)).tolist()
    dilations = np.where(strides > 1, 1, random.integers(1, 3, rank))
    pads = [int(random.integers(taps + 2)) for taps in kernel * 2]
    least = np.maximum((np.array(kernel) - 1) * dilations + 1 - pads[:rank] - pads[rank:], 1)
    sizes = [least + (400 if rank == 1 else 45), least, least + 1, least + 6]
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads}
    assert winograds("Conv", floats(96 // rank, 80 // rank, *kernel), sizes, TARGETS[seed % 3], **attributes) >= 1


@pytest.mark.parametrize("kernel", [(3, 3, 3), (2, 5, 5)])
def test_a_volume_is_convolved_plane_by_plane(kernel, at_any_size):
    assert winograds("Conv", floats(32, 32, *kernel), [[5, 24, 24], [1, 3, 7]], pads=[1] * 6) == kernel[0]


@pytest.mark.parametrize("marker", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_the_outputs_that_read_it(marker, at_any_size):
    def spoil(x):
        x[0, 3, 17, 20] = marker
        return x

    assert winograds("Conv", floats(48, 48, 5, 5), [[60, 60]], spoil=spoil, strides=[2, 2], pads=[2] * 4) == 4


def test_designed_filters_stay_whole(at_any_size):
    assert winograds("Conv", rng.integers(-3, 4, (48, 48, 11)).astype(np.float32), [[500]]) == 0


@pytest.mark.parametrize(
    ("kernel", "strides", "sizes", "steps"),
    [
        ((4, 4), (2, 2), (20, 23), 1),
        ((6, 3), (3, 1), (20, 23), 1),
        ((4, 4, 4), (2, 2, 2), (6, 7, 8), 1),
        ((3, 3), (2, 2), (30, 33), 3),
        ((11,), (5,), (400,), 5),
    ],
)
@pytest.mark.parametrize("pad", [0, 1])
def test_the_phases_of_a_transposed_convolution_are_winograds(kernel, strides, sizes, steps, pad, at_any_size):
    rank = len(kernel)
    attributes = {"strides": strides, "pads": [pad] * 2 * rank, "output_padding": [pad * (s > 1) for s in strides]}
    assert winograds("ConvTranspose", floats(64, 49, *kernel), [sizes, [2] * rank, [3] * rank], **attributes) == steps


@pytest.mark.parametrize("target", TARGETS)
def test_half_a_vector_of_maps_is_enough(target):
    assert winograds("Conv", floats(max(target.lanes // 2, 5), 32, 3, 3), [[40, 40], [3, 9]], target, pads=[1] * 4) == 1
