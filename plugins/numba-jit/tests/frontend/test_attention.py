import numpy as np
import pytest

from graphs import make_model, node, run
from jit import HOST, OTHER_WIDTHS, check_nodes, jit_session, lowered_steps
from ort_host import OrtValue
from ort_host.errors import InvalidArgument

rng = np.random.default_rng(0)

TARGETS = [HOST, *OTHER_WIDTHS]


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def contrib(op_type, inputs, outputs="y", **attributes):
    return node(
        op_type,
        inputs.replace("-", "").split(" "),
        outputs.replace("-", "").split(" "),
        domain="com.microsoft",
        **attributes,
    )


def check_steps(nodes, *feeds, **settings):
    """Compares with the cpu provider, and gives the kinds of step in each program."""
    with lowered_steps() as programs:
        check_nodes(nodes, *feeds, **settings)
    return [[type(step).__name__ for step in steps] for steps in programs]


def check_attention(nodes, *feeds, **settings):
    for kinds in check_steps(nodes, *feeds, **settings):
        assert kinds.count("Attention") + kinds.count("Decode") == 1
        assert "Softmax" not in kinds


def spelled_out(keys="k"):
    return [
        node("Transpose", [keys], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["products"]),
        node("Div", ["products", "root"], ["scaled"]),
        node("Add", ["scaled", "mask"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "v"], ["y"]),
    ]


ROOT = {"root": np.float32(2.5)}


def causal_feed(rows, length, depth=9, columns=19, hidden=-np.inf):
    mask = np.triu(np.full((rows, length), hidden, np.float32), 1 + max(length - rows - 20, 0))
    return {
        "q": floats(2, 3, rows, depth),
        "k": floats(2, 3, length, depth),
        "v": floats(2, 3, length, columns),
        "mask": mask,
    }


@pytest.mark.parametrize("target", TARGETS)
def test_attention_serves_any_sizes_with_one_program(target):
    sizes = [(5, 7, 9, 19), (2, 2, 2, 2), (24, 32, 16, 16), (25, 33, 17, 65), (101, 130, 3, 7)]
    feeds = [causal_feed(*size) for size in sizes]
    assert check_steps(spelled_out(), *feeds, constants=ROOT, target=target) == [["Attention"]]


@pytest.mark.parametrize("target", TARGETS)
def test_attention_of_one_row_serves_any_sizes_with_one_program(target):
    feeds = [causal_feed(1, *size) for size in [(7, 9, 19), (2, 2, 2), (64, 64, 64), (65, 17, 130), (17, 33, 5)]]
    assert check_steps(spelled_out(), *feeds, constants=ROOT, target=target) == [["Attention"]]


@pytest.mark.parametrize("rows", [1, 3, 4, 31])
def test_attention_reads_keys_and_values_in_either_order(rows):
    nodes = [node("Transpose", ["vt"], ["v"], perm=[0, 1, 3, 2]), *spelled_out()[1:]]
    feed = {"q": floats(1, 2, rows, 11), "kt": floats(1, 2, 11, 70), "vt": floats(1, 2, 13, 70), "mask": floats(70)}
    assert check_steps(nodes, feed, constants=ROOT, dynamic=False) == [["Attention"]]


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e4])
@pytest.mark.parametrize(("name", "value"), [("v", np.nan), ("v", np.inf), ("k", np.nan), ("q", np.nan)])
def test_a_mask_does_not_hide_what_is_not_finite(name, value, hidden):
    feed = causal_feed(50, 70, hidden=hidden)
    feed[name][1, 1, -1, 2] = value
    feed["mask"][30] = hidden if np.isinf(hidden) else 0
    check_nodes(spelled_out(), feed, constants=ROOT)


def repeated(name, shared):
    return [
        node("Unsqueeze", [shared, "two"], [f"{name}_single"]),
        node("Expand", [f"{name}_single", "repeats"], [f"{name}_groups"]),
        node("Reshape", [f"{name}_groups", "joined"], [name]),
    ]


