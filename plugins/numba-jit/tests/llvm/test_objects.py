"""Whatever state the kernel cache is in, a session's answer is right. No text of a model gets into code."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ort_host
import serving
from graphs import JIT, make_model, node, operators_on
from ort_host_numba_jit.llvm import codegen, objects
from ort_host_numba_jit.llvm.function import Function
from systems import full_disk, let_others_write, needs_limits

SERVE = "import serving; serving.check(serving.open_mixed())"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_HOST_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(serving.__file__).parent))
    return tmp_path / "numba-jit"


@pytest.fixture
def serve(cache, monkeypatch, caplog):
    """Checks a session's answer as a new process would, and returns how many kernels that compiled."""
    compiled, job = [], codegen.Job
    monkeypatch.setattr(codegen, "Job", lambda *given: compiled.append(given) or job(*given))

    def serve():
        compiled.clear()
        monkeypatch.setattr(objects, "_recent", {})
        serving.check(serving.open_mixed())
        assert not caplog.records
        return len(compiled)

    return serve


@pytest.mark.parametrize(
    "damage", [lambda code: code[: len(code) // 2], lambda code: code[:-99] + bytes(99), lambda code: b""]
)
def test_damaged_entries_are_compiled_again_and_repaired(serve, cache, damage):
    kernels = serve()
    for entry in cache.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert kernels > 0 and [serve(), serve()] == [kernels, 0]


def test_entries_of_another_version_and_in_a_shared_folder_are_not_used(serve, cache, monkeypatch):
    kernels = serve()
    monkeypatch.setattr(objects, "_VERSION", "another")
    assert [serve(), serve()] == [kernels, 0]
    let_others_write(cache)
    assert serve() == kernels > 0


def test_a_read_only_cache_only_costs_time(serve, monkeypatch):
    def refuse(*arguments, **keywords):
        raise PermissionError  # File modes would not stop the superuser.

    monkeypatch.setattr("tempfile.mkstemp", refuse)
    assert serve() == serve() > 0


@needs_limits
def test_a_full_disk_only_costs_time(serve, cache):
    with full_disk():
        counts = [serve(), serve()]
    assert counts[0] == counts[1] > 0 and not list(cache.glob("*"))


def test_processes_that_write_at_once_or_are_killed_leave_a_working_cache(serve, cache):
    dying = f"import os; os.replace = lambda *_: os._exit(9); {SERVE}"
    assert subprocess.run([sys.executable, "-c", dying], timeout=300).returncode == 9
    assert list(cache.glob("unfinished-*"))
    writers = [subprocess.Popen([sys.executable, "-c", SERVE]) for _ in range(3)]
    assert [writer.wait(300) for writer in writers] == [0, 0, 0]
    assert serve() == 0


def test_names_and_text_attributes_reach_neither_code_nor_cache_keys(cache, monkeypatch):
    def name(number):
        return f"MARK{number}\"'\n; @x %y {{}} ../é"

    texts, module = [], Function.module
    monkeypatch.setattr(objects, "_recent", {})
    monkeypatch.setattr(Function, "module", lambda self: texts.append(module(self)) or texts[-1])
    x, w, i, a, b, c, d, e, y = map(name, range(9))
    feeds = {x: np.ones((1, 4, 6, 6), np.float32), i: np.array([2, 0])}
    nodes = [
        node("Conv", [x, w], [a], auto_pad="SAME_UPPER"),
        node("Gather", [a, i], [b], axis=1),
        node("Shape", [b], [c]),
        node("Softmax", [b], [d]),
        node("MatMul", [d, d], [e]),
        node("Reshape", [e, c], [y]),
    ]
    model = make_model(nodes, feeds, constants={w: np.zeros((4, 4, 3, 3), np.float32)}, dynamic=True)
    model.graph.name = model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = name("free")
    for number, found in enumerate(model.graph.node):
        found.name = found.doc_string = name(f"node{number}")
    session = ort_host.InferenceSession(model)
    np.testing.assert_allclose(session.run(None, feeds)[0], np.full((1, 2, 6, 6), 1 / 6), rtol=1e-5)
    assert len(operators_on(session, JIT)) == len(nodes)
    assert any("define " in text for text in texts)
    assert not [text for text in (*texts, *objects._recent, *os.listdir(cache)) if "MARK" in text or "SAME_" in text]


@pytest.mark.parametrize(
    ("operator", "attribute", "inputs"),
    [("Gelu", "approximate", ["x"]), ("Pad", "mode", ["x", "pads"]), ("Conv", "auto_pad", ["x", "w"])],
)
def test_an_unknown_text_attribute_is_an_error_and_compiles_nothing(monkeypatch, operator, attribute, inputs):
    monkeypatch.setattr(objects, "_recent", {})
    feeds = {"x": np.ones((1, 1, 4, 4), np.float32)}
    constants = {"pads": np.ones(8, np.int64), "w": np.ones((1, 1, 3, 3), np.float32)}
    model = make_model([node(operator, inputs, ["y"], **{attribute: "MARK"})], feeds, constants=constants)
    with pytest.raises(ort_host.errors.Error, match="MARK"):
        ort_host.InferenceSession(model).run(None, feeds)
    assert not objects._recent
