"""Loops that pool a slice of rows in each turn."""

import numpy as np
import onnx.parser
import pytest

import ort_host
from graphs import NUMPY
from jit import assert_same, check, jit_session, lowered_steps
from ort_host.errors import InvalidArgument

rng = np.random.default_rng(0)
WEIGHED = "some = Slice(weights, from, to, first)  column = Unsqueeze(some, second)  rows = Mul(found, column)"


def bags(pool="ReduceSum<keepdims = 0>(rows, first)", rows="rows = Identity(found)", step=""):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
    g (float[v, d] table, int64[n] ids, int64[b] starts, int64[b] ends, float[n] weights) => (float[] y)
    <int64[1] first = {{0}}, int64[1] second = {{1}}, int64[1] two = {{2}}> {{
        count = Size(starts)
        y = Loop(count, "") <body = bag (int64 turn, bool go) => (bool on, float[] pooled) {{
            on = Identity(go)
            start = Gather(starts, turn)  from = Unsqueeze(start, first)
            end = Gather(ends, turn)  to = Unsqueeze(end, first)
            chosen = Slice(ids, from, to, first{step})
            found = Gather(table, chosen)
            {rows}
            pooled = {pool}
        }}>
    }}""")


def feed(starts, ends, columns=21):
    table = rng.standard_normal((30, columns), np.float32)
    ids, weights = rng.integers(-30, 30, 20), rng.standard_normal(20, np.float32)
    return {"table": table, "ids": ids, "starts": np.int64(starts), "ends": np.int64(ends), "weights": weights}


ODD_BOUNDS = [0, 3, 3, 9, -4, -99, 2**62], [3, 3, 12, 2, -1, 5, 2**63 - 1]


@pytest.mark.parametrize("rows", ["rows = Identity(found)", WEIGHED])
@pytest.mark.parametrize("pool", ["ReduceSum<keepdims = 0>", "ReduceMean<keepdims = 0>", "ReduceMax"])
def test_one_variant_pools_bags_with_any_bounds(pool, rows):
    with lowered_steps() as programs:
        check(bags(f"{pool}(rows, first)", rows), feed(*ODD_BOUNDS), feed([2], [7], 64), feed([0, 8], [8, 20], 3))
    assert len(programs) == 1


def test_only_an_index_in_a_bag_can_be_out_of_bounds():
    session, given = jit_session(bags()), feed([0, 8], [4, 20])
    [expected] = session.run(None, given)
    given["ids"][5] = 30
    assert_same(session.run(None, given)[0], expected)
    given["ids"][8] = 30
    with pytest.raises(InvalidArgument, match="index 30 is out of bounds"):
        session.run(None, given)


@pytest.mark.parametrize(
    "model",
    [
        bags(step=", two"),
        bags("ReduceSum<keepdims = 0>(rows, second)"),
        bags(rows="rows = Mul(found, found)"),
        bags(rows=WEIGHED.replace("from, to", "first, second")),
    ],
)
def test_a_loop_that_only_looks_alike_is_still_right(model):
    given, model = feed([0, 5], [5, 10]), model.SerializeToString()
    assert_same(*(ort_host.InferenceSession(model, providers=each).run(None, given)[0] for each in (None, [NUMPY])))
