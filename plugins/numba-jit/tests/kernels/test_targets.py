"""Every kind of step runs at other vector widths, and compiles for other processors."""

import numba
import numpy as np
import onnx.parser
import pytest
from forests import random_forest

import ort_host
from graphs import NUMPY, make_model, node
from jit import OTHER_WIDTHS, assert_same, guard_bytes, launches
from ort_host_numba_jit import NumbaJitExecutionProvider
from ort_host_numba_jit.ir.steps import CodeStencil, IntegerWinograd, Step
from ort_host_numba_jit.ir.target import AVX512, NEON
from ort_host_numba_jit.llvm import codegen

rng = np.random.default_rng(0)
MICROSOFT = {"domain": "com.microsoft"}
BLOCKS = {"K": 32, "N": 5, "bits": 4, "block_size": 16, **MICROSOFT}
TREES = {"n_targets": 2, "domain": "ai.onnx.ml", **random_forest(rng, "target", 2, 2)}
MACHINE = {
    "classlabels_ints": [7, 9],
    "vectors_per_class": [1, 2],
    "support_vectors": rng.standard_normal(48).tolist(),
    "coefficients": [1.0, -0.5, 0.25],
    "kernel_params": [0.5, 1.0, 2.0],
    "rho": [0.1],
    "prob_a": [-1.0],
    "prob_b": [0.0],
    "domain": "ai.onnx.ml",
}
SUMS = onnx.parser.parse_graph("""sums (float[32] old, float[1, 32] term) => (float[32] new) {
    mean = ReduceMean<keepdims = 0>(term)
    new = Add(old, mean)
}""")
BAG = onnx.parser.parse_graph("""bag (int64 turn, bool go) => (bool go, float[16] pooled) <int64[1] first = {0}> {
    start = Gather(owners, turn)  from = Unsqueeze(start, first)
    end = Gather(length_64, turn)  to = Unsqueeze(end, first)
    chosen = Slice(owners, from, to, first)
    found = Gather(samples, chosen)
    pooled = ReduceSum<keepdims = 0>(found, first)
}""")


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


@numba.njit
def doubled(x):
    return x + x


NODES = [
    node("Conv", ["image", "wide"], ["winograd"], pads=[1, 1]),
    node("Conv", ["image", "narrow"], ["dots"], pads=[1, 1]),
    node("MaxPool", ["image"], ["stencil"], kernel_shape=[2]),
    node("MatMulNBits", ["rows", "codes", "scales"], ["blocks"], **BLOCKS),
    node("MatMulNBits", ["row", "codes", "scales"], ["thin_blocks"], **BLOCKS),
    node("Sign", ["rows"], ["signs"]),
    node("MatMulNBits", ["signs", "codes", "scales"], ["integer_blocks"], accuracy_level=4, **BLOCKS),
    node("MoE", ["samples", "routes", "experts", "", "experts"], ["mixed"], k=2, **MICROSOFT),
    node("DynamicQuantizeLinear", ["rows"], ["bytes", "scale", "zero"]),
    node("MatMulInteger", ["bytes", "matrix"], ["product"]),
    node("QLinearConv", ["picture", "step", "middle", "filters", "step", "nought", "step", "middle"], ["maps"]),
    node("ConvInteger", ["picture", "planes"], ["blurred"], group=17),
    node("MatMul", ["many_rows", "known"], ["shallow"]),
    node("QLinearSigmoid", ["picture", "step", "middle", "step", "middle"], ["gate"], **MICROSOFT),
    node("Softmax", ["rows"], ["softmax"]),
    node("LayerNormalization", ["rows", "row"], ["norm"]),
    node("ReduceSum", ["rows"], ["total"]),
    node("Gather", ["rows", "lengths"], ["gathered"], axis=1),
    node("Shape", ["rows"], ["shape"]),
    node("LSTM", ["rows", "gates", "gates"], ["", "hidden"], hidden_size=32),
    node(
        "DynamicQuantizeLSTM",
        ["rows", "gate_codes", "gate_codes", *[""] * 5, *["gate_scale", "gate_zero"] * 2],
        ["", "rounded_hidden"],
        hidden_size=32,
        **MICROSOFT,
    ),
    node(
        "GroupQueryAttention",
        ["rows", "rows", "rows", "", "", "lengths", "length"],
        ["attended", "keys", "values"],
        num_heads=2,
        kv_num_heads=2,
        **MICROSOFT,
    ),
    node(
        "GroupQueryAttention",
        ["token", "token", "token", "past", "past", "lengths", "length"],
        ["decoded", "longer_keys", "longer_values"],
        num_heads=2,
        kv_num_heads=2,
        **MICROSOFT,
    ),
    node(
        "LinearAttention",
        ["rows"] * 3,
        ["read", "state"],
        q_num_heads=2,
        kv_num_heads=2,
        update_rule="linear",
        **MICROSOFT,
    ),
    node("TreeEnsembleRegressor", ["samples"], ["votes"], **TREES),
    node("SVMClassifier", ["samples"], ["classes", "chances"], **MACHINE),
    node("OneHotEncoder", ["lengths"], ["hot"], cats_int64s=[2, 6], domain="ai.onnx.ml"),
    node("CDist", ["samples", "known"], ["distances"], **MICROSOFT),
    node("CumSum", ["rows", "one"], ["running"]),
    node("TopK", ["rows", "length_64"], ["best", "ranks"]),
    node("NonMaxSuppression", ["boxes", "box_scores", "length_64", "step"], ["survivors"]),
    node("NonZero", ["picture"], ["lit"]),
    node("Unique", ["picture"], ["shades"]),
    node("ScatterElements", ["rows", "ranks", "best"], ["scattered"], axis=2, reduction="add"),
    node("Resize", ["image", "", "", "length_64"], ["resized"], axes=[2], mode="linear"),
    node("RoiAlign", ["photo", "regions", "owners"], ["aligned"], output_height=2, output_width=3),
    node("STFT", ["samples", "one", "", "seven"], ["spectra"]),
    node("Scan", ["row", "gates"], ["scanned"], num_scan_inputs=1, scan_input_axes=[1], body=SUMS),
    node("Loop", ["one", ""], ["bags"], body=BAG),
    node("Doubled", ["rows"], ["twice"], domain="example"),
]
FEEDS = {
    "image": floats(1, 33, 101),
    "rows": floats(1, 7, 32),
    "row": floats(32),
    "token": floats(1, 1, 32),
    "past": floats(1, 2, 6, 16),
    "routes": floats(9, 3),
    "boxes": floats(1, 21, 4),
    "photo": floats(2, 19, 5, 6),
    "regions": np.float32([[0, 1, 4, 5], [-2, 0, 3, 7]]),
    "owners": np.int64([1, 0]),
    "box_scores": floats(1, 2, 21),
    "lengths": np.int32([6]),
    "length": np.int32([7]),
    "many_rows": floats(40, 5),
    "samples": floats(9, 16),
    "picture": rng.integers(0, 256, (1, 17, 9, 10), np.uint8),
}
WEIGHTS = {
    "one": 1,
    "step": np.float32(2**-7),
    "middle": np.uint8(128),
    "nought": np.int8(0),
    "filters": rng.integers(-9, 10, (18, 17, 3, 3), np.int8),
    "planes": rng.integers(-9, 10, (17, 1, 3, 3), np.int8),
    "seven": 7,
    "length_64": [7],
    "wide": floats(49, 33, 3),
    "experts": floats(3, 16, 16),
    "known": floats(5, 16),
    "narrow": floats(1, 33, 3),
    "codes": rng.integers(0, 256, (5, 2, 8), np.uint8),
    "scales": floats(10),
    "matrix": rng.integers(-128, 128, (32, 5), np.int8),
    "gates": floats(1, 128, 32) / 8,
    "gate_codes": rng.integers(-128, 128, (1, 32, 128), np.int8),
    "gate_scale": np.float32([2**-9]),
    "gate_zero": np.int8([0]),
}