@pytest.mark.parametrize("rows", [1, 7])
def test_shared_and_scaled_keys_are_not_copied(rows):
    nodes = [*repeated("k", "sk"), *repeated("v", "sv"), node("Mul", ["k", "root"], ["ks"]), *spelled_out("ks")]
    constants = {"two": [2], "repeats": [1, 1, 3, 1, 1], "joined": [2, 6, -1, 8], **ROOT}
    feed = {"q": floats(2, 6, rows, 8), "sk": floats(2, 2, 11, 8), "sv": floats(2, 2, 11, 8), "mask": floats(6, 1, 11)}
    assert check_steps(nodes, feed, constants=constants, dynamic=False) == [["Attention"]]


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ("", {"is_causal": 1, "softcap": 2.0}),
        ("bias", {"scale": 0.3}),
        ("visible past_k past_v", {"is_causal": 1}),
        ("short", {}),
        ("   lengths", {"is_causal": 1}),
    ],
)
@pytest.mark.parametrize("rows", [1, 7])
def test_standard_attention_is_one_attention_step(inputs, attributes, rows):
    keys = rows + 2 + (5 if "past" in inputs else 0)
    optional = {
        "bias": floats(4, rows, keys),
        "visible": (rng.random((2, 1, rows, keys)) < 0.7) & np.array([True, False]).reshape(2, 1, 1, 1),
        "short": floats(rows, keys - 1),
        "past_k": floats(2, 2, 5, 8),
        "past_v": floats(2, 2, 5, 3),
        "lengths": np.array([keys, 2]),
    }
    feed = {"q": floats(2, rows, 32), "k": floats(2, rows + 2, 16), "v": floats(2, rows + 2, 6)}
    feed |= {name: optional[name] for name in inputs.split()}
    outputs = ["y", "all_k", "all_v"] if "past" in inputs else ["y"]
    attention = node("Attention", [*"qkv", *inputs.split(" ")], outputs, q_num_heads=4, kv_num_heads=2, **attributes)
    check_attention([attention], feed, opset=24)


def test_a_masked_softmax_that_is_not_fused_also_gives_zeros():
    visible = np.array([[True] * 5, [False] * 5])
    constants = {"k": floats(1, 2, 5, 4), "v": floats(1, 2, 5, 4), "visible": visible}
    attention = node("Attention", [*"qkv", "visible"], ["y"])
    [kinds] = check_steps([attention], {"q": floats(1, 2, 2, 4)}, constants=constants, opset=23, dynamic=False)
    assert "Softmax" in kinds


