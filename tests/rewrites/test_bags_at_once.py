"""The loops that ONNX Script writes for EmbeddingBag give the same results without a turn for each bag."""

import json

import numpy as np
import onnx.parser
import pytest

import ort_host
from graphs import JIT, NUMPY, onnxruntime_session, run
from ort_host.errors import Error

rng = np.random.default_rng(0)


def choice(name, condition, taken, otherwise):
    """Each branch is some nodes, of which the last writes `@`."""
    branches = (
        f"{side}_branch = {name}_{side} () => ({'int64' if '_place' in name else 'float'}[] {name}_{side}) "
        f"{{ {nodes.replace('@', f'{name}_{side}')} }}"
        for side, nodes in (("then", taken), ("else", otherwise))
    )
    return f"{name} = If({condition}) <{', '.join(branches)}>\n"


BOUNDS = """vector = Reshape(turn, flat)  second = Add(vector, one)  third = Add(vector, two)
    start = Slice(bounds, vector, second)  end = Slice(bounds, second, third)  is_empty = Equal(start, end)"""
IS_LAST = "last = Sub(count, one)  is_last = Equal(turn, last)  some = Slice(rows, start, end)\n"
DIVIDED = "total = ReduceSum(some, first)  all = Shape<end = 1>(ids)  left = Sub(all, start)  any = Greater(left, nil)"
POOLS = {
    "sum": "some = Slice(rows, start, end)  @ = ReduceSum(some, first)",
    "max": IS_LAST
    + choice("most", "is_last", "@ = Slice(rows, start, length)", "@ = Identity(some)")
    + "@ = ReduceMax(most, first)",
    "mean": IS_LAST
    + choice(
        "mean",
        "is_last",
        DIVIDED
        + "\n"
        + choice("part", "any", "by = Cast<to = 1>(left)  @ = Div(total, by)", "@ = Identity(total)")
        + "@ = Identity(part)",
        "@ = ReduceMean(some, first)",
    )
    + "@ = Identity(mean)",
}
UNPADDED = f"""start = Gather(bounds, turn)  end = Gather(bounds, next)  has_any = Less(start, end)
    stop, places = Loop("", has_any, start, none) <body = walk (int64 n, bool on, int64 at, int64[] seen)
    => (bool goes_on, int64 after, int64[] more_places) {{
        id = Gather(ids, at)  wraps = Less(id, nil)
        {choice("row_place", "wraps", "@ = Add(id, table_size)", "@ = Identity(id)")}
        is_padding = Equal(row_place, two)  counts = Not(is_padding)
        {choice("more_places", "counts", "it = Reshape(at, flat) @ = Concat<axis=0>(seen, it)", "@ = Identity(seen)")}
        after = Add(at, one)  goes_on = Less(after, end)
    }}>
    found = Size(places)  is_empty = Equal(found, nil)"""
FORMS = {name: (BOUNDS, pool) for name, pool in POOLS.items()} | {
    f"padded {name}": (UNPADDED, f"some = Gather(rows, places)  @ = Reduce{name}(some, first)")
    for name in ("Sum", "Mean", "Max")
}


def bags(form):
    bounds, pool = FORMS[form]
    return f"""<ir_version: 10, opset_import: ["": 18]>
    g (float[6, 3] table, int64[n] ids, int64[b] offsets) => (float[b, 3] y)
    <int64 nil = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 table_size = {{6}}, int64[1] first = {{0}},
     int64[1] flat = {{-1}}, int64[0] none = {{}}, float[1, 3] zeros = {{0, 0, 0}}> {{
        rows = Gather(table, ids)  length = Shape(ids)  bounds = Concat<axis = 0>(offsets, length)
        count = Size(offsets)  starts = Less(nil, count)  empty = SequenceEmpty()
        pooled, turns = Loop("", starts, empty, nil) <body = bag (int64 i, bool go, seq(float[]) old, int64 turn)
        => (bool again, seq(float[]) longer, int64 next) {{
            next = Add(turn, one)  again = Less(next, count)
            {bounds}
            {choice("row", "is_empty", "@ = Identity(zeros)", pool)}
            longer = SequenceInsert(old, row)
        }}>
        y = ConcatFromSequence<axis = 0>(pooled)
    }}"""


def feed(offsets):
    table = rng.standard_normal((6, 3), np.float32)
    table[2, 0] = np.inf
    return {"table": table, "ids": np.int64([1, 2, -4, 0, 5, -1, 2, 3, 3]), "offsets": np.int64(offsets)}


def takes_turns(model, given, tmp_path):
    options = ort_host.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    session = ort_host.InferenceSession(model, options, [NUMPY])
    session.run(None, given)
    with open(session.end_profiling()) as trace:
        return any(event["args"].get("op_name") == "Loop" for event in json.load(trace))


@pytest.mark.parametrize("form", FORMS)
def test_offsets_in_order_take_no_turns(form, tmp_path):
    model = onnx.parser.parse_model(bags(form))
    for given in map(feed, [[0], [0, 1, 3, 3, 8], [2, 4, 9, 9], [9]]):
        [expected] = onnxruntime_session(model).run(None, given)
        for provider in (JIT, NUMPY):
            np.testing.assert_allclose(run(model, given, [provider])[0], expected, rtol=1e-6, atol=1e-6, strict=True)
        assert not takes_turns(model, given, tmp_path)


def outcome(model, given, level):
    try:
        return run(model, given, graph_optimization_level=level)[0]
    except Error as error:
        return type(error)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("offsets", [[4, 2, 6], [-3, 2], [0, 12], []])
def test_other_offsets_give_what_the_loop_gives(form, offsets):
    model, given = onnx.parser.parse_model(bags(form)), feed(offsets)
    np.testing.assert_equal(outcome(model, given, 99), outcome(model, given, 0))


@pytest.mark.parametrize(
    ("form", "old", "new"),
    [
        ("sum", "Equal(start, end)", "Equal(start, second)"),
        ("sum", "ReduceSum(some", "ReduceProd(some"),
        ("sum", "empty, nil)", "empty, one)"),
        ("sum", "Less(next, count)", "Less(next, two)"),
        ("max", "Slice(rows, start, length)", "Slice(rows, start, flat)"),
        ("mean", "Shape<end = 1>(ids)", "Shape<end = 1>(table)"),
        ("mean", "Sub(count, one)", "Sub(count, two)"),
        ("padded Sum", "Not(is_padding)", "Identity(is_padding)"),
    ],
)
def test_a_loop_that_does_something_else_still_runs(form, old, new, tmp_path):
    model, given = onnx.parser.parse_model(bags(form).replace(old, new)), feed([0, 1, 3, 5])
    assert takes_turns(model, given, tmp_path)
    np.testing.assert_allclose(outcome(model, given, 99), outcome(model, given, 0))


def test_onnxruntime_runs_the_rewritten_model(tmp_path):
    model, given = onnx.parser.parse_model(bags("padded Mean")), feed([0, 1, 3, 8])
    [expected] = run(model, given, optimized_model_filepath=str(tmp_path / "saved.onnx"))
    np.testing.assert_allclose(onnxruntime_session(tmp_path / "saved.onnx").run(None, given)[0], expected, rtol=1e-6)
