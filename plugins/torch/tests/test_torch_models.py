"""The conformance kit and real models, on the first GPU if there is one, and else on `device="cpu"`."""

from collections import Counter

import numpy as np
import pytest

import ort_host
from benchmarks.agreement import compare
from benchmarks.workloads import WORKLOADS
from graphs import make_model, node, onnxruntime_session, run
from ort_host.errors import InvalidArgument
from ort_host.testing import check_provider
from ort_host_torch.backends import best_device

pytestmark = pytest.mark.heavy

TORCH = "TorchExecutionProvider"
OPTIONS = {"device": best_device()}
MICROSOFT = "com.microsoft"
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def whole_session(model):
    session = ort_host.InferenceSession(model, providers=[(TORCH, OPTIONS)])
    assert Counter(part.ep_name for part in session.get_provider_graph_assignment_info()) == {TORCH: 1}
    return session


def check(nodes, *feeds, constants=None):
    model = make_model(nodes, feeds[0], constants=constants, dynamic=True)
    session = whole_session(model)
    for feed in feeds * 4:  # The later turns are replays.
        for actual, expected in zip(session.run(None, feed), run(model, feed), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-5, strict=True)


def test_it_conforms(record_conformance):
    report = check_provider(TORCH, OPTIONS)
    record_conformance(report)
    report.assert_conforms()
    declined = [result.name for result in report.results if (result.suite, result.outcome) == ("contract", "declined")]
    assert declined == ["valid_kernels", "saved_and_loaded"]
    assert report.count("passed", "nodes") >= 1150
    assert report.count("passed", "random") == 50


@pytest.mark.parametrize(
    "name", ["minilm-1x16", "minilm-fp16-1x128", "ocr-det-640", "ocr-rec-6x320", "magika-1", "silero-step", "piper-64"]
)
def test_a_real_model_is_one_partition_and_within_the_accuracy_bounds(name):
    workload = WORKLOADS[name]
    session, feeds = whole_session(workload.model()), workload.feeds()
    expected = onnxruntime_session(workload.model()).run(None, feeds)
    original = workload.original and onnxruntime_session(workload.original()).run(None, feeds)
    assert compare([session.run(None, feeds) for _ in range(4)], expected, original).holds


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("keys", [7, 128])
def test_a_row_that_is_all_masked_with_the_lowest_number_attends_as_it_is_spelled(dtype, keys):
    nodes = [
        node("MatMul", ["q", "k"], ["products"]),
        node("Add", ["products", "mask"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "v"], ["y"]),
    ]
    mask = np.zeros((2, 1, keys, keys), dtype)
    mask[:, :, 0], mask[1, :, :, :3] = np.finfo(dtype).min, np.finfo(dtype).min
    shapes = {"q": (keys, 32), "k": (32, keys), "v": (keys, 32)}
    feed = {name: floats(2, 4, *shape).astype(dtype) for name, shape in shapes.items()} | {"mask": mask}
    feed["q"][:, :, 0] = 0  # float16 would round the row's products away, and a wider sum would not.
    feed["k"] /= 8
    model = make_model(nodes, feed)
    expected = run(model, feed)[0]
    np.testing.assert_allclose(whole_session(model).run(None, feed)[0], expected, atol=30 * np.finfo(dtype).eps)


def grouped_feed(rows, past, lengths):
    return {
        "q": floats(2, rows, 64),
        **{name: floats(2, rows, 32) for name in "kv"},
        **{name: floats(2, 2, past, 16) for name in ("pk", "pv")},
        "last": np.int32(lengths) - 1,
        "total": np.array(max(lengths), np.int32),
    }


def grouped(**attributes):
    inputs = ["q", "k", "v", "pk", "pv", "last", "total", "cos", "sin"]
    return node(
        "GroupQueryAttention", inputs, ["y", "ak", "av"], domain=MICROSOFT, num_heads=4, kv_num_heads=2, **attributes
    )


WAVES = {"cos": floats(12, 8), "sin": floats(12, 8)}


@pytest.mark.parametrize(
    "attributes", [{"scale": 0.4}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3}]
)
def test_a_decoders_attention_keeps_a_length_for_each_sequence(attributes):
    sizes = [(5, 0, [5, 3]), (1, 5, [6, 4]), (1, 20, [8, 6]), (3, 8, [11, 9])]
    check([grouped(**attributes)], *(grouped_feed(*size) for size in sizes), constants=WAVES)


@pytest.mark.parametrize("last", [-1, 6, 2**31 - 1])
def test_a_length_that_does_not_fit_the_cache_is_an_error(last):
    feed = grouped_feed(1, 5, [6, 4])
    feed["last"][1] = last
    with pytest.raises(InvalidArgument, match="seqlens_k does not fit"):
        whole_session(make_model([grouped(do_rotary=1)], feed, constants=WAVES)).run(None, feed)


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs"),
    [
        ("SkipLayerNormalization", ["x", "skip", "a", "b", "c"], ["y"]),
        ("SkipLayerNormalization", ["x", "skip", "a"], ["y"]),
        ("SkipSimplifiedLayerNormalization", ["x", "skip", "a", "b"], ["y", "", "", "sum"]),
        ("BiasGelu", ["x", "a"], ["y"]),
        ("FastGelu", ["x", "a"], ["y"]),
        ("QuickGelu", ["x"], ["y"]),
    ],
)
def test_fused_operators_agree_with_the_cpu_provider(op_type, inputs, outputs):
    feed = {name: floats(2, 3, 19) for name in inputs if name in ("x", "skip")}
    check([node(op_type, inputs, outputs, domain=MICROSOFT)], feed, constants={name: floats(19) for name in "abc"})