@pytest.mark.parametrize(
    ("interleaved", "turned", "by_position"), [(0, 0, True), (1, 0, False), (0, 6, False), (1, 4, True)]
)
@pytest.mark.parametrize("shape", [(2, 3, 5, 18), (2, 5, 54)])
def test_rotary_embeddings_turn_the_first_pairs(shape, interleaved, turned, by_position):
    cache = (*((9,) if by_position else (2, 5)), (turned or 18) // 2)
    feed = {"x": floats(*shape), "cos": floats(*cache), "sin": floats(*cache)}
    feed |= {"ids": rng.integers(0, 9, (2, 5))} if by_position else {}
    rotary = node("RotaryEmbedding", [*feed], ["y"], interleaved=interleaved, rotary_embedding_dim=turned, num_heads=3)
    check_nodes([rotary], feed, opset=23)


@pytest.mark.parametrize("ids", [np.array([3]), np.array([[0, 1, 2], [8, 4, 4]])])
def test_contrib_rotary_embeddings_count_on_from_a_single_position(ids):
    feed = {"x": floats(2, 3, 32), "ids": ids}
    check_nodes(
        [contrib("RotaryEmbedding", "x ids cos sin")], feed, constants={"cos": floats(9, 8), "sin": floats(9, 8)}
    )


@pytest.mark.parametrize("position", [-1, 9])
def test_a_position_outside_the_rotary_cache_is_an_error(position):
    feed = {"x": floats(1, 2, 16), "ids": np.array([[0, position]])}
    constants = {"cos": floats(9, 8), "sin": floats(9, 8)}
    model = make_model([contrib("RotaryEmbedding", "x ids cos sin")], feed, constants=constants)
    with pytest.raises(InvalidArgument, match=f"index {position} is out of bounds"):
        jit_session(model).run(None, feed)


MASKS = {
    "ends": np.array([5, 2], np.int32),
    "spans": np.array([5, 4, 1, 0], np.int32),
    "keys": np.array([[1, 1, 0, 1, 0], [1, 0, 0, 0, 0]], np.int32),
    "pairs": np.tril(np.ones((2, 5, 5), np.int32)),
}


@pytest.mark.parametrize("mask", MASKS)
def test_contrib_attention_takes_each_kind_of_mask(mask):
    attention = contrib("Attention", "x w b mask - bias", num_heads=2, qkv_hidden_sizes=[8, 8, 6])
    feed = {"x": floats(2, 5, 7), "mask": MASKS[mask], "bias": floats(1, 2, 5, 5)}
    check_attention([attention], feed, constants={"w": floats(7, 22), "b": floats(22)})


def test_contrib_attention_extends_its_past():
    attention = contrib("Attention", "x w b - past", "y present", num_heads=2, unidirectional=1)
    feeds = [{"x": floats(2, rows, 7), "past": floats(2, 2, 2, past, 4)} for rows, past in [(3, 0), (1, 3), (3, 6)]]
    check_attention([attention], *feeds, constants={"w": floats(7, 24), "b": floats(24)})


@pytest.mark.parametrize(
    ("inputs", "outputs", "shapes"),
    [
        ("q k v b mask", "y", {"q": (2, 3, 8), "k": (2, 5, 8), "v": (2, 5, 6), "b": (22,)}),
        ("q k v - - bias", "y", {"q": (2, 3, 8), "k": (2, 2, 5, 4), "v": (2, 2, 5, 4), "bias": (2, 1, 3, 5)}),
        ("q", "y", {"q": (2, 5, 2, 3, 4)}),
        ("q k", "y", {"q": (2, 3, 8), "k": (2, 5, 2, 2, 4)}),
        (
            "q k v - mask - pk pv",
            "y ak av",
            {**dict.fromkeys("qkv", (2, 1, 8)), "pk": (2, 2, 4, 4), "pv": (2, 2, 4, 4)},
        ),
    ],
)
def test_multi_head_attention_takes_each_packing(inputs, outputs, shapes):
    feed = {name: floats(*shape) for name, shape in shapes.items()} | (
        {"mask": MASKS["keys"]} if "mask" in inputs else {}
    )
    check_attention([contrib("MultiHeadAttention", inputs, outputs, num_heads=2)], feed)


@pytest.mark.parametrize(("queries", "keys", "past"), [(3, 5, 0), (4, 2, 0), (1, 3, 2), (3, 4, 2)])
def test_causal_multi_head_attention_takes_any_lengths_and_gives_its_scores(queries, keys, past):
    feed = {"q": floats(2, queries, 8), "k": floats(2, keys, 8), "v": floats(2, keys, 8)}
    feed |= {name: floats(2, 2, past, 4) for name in ("pk", "pv")}
    attention = contrib("MultiHeadAttention", "q k v - - - pk pv", "y ak av scores", num_heads=2, unidirectional=1)
    check_nodes([attention], feed)


@pytest.mark.parametrize("rows", [1, 3])
def test_multi_head_attention_writes_after_its_past_sequence_length(rows):
    feed = {name: floats(2, rows, 8) for name in "qkv"} | {name: floats(2, 2, 7, 4) for name in ("pk", "pv")}
    attention = contrib("MultiHeadAttention", "q k v - - - pk pv used", "y ak av", num_heads=2, unidirectional=1)
    check_nodes([attention], *(feed | {"used": np.int32([used])} for used in (3, 0, 4)))


def grouped_feed(rows, past, lengths):
    return {
        "q": floats(2, rows, 64),
        **{name: floats(2, rows, 32) for name in "kv"},
        **{name: floats(2, 2, past, 16) for name in ("pk", "pv")},
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(max(lengths), np.int32),
    }


def grouped(inputs="q k v pk pv last total", outputs="y ak av", **attributes):
    return contrib("GroupQueryAttention", inputs, outputs, num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize("attributes", [{"softcap": 3.0, "local_window_size": 3}, {"do_rotary": 1, "scale": 0.4}])
def test_group_query_attention_keeps_a_length_for_each_sequence(attributes):
    sizes = [(5, 0, [5, 3]), (1, 5, [6, 4]), (1, 6, [7, 5]), (1, 20, [8, 6]), (3, 8, [11, 9])]
    attention = grouped("q k v pk pv last total cos sin", **attributes)
    constants = {"cos": floats(12, 8), "sin": floats(12, 8)}
    check_attention([attention], *(grouped_feed(*size) for size in sizes), constants=constants)


def test_group_query_attention_takes_packed_heads_positions_and_a_bias():
    attention = grouped("q - - pk pv last total cos sin ids bias", do_rotary=1, rotary_interleaved=1)
    feeds = []
    for rows, past, lengths in [(3, 0, [3, 3]), (2, 3, [5, 4])]:
        feed = {name: value for name, value in grouped_feed(rows, past, lengths).items() if name not in "kv"}
        extra = {"q": floats(2, rows, 128), "ids": rng.integers(0, 9, (2, rows)), "bias": floats(2, 1, rows, 7)}
        feeds.append(feed | extra)
    check_attention([attention], *feeds, constants={"cos": floats(12, 8), "sin": floats(12, 8)})


@pytest.mark.parametrize("last", [-1, 6, 2**31 - 1])
def test_a_length_that_does_not_fit_the_cache_is_an_error(last):
    feed = grouped_feed(1, 5, [6, 4])
    feed["last"][1] = last
    with pytest.raises(InvalidArgument, match="seqlens_k does not fit"):
        jit_session(make_model([grouped()], feed)).run(None, feed)


STEPS = [(5, 0, [5, 3]), (1, 9, [6, 4]), (3, 8, [11, 9])]


@pytest.mark.parametrize("target", TARGETS)
def test_one_token_attends_to_a_cache_of_any_length_in_parts(target):
    feeds = [grouped_feed(1, past, [past + 1, past // 3 + 1]) for past in (2, 63, 64, 65, 200, 1100)]
    assert [kinds.count("Decode") for kinds in check_steps([grouped()], *feeds, target=target)] == [1]


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes"),
    [
        ("", "", {"smooth_softmax": 1}),
        ("", "", {"local_window_size": 0}),
        ("", "", {"causal": 0}),
        (" - - - - sinks", " scores", {"qk_output": 1, "softcap": 1.5}),
        (" - - - - - - - q_norm k_norm", " scores", {"qk_output": 2}),
    ],
)
def test_group_query_attention_takes_sinks_norms_and_gives_its_scores(inputs, outputs, attributes):
    attention = grouped(f"q k v pk pv last total{inputs}", f"y ak av{outputs}", **attributes)
    constants = {"sinks": floats(4), "q_norm": floats(16), "k_norm": floats(16)}
    check_nodes([attention], *(grouped_feed(*step) for step in STEPS), constants=constants)


def test_a_layer_without_new_keys_reads_the_cache_of_another():
    feeds = [grouped_feed(rows, 11, lengths) for rows, _, lengths in STEPS]
    check_nodes([grouped()], *(feed | {name: feed[name][:, :0] for name in "kv"} for feed in feeds))


@pytest.mark.parametrize(("bits", "dtype"), [(8, np.int8), (4, np.uint8)])
@pytest.mark.parametrize(("kind", "shape"), [("PER_TENSOR", [1]), ("PER_CHANNEL", [1, 2, 1, 16])])
def test_quantized_caches_hold_the_same_codes(bits, dtype, kind, shape):
    feeds = [grouped_feed(*step) for step in STEPS]
    for feed in feeds:
        feed |= {name: rng.integers(0, 256, (*feed[name].shape[:3], 2 * bits)).astype(dtype) for name in ("pk", "pv")}
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    constants = {name: rng.uniform(2, 6, shape).astype(np.float32) / 2**bits for name in ("ks", "vs")}
    check_nodes([grouped("q k v pk pv last total - - - - - ks vs", **attributes)], *feeds, constants=constants)


@pytest.mark.parametrize(("rows", "lengths"), [(1, [6, 4]), (3, [7, 5])])
def test_a_cache_that_is_bound_as_past_and_present_changes_only_in_its_new_rows(rows, lengths):
    feed = grouped_feed(rows, 9, lengths)
    model = make_model([grouped()], feed)
    expected, session = run(model, feed), jit_session(model)
    binding, buffers = session.io_binding(), {name: feed[name].copy() for name in ("pk", "pv")}
    for name, array in (feed | buffers).items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for name, buffer in zip(("ak", "av"), buffers.values(), strict=True):
        binding.bind_ortvalue_output(name, OrtValue(buffer))
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(binding.get_outputs()[0].numpy(), expected[0], atol=1e-5)
    for (name, buffer), present in zip(buffers.items(), expected[1:], strict=True):
        for sequence, length in enumerate(lengths):
            np.testing.assert_array_equal(buffer[sequence, :, :length], present[sequence, :, :length])
            np.testing.assert_array_equal(buffer[sequence, :, length:], feed[name][sequence, :, length:])


def test_caches_that_the_caller_holds_never_change():
    feed = grouped_feed(1, 5, [6, 6])
    session, held = jit_session(make_model([grouped()], feed, dynamic=True)), []
    for length in (6, 7, 8, 7, 8):
        past = held[length - 7][0] if length > 6 else [feed["pk"], feed["pv"]]
        _, *presents = session.run(None, grouped_feed(1, 0, [length] * 2) | dict(zip(("pk", "pv"), past, strict=True)))
        held.append((presents, [present.copy() for present in presents]))
    for presents, copies in held:
        np.testing.assert_array_equal(presents, copies)


@pytest.mark.parametrize(
    "norm",
    [
        contrib("SkipLayerNormalization", "x skip gamma beta bias"),
        contrib("SkipSimplifiedLayerNormalization", "x skip gamma bias", "y - - total", epsilon=1e-3),
    ],
)
def test_skip_norms_add_before_they_normalize(norm):
    constants = {name: floats(19) for name in ("gamma", "beta", "bias")}
    check_nodes([norm], {"x": floats(2, 3, 19), "skip": floats(3, 19)}, constants=constants)


@pytest.mark.parametrize("inputs", ["ids kinds words places segments g b mask", "ids - words places - g b - at"])
def test_embeddings_are_summed_and_normalized(inputs):
    constants = {
        "words": floats(11, 19),
        "places": floats(8, 19),
        "segments": floats(2, 19),
        "g": floats(19),
        "b": floats(19),
    }
    limits = {"ids": 11, "kinds": 2, "mask": 2, "at": 8}
    feed = {name: rng.integers(0, limit, (3, 5), np.int32) for name, limit in limits.items() if name in inputs.split()}
    check_nodes([contrib("EmbedLayerNormalization", inputs, "y lengths total")], feed, constants=constants)


@pytest.mark.parametrize(
    ("left", "right", "attributes"),
    [
        ((2, 4, 3), (2, 5, 4), {"transA": 1, "transB": 1, "alpha": 0.5}),
        ((3, 2, 4), (5, 2, 4), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ((4,), (4, 5), {"transA": 1}),
    ],
)
def test_fused_matmul_transposes_without_a_step(left, right, attributes):
    feed = {"a": floats(*left), "b": floats(*right)}
    assert check_steps([contrib("FusedMatMul", "a b", **attributes)], feed) == [["Product"]]


@pytest.mark.parametrize("attributes", [{"activation": "Tanh"}, {"activation": "LeakyRelu", "activation_alpha": 0.3}])
def test_fused_gemm_is_one_product(attributes):
    gemm = contrib("FusedGemm", "a b c", transB=1, **attributes)
    assert check_steps([gemm], {"a": floats(3, 7)}, constants={"b": floats(9, 7), "c": floats(9)}) == [["Product"]]


@pytest.mark.parametrize("columns", [(), (48,)])
@pytest.mark.parametrize(("past", "outputs"), [("-", "y"), ("past", "y present")])
def test_quantized_attention_projects_in_integers(columns, past, outputs):
    constants = {
        "w": rng.integers(-128, 128, (20, 48), np.int8),
        "b": floats(48),
        "w_scale": rng.uniform(0.001, 0.002, columns).astype(np.float32),
        "w_zero": rng.integers(-3, 3, columns, np.int8),
    }
    feed = {"x": rng.integers(0, 256, (2, 9, 20), np.uint8), "mask": np.int32([9, 4]), "past": floats(2, 2, 2, 3, 8)}
    feed |= {"x_scale": np.array(0.02, np.float32), "x_zero": np.array(120, np.uint8)}
    attend = contrib("QAttention", f"x w b x_scale w_scale mask x_zero w_zero {past}", outputs, num_heads=2)
    [steps] = check_steps([attend], feed, constants=constants)
    assert "Attention" in steps
