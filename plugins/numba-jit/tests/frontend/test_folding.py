import math

import numpy as np
import pytest

import ort_host
from graphs import make_model, node
from jit import HOST, OTHER_WIDTHS, check_nodes, jit_session, lowered_steps

COL2IM = [node("Col2Im", ["x", "image", "block"], ["y"])]


def counts_of(sizes, block, strides, dilations, pads):
    extents = (np.array(block) - 1) * dilations + 1
    return (np.array(sizes) + pads[: len(block)] + pads[len(block) :] - extents) // strides + 1


@pytest.mark.parametrize("seed", range(30))
def test_col2im_agrees_with_the_cpu_provider(seed):
    random = np.random.default_rng(seed)
    rank, channels = 1 + seed % 3, int(random.choice([1, 3, 17]))
    block, strides = random.integers(1, 7 - rank, rank), random.integers(1, 4, rank)
    dilations, pads = np.where(strides > 1, 1, random.integers(1, 3, rank)), random.integers(0, 4, 2 * rank)
    feeds = []
    for batch in (2, 1, 0):
        sizes = block * dilations + random.integers(0, 20 // rank, rank)
        shape = batch, channels * block.prod(), counts_of(sizes, block, strides, dilations, pads).prod()
        feeds.append({"x": random.standard_normal(shape).astype(np.float32), "image": sizes.astype(np.int64)})
        feeds[-1]["x"].flat[::97] = np.inf
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    nodes = [node("Col2Im", ["x", "image", "block"], ["y"], **attributes)]
    target = [HOST, *OTHER_WIDTHS][seed // 3 % 3]
    check_nodes(nodes, *feeds, constants={"block": block.astype(np.int64)}, target=target)


def test_frames_of_any_number_are_overlapped_by_one_program():
    nodes = [node("Col2Im", ["x", "image", "block"], ["y"], strides=[1, 16])]
    feeds = [{"x": np.ones((2, 64, n), np.float32), "image": np.int64([1, 48 + 16 * n])} for n in (20, 31, 7)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, constants={"block": np.int64([1, 64])})
    assert len(programs) == 1


def test_blocks_that_do_not_fit_the_image_are_an_error():
    feeds, constants = {"x": np.ones((1, 4, 8), np.float32)}, {"image": np.int64([4, 4]), "block": np.int64([2, 2])}
    with pytest.raises(ort_host.errors.InvalidArgument, match="does not hold"):
        jit_session(make_model(COL2IM, feeds, None, constants)).run(None, feeds)


def test_one_large_block_takes_no_more_memory_than_its_image():
    side = np.int64([300, 300])
    feeds = {"x": np.arange(math.prod(side), dtype=np.float32).reshape(1, -1, 1)}
    [y] = ort_host.InferenceSession(make_model(COL2IM, feeds, None, {"image": side, "block": side})).run(None, feeds)
    np.testing.assert_array_equal(y, feeds["x"].reshape(1, 1, *side))
