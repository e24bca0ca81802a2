"""The predictor and `ort-host batch`, without a cluster."""

import importlib

import numpy as np
import pytest
from onnx import TensorProto, helper

from commands import ask, call, refusal, saved
from graphs import CPU, make_model, node

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
Predictor = importlib.import_module("ort_host.ray").Predictor


def doubler(*shape):
    model = make_model([node("Add", ["x", "x"], ["y"])], {})
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    return model


def predict(model, table, **arguments):
    return Predictor(model, providers=[CPU], **arguments)(pa.table(table)).to_pydict()


@pytest.fixture
def batch(tmp_path):
    """The arguments for three files of ten rows."""
    (tmp_path / "rows").mkdir()
    for number, ids in enumerate(np.arange(30).reshape(3, 10).tolist()):
        pq.write_table(pa.table({"id": ids, "x": [[row, 0.5] for row in ids]}), tmp_path / f"rows/{number}.parquet")
    (tmp_path / "rows/_SUCCESS").touch()
    return ["batch", saved(doubler("n", 2), tmp_path), tmp_path / "rows", tmp_path / "out.parquet", "-p", "cpu"]


@pytest.mark.parametrize(
    "column",
    [
        [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        [[1.0, 2, 3, 4], [5, 6, 7, 8]],
        pa.array([[0] * 4, [1, 2, 3, 4], [5, 6, 7, 8]], pa.list_(pa.int8(), 4))[1:],
        pa.chunked_array([[[1, 2, 3, 4]], [[5, 6, 7, 8]]], pa.large_list(pa.float64())),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(1, 9).reshape(2, 2, 2)),
    ],
)
def test_nested_flat_and_tensor_columns_feed_a_tensor(column):
    assert predict(doubler("n", 2, 2), {"x": column}) == {"y": [[[2, 4], [6, 8]], [[10, 12], [14, 16]]]}


def test_several_columns_feed_one_input_and_the_others_are_kept():
    columns = {"name": ["p", "q"], "a": [1, 2], "b": [0.5, 1.5]}
    assert predict(doubler("n", 2), columns, columns={"x": ["b", "a"]}) == {"name": ["p", "q"], "y": [[1, 2], [3, 4]]}
    assert predict(doubler("n", 1), columns, columns={"x": "a"}, keep=["a"]) == {"a": [1, 2], "y": [[2], [4]]}


def test_rows_of_different_lengths_are_not_padded_and_keep_their_order():
    model = doubler("n", "length")
    model.graph.node.append(node("ReduceMean", ["x", "axes"], ["mean"], keepdims=0))
    model.graph.initializer.append(helper.make_tensor("axes", TensorProto.INT64, [1], [1]))
    model.graph.output.append(helper.make_empty_tensor_value_info("mean"))
    rows = [[1, 3], [5], [7, 9], [2, 2, 2]]
    assert predict(model, {"x": rows}) == {"y": [[2, 6], [10], [14, 18], [4, 4, 4]], "mean": [2, 5, 8, 2]}
    results = Predictor(model, providers=[CPU])({"x": np.fromiter(map(np.array, rows), object)})
    np.testing.assert_array_equal(results["mean"], np.float32([2, 5, 8, 2]), strict=True)
    assert [row.tolist() for row in results["y"]] == [[2, 6], [10], [14, 18], [4, 4, 4]]


def test_a_model_for_one_row_runs_row_by_row():
    assert predict(doubler(1, 2), {"x": [[1, 2], [3, 4]]}) == {"y": [[2, 4], [6, 8]]}


def test_text_goes_in_and_labels_and_maps_come_out():
    nodes = [
        node("LabelEncoder", ["word"], ["code"], domain="ai.onnx.ml", keys_strings=["a", "b"], values_floats=[1.0, 2]),
        node("ZipMap", ["code"], ["scores"], domain="ai.onnx.ml", classlabels_strings=["only"]),
        node("Identity", ["word"], ["same"]),
    ]
    model = make_model(nodes, {}, ["scores", "same"])
    model.graph.input.append(helper.make_tensor_value_info("word", TensorProto.STRING, [None, 1]))
    results = predict(model, {"word": pa.array(["b", "a"]).dictionary_encode()})
    assert results == {"scores": [[("only", 2)], [("only", 1)]], "same": [["b"], ["a"]]}


def test_batch_writes_every_row_in_order(batch, tmp_path):
    assert ask(*batch, "--batch-size", "4")["rows"] == 30
    results = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert results == {"id": list(range(30)), "y": [[2 * row, 1] for row in range(30)]}


def test_batch_gives_every_row_the_same_constant_and_refuses_an_output_that_is_not_by_row(batch, tmp_path):
    feeds = {"x": np.zeros((1, 2), np.float32), "gain": np.array(0, np.float32)}
    nodes = [node("Mul", ["x", "gain"], ["y"]), node("ReduceSum", ["x"], ["total"])]
    saved(make_model(nodes, feeds, ["y", "total"], dynamic=True), tmp_path)
    assert "output 'total' has the shape [1, 1] for 10 rows" in refusal(*batch, "-i", "gain=10")
    call(*batch, "-i", "gain=10", "-o", "y")
    assert pq.read_table(tmp_path / "out.parquet")["y"][3].as_py() == [30, 5]


@pytest.mark.parametrize(
    ("last_file", "message"),
    [
        ({"id": [1], "x": [[1.0, None]]}, "rows 0 to 0: column 'x' cannot feed input 'x': it has a null"),
        ({"id": [1], "x": [["a", "b"]]}, "it holds text, but the model takes float"),
        ({"id": [1], "x": [[1, 2, 3]]}, "has the shape [1, 3]"),
        ({"id": [1], "z": [[1, 2]]}, "there is no column 'x'"),
        ({"id": [1], "x": [[1, 2]], "y": [0]}, "'y' names both a column and an output"),
        ({"id": [1], "x": [[1, 2]], "extra": [0]}, "other columns"),
        ({"id": ["one"], "x": [[1, 2]]}, "other columns"),
        (None, "as Parquet"),
    ],
)
def test_a_failure_names_the_file_and_leaves_the_old_output_as_it_was(batch, tmp_path, last_file, message):
    if last_file:
        pq.write_table(pa.table(last_file), tmp_path / "rows/9.parquet")
    else:
        (tmp_path / "rows/9.parquet").write_text("id,x\n")
    (tmp_path / "out.parquet").write_text("old")
    printed = refusal(*batch, "--overwrite")
    assert "9.parquet" in printed
    assert message in printed
    assert (tmp_path / "out.parquet").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"rows", "model.onnx", "out.parquet"}


def test_batch_replaces_only_an_earlier_result_and_only_when_asked(batch, tmp_path):
    target = tmp_path / "out.parquet"
    target.mkdir()
    (target / "part.parquet").touch()
    assert "--overwrite" in refusal(*batch)
    (target / "thesis.txt").touch()
    assert "holds other things" in refusal(*batch, "--overwrite")
    assert "overlaps the input" in refusal(*batch[:3], tmp_path / "rows", "--overwrite")
    (target / "thesis.txt").unlink()
    call(*batch, "--overwrite")
    assert pq.read_metadata(target).num_rows == 30