def run_all(target=None):
    """On numba-jit for a target, and otherwise on the cpu provider."""
    model = make_model(NODES, FEEDS, [found.output[-1] for found in NODES] + ["attended", "decoded"], WEIGHTS)
    for value in model.graph.input[:2]:
        value.type.tensor_type.shape.dim[-1 if value.name == "image" else 1].dim_param = value.name
    options = ort_host.SessionOptions(intra_op_num_threads=2)
    options.add_custom_operator("Doubled", doubled, domain="example")
    compiler = NumbaJitExecutionProvider()
    compiler._target = target
    return ort_host.InferenceSession(model, options, [compiler if target else NUMPY]).run(None, FEEDS)


def kinds_of(step):
    """The classes below one that have code, and are not just the base of others or made of others."""
    below = {kind for child in step.__subclasses__() for kind in kinds_of(child)}
    is_abstract = step.__name__ in ("Step", "FusingStep", "ReadingStep", "ByPatches", "Repeat", "Barrier")
    return below if is_abstract else below | {step}


@pytest.mark.parametrize("target", OTHER_WIDTHS, ids=["4", "16"])
def test_every_kind_of_step_is_right_at_other_vector_widths(target):
    with guard_bytes(), launches() as found:
        results = run_all(target)
    # With VNNI or `sdot` there is the one, and otherwise the other.
    assert kinds_of(Step) - {type(each.step) for each in found} <= {CodeStencil, IntegerWinograd}
    for actual, expected in zip(results, run_all(), strict=True):
        assert_same(actual, expected, 3e-5)


@pytest.mark.parametrize(("target", "instruction"), [(AVX512, "vfmadd"), (NEON, "fmla")], ids=["avx512", "neon"])
def test_every_kind_of_step_compiles_for_other_processors(target, instruction):
    with launches(run=False) as found:
        run_all(target)
    listings = {type(each.step): "".join(codegen.assembly(m.write(), target) for m in each.modules) for each in found}
    assert set(listings) == kinds_of(Step) - {IntegerWinograd}
    multiplying = {kind.__name__ for kind, listing in listings.items() if instruction in listing}
    assert multiplying >= {"Attention", "BlockProduct", "Dots", "Recurrence", "ThinBlockProduct", "Winograd"}
