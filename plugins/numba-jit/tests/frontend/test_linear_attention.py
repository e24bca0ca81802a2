import numpy as np
import pytest

from graphs import node
from jit import HOST, OTHER_WIDTHS, check_nodes, lowered_steps

TARGETS = [HOST, *OTHER_WIDTHS]


def feeds_for(random, widths, state):
    """The width of each input that has tokens, and the shape of a sequence's state."""
    for batch, tokens in [(2, 5), (3, 1), (2, 0), (0, 2)]:
        shapes = {name: (batch, tokens, width) for name, width in widths.items()} | {"past": (batch, *state)}
        feed = {name: random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
        yield feed | {"decay": -abs(feed["decay"])}


@pytest.mark.parametrize("seed", range(16))
def test_linear_attention_agrees_with_the_cpu_provider(seed):
    random, rule = np.random.default_rng(seed), ["linear", "gated", "delta", "gated_delta"][seed % 4]
    queries, keys, heads = [(2, 2, 2), (6, 2, 2), (2, 2, 4), (4, 1, 2)][seed // 4]
    rows, columns = int(random.choice([1, 7])), int(random.choice([1, 21, 64, 70]))
    widths = {"q": queries * rows, "k": keys * rows, "v": heads * columns}
    widths |= {"decay": heads * random.choice([1, rows]), "beta": random.choice([1, heads])}
    inputs = ["q", "k", "v", "past" * (seed % 3 > 0), "decay" * ("gated" in rule), "beta" * ("delta" in rule)]
    attributes = {"q_num_heads": queries, "update_rule": rule, "scale": seed % 2 * 0.3}
    if seed % 2 and seed < 12:
        attributes |= {"kv_num_heads": keys, "v_num_heads": heads * (heads > keys)}
    else:
        attributes |= {"kv_num_heads": heads, "domain": "com.microsoft"}
    nodes = [node("LinearAttention", inputs, ["y", "present"], **attributes)]
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds_for(random, widths, (heads, rows, columns)), opset=29, target=TARGETS[seed % 3])
    assert "LinearAttention" in [type(step).__name__ for step in programs[0]]


@pytest.mark.parametrize(("channels", "optional", "activation"), [(1, [], "none"), (19, ["b", "past"], "silu")])
def test_a_causal_convolution_carries_its_state(channels, optional, activation):
    random = np.random.default_rng(0)
    weights = {"w": random.standard_normal((channels, 1, 4), np.float32), "b": np.ones(channels, np.float32)}
    shapes = [{"x": (2, channels, tokens), "past": (2, channels, 3)} for tokens in (40, 1, 2)]
    feeds = [{name: random.standard_normal(shape, np.float32) for name, shape in each.items()} for each in shapes]
    nodes = [node("CausalConvWithState", ["x", "w", *optional], ["y", "present"], activation=activation)]
    check_nodes(nodes, *feeds, constants=weights, opset=27)
