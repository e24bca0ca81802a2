"""Models that are saved with their compiled code."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ort_host
from graphs import make_model, node
from ort_host.cli import main
from ort_host.errors import Fail, InvalidArgument, InvalidProtobuf
from ort_host.session.saved import keys
from ort_host.session.saved.compiled_file import CompiledFile
from saving import CALLS, PACKER, SIDE, X, assert_right, in_new_process, install_packer, layer

VERSION_1 = Path(__file__).parents[1] / "stored" / "compiled-version-1.bin"


def options(**config):
    made = ort_host.SessionOptions()
    made.add_provider(PACKER, {})
    for key, value in config.items():
        made.add_session_config_entry(key, value)
    return made


def trusting():
    return options(**{"ort_host.trust_compiled": "1"})


@pytest.fixture
def model(tmp_path, monkeypatch):
    install_packer(monkeypatch)
    (tmp_path / "source").mkdir()
    onnx.save(layer(), tmp_path / "source" / "model.onnx", save_as_external_data=True)
    return tmp_path / "source" / "model.onnx"


@pytest.fixture
def compiled(model, tmp_path):
    """Moved away from its model, which is gone."""
    ort_host.ModelCompiler(options(), model, example_inputs=[X]).compile_to_file()
    moved = model.with_name("model_ctx.onnx").rename(tmp_path / "moved.onnx")
    shutil.rmtree(model.parent)
    CALLS.clear()
    return moved


@pytest.fixture
def no_unpickling(monkeypatch):
    monkeypatch.setattr(CompiledFile, "saved", lambda _: pytest.fail("the saved session was read"))


@pytest.mark.parametrize("form", [str, Path.read_bytes])
def test_a_trusted_file_compiles_nothing(compiled, form, caplog):
    assert_right(ort_host.InferenceSession(form(compiled), trusting()))
    assert CALLS == {"load": 1} and not caplog.text


def test_an_untrusted_file_is_just_its_model_with_one_hint(compiled, no_unpickling, caplog):
    assert_right(ort_host.InferenceSession(compiled, options()))
    assert CALLS["compile"] == 1 and len(caplog.records) == 1 and "ORT_HOST_TRUST_COMPILED=1" in caplog.text


def test_the_config_entry_wins_over_the_variable(compiled, no_unpickling, monkeypatch):
    monkeypatch.setenv("ORT_HOST_TRUST_COMPILED", "1")
    assert_right(ort_host.InferenceSession(compiled, options(**{"ort_host.trust_compiled": "0"})))


@pytest.mark.parametrize("fact", ["processor", "package_digest"])
def test_a_file_from_another_processor_or_release_compiles_again(compiled, no_unpickling, monkeypatch, caplog, fact):
    monkeypatch.setattr(keys, fact, lambda *_: "another")
    assert_right(ort_host.InferenceSession(compiled, trusting()))
    assert CALLS["compile"] == 1 and len(caplog.records) == 1 and "Compile the model again" in caplog.text


@pytest.mark.parametrize("trust", ["0", "1"])
def test_a_file_of_version_1_opens_for_good(trust, monkeypatch):
    monkeypatch.setenv("ORT_HOST_TRUST_COMPILED", trust)
    [y] = ort_host.InferenceSession(VERSION_1).run(None, {"x": np.array([[1, -2]], np.float32)})
    assert y.tolist() == [[-6, -7, -8]]


def test_a_later_version_asks_for_an_upgrade():
    data = VERSION_1.read_bytes()
    with pytest.raises(Fail, match=r"version 2\. Upgrade"):
        ort_host.InferenceSession(data[:8] + b"\x02" + data[9:])


def flip(path, section):
    data = bytearray(path.read_bytes())
    data[getattr(CompiledFile(str(path)), section).offset + 5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("section", ["_weights", "_record"])
def test_damage_to_what_was_saved_costs_only_time(compiled, section, caplog):
    flip(compiled, section)
    assert_right(ort_host.InferenceSession(compiled, trusting()))
    assert not CALLS["load"] and "damaged" in caplog.text


def test_damage_to_the_model_or_the_table_is_an_error(compiled):
    whole = compiled.read_bytes()
    flip(compiled, "_model")
    wrong_table = whole.replace(b'"offset": 32', b'"offset": []')
    for source in (compiled, whole[:10], whole[:1000], whole[:-1], wrong_table, whole[:16] + b"\xff" * 16 + whole[32:]):
        with pytest.raises(InvalidProtobuf, match="damaged or truncated"):
            ort_host.InferenceSession(source, options())


def test_compiling_over_a_file_leaves_its_sessions_alone(compiled):
    session = ort_host.InferenceSession(compiled, trusting())
    assert_right(pickle.loads(pickle.dumps(session)))
    ort_host.ModelCompiler(options(), layer(1), example_inputs=[X]).compile_to_file(compiled)
    assert_right(session)
    assert_right(ort_host.InferenceSession(compiled, trusting()), seed=1)


def test_a_compiled_file_can_be_compiled_again(compiled):
    again = ort_host.ModelCompiler(options(), compiled, example_inputs=[X]).compile_to_bytes()
    assert_right(ort_host.InferenceSession(again, options()))


def named_rows():
    model = layer()
    rows, columns = model.graph.input[0].type.tensor_type.shape.dim
    rows.dim_param, columns.dim_value = "batch", SIDE
    return model


def test_the_config_entries_compile_for_the_usual_sizes(model, tmp_path):
    config = {"ep.context_enable": "1", "ep.context_file_path": str(tmp_path / "out"), "ep.context_embed_mode": "0"}
    assert_right(ort_host.InferenceSession(named_rows(), options(**config)))
    CALLS.clear()
    session = ort_host.InferenceSession(tmp_path / "out", trusting())
    assert_right(session), assert_right(session, x=X["x"][:1])
    assert CALLS == {"load": 1}


def test_a_model_that_refuses_made_up_inputs_is_still_written(model, caplog):
    ort_host.ModelCompiler(options(), model).compile_to_file()
    assert "Give example inputs" in caplog.text
    assert_right(ort_host.InferenceSession(model.with_name("model_ctx.onnx"), trusting()))


def test_what_cannot_be_written_is_refused_and_leaves_nothing(model, tmp_path):
    with_operator = options()
    with_operator.add_custom_operator("Twice", lambda x: x + x, domain="test")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InvalidArgument, match="custom operators"):
        ort_host.ModelCompiler(with_operator, model).compile_to_file()
    with pytest.raises(InvalidArgument, match="would replace the model"):
        ort_host.ModelCompiler(options(), model).compile_to_file(model)
    with pytest.raises(InvalidArgument, match="has no path"):
        ort_host.ModelCompiler(options(), make_model([node("Neg", ["x"], ["y"])], X)).compile_to_file()
    with pytest.raises(Fail, match="cannot write"):
        ort_host.ModelCompiler(options(), model).compile_to_file(tmp_path / "missing" / "out")
    assert sorted(tmp_path.rglob("*")) == before


def test_the_command_makes_a_file_that_starts_with_an_empty_cache_and_without_llvm(tmp_path):
    onnx.save(named_rows(), tmp_path / "model.onnx")
    arguments = ["compile", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out.onnx")]
    subprocess.run([sys.executable, "-m", "ort_host", *arguments], check=True, timeout=120)
    empty = tmp_path / "empty"
    assert in_new_process(tmp_path / "out.onnx", ORT_HOST_TRUST_COMPILED="1", ORT_HOST_CACHE_DIR=str(empty)) == []
    assert "--overwrite" in CliRunner().invoke(main, arguments).output
