"""Sessions that start from what an earlier one left in the cache."""

import importlib.util
import json
import os
import pickle
import shutil
import threading
import zipfile
import zipimport
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import ort_host
from graphs import CPU, JIT, NUMPY, TESTING, make_model, node
from ort_host import onnx_io
from ort_host._process import digests, packages
from ort_host._process.cache import DiskCache
from ort_host.errors import Fail, InvalidArgument, NoSuchFile
from ort_host.session.saved import keys
from saving import CALLS, PACKER, SIDE, Packer, X, assert_right, in_new_process, install_packer, layer, weights


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_HOST_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ORT_HOST_SESSION_CACHE_SIZE")
    install_packer(monkeypatch)
    load = onnx_io.load
    monkeypatch.setattr(onnx_io, "load", lambda *arguments: CALLS.update(["parse"]) or load(*arguments))
    return tmp_path / "cache" / "sessions"


@pytest.fixture
def path(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def start(model, providers=(PACKER,), options=None):
    CALLS.clear()
    return ort_host.InferenceSession(model, options, providers)


def is_warm(model, providers=(PACKER,), options=None, seed=0):
    with start(model, providers, options) as session:
        assert_right(session, seed)
    return not CALLS["parse"]


def files(cache):
    return sorted(cache.glob("*"), key=lambda file: file.stat().st_size)


def test_a_second_session_loads_what_the_first_compiled(path):
    assert not is_warm(path)
    assert is_warm(path) and CALLS == {"load": 1}


def test_a_second_process_imports_neither_onnx_nor_llvm_nor_pathlib(path):
    assert in_new_process(path) == ["llvmlite", "onnx"]
    assert in_new_process(path, "assert not {'pathlib', 'numpy.typing'} & (sys.modules.keys() - {*before})") == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_before_the_save_runs_and_closes(path):
    ending = (
        f"if not os.fork():\n    session.run(None, {{'x': np.ones((2, {SIDE}), np.float32)}})\n"
        "    session.close()\n    os._exit(0)\nassert os.wait()[1] == 0"
    )
    in_new_process(path, ending, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert in_new_process(path) == []


def test_the_contents_count_and_not_the_path_or_the_form(path, tmp_path):
    assert not is_warm(path)
    assert is_warm(shutil.copy(path, tmp_path / "moved.onnx")) and is_warm(path.read_bytes()) and is_warm(layer())


def test_a_dropped_session_is_saved_and_one_that_never_ran_is_not(path, cache):
    start(path).close()
    assert not files(cache)
    assert_right(start(path))
    assert is_warm(path)


def test_a_live_session_is_saved_in_the_background_after_its_run(path, monkeypatch):
    savers, save = [], Packer.save_compiled
    monkeypatch.setattr(
        Packer, "save_compiled", lambda self, info: savers.append(threading.get_ident()) or save(self, info)
    )
    session = start(path)
    assert_right(session)
    for thread in threading.enumerate():
        if thread.name == "ort-host-save":
            thread.join()
    assert is_warm(path) and savers and threading.get_ident() not in savers


def test_a_provider_without_the_hooks_compiles_its_saved_graph(path):
    providers = [PACKER, (TESTING, {"ops": "Abs", "device_id": 0})]
    assert not is_warm(path, providers)
    assert is_warm(path, providers) and CALLS == {"load": 1}


def test_a_partition_that_is_not_loaded_is_compiled_from_its_graph_or_else_from_the_model(path):
    for keeps in (True, False):
        providers = [(PACKER, {"forgets": True, "keeps": keeps})]
        assert not is_warm(path, providers)
        assert is_warm(path, providers) == keeps and CALLS["compile"] == 1


def test_a_new_variant_is_saved_without_the_weights(path, cache):
    is_warm(path)
    largest, before = files(cache)[-1], files(cache)[-1].stat().st_ino
    for rows in range(3, 16):
        for compiled in (1, 0):
            with start(path) as session:
                assert_right(session, x=np.ones((rows, SIDE), np.float32))
            assert (CALLS["parse"], CALLS["variant"]) == (0, compiled)
    assert largest.stat().st_ino == before and DiskCache("sessions").size() < 1.2 * weights().nbytes


def test_numba_jit_compiles_for_other_calls_from_the_saved_graph(tmp_path):
    model = layer()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert not is_warm(model, [JIT])
    with start(model, [JIT]) as session:
        for shape in [(2, SIDE), (SIDE,), (2, 70, SIDE)]:
            assert_right(session, x=np.ones(shape, np.float32))
    assert is_warm(model, [JIT])


@pytest.mark.parametrize("is_external", [False, True])
def test_other_weights_under_the_same_name_size_and_date_are_noticed(path, is_external):
    data = path.with_name("data")

    def write(seed):
        data.unlink(missing_ok=True)
        onnx.save(layer(seed), path, save_as_external_data=is_external, location=data.name)
        for file in path.parent.glob("[md]*"):
            os.utime(file, (1e9, 1e9))

    for seed, expected in [(0, False), (0, True), (1, False), (1, True), (0, True)]:
        write(seed)
        assert is_warm(path, seed=seed) == expected
    if is_external:
        data.unlink()
        with pytest.raises(NoSuchFile):
            start(path)


def test_every_piece_of_a_file_is_hashed_whatever_the_number_of_threads(tmp_path, monkeypatch):
    data, found = bytearray(9 * digests.PIECE + 5), set()
    for position in (0, 4 * digests.PIECE, len(data) - 1):
        data[position] = 1
        (tmp_path / "file").write_bytes(data)
        for threads in (1, 2):
            monkeypatch.setattr(digests, "default_thread_count", lambda threads=threads: threads)
            assert digests.file_digest(tmp_path / "file") == digests.digest(data)
        found.add(digests.digest(data))
    assert len(found) == 3


def test_other_options_and_providers_have_other_entries(path):
    configured, sized = ort_host.SessionOptions(), ort_host.SessionOptions()
    configured.add_session_config_entry("any", "thing")
    sized.add_free_dimension_override_by_name("batch", 2)
    plain = [ort_host.SessionOptions(graph_optimization_level=0), ort_host.SessionOptions(intra_op_num_threads=1)]
    assert not any(is_warm(path, options=options) for options in [None, configured, sized, *plain])
    assert not any(is_warm(path, providers) for providers in [[NUMPY], [(PACKER, {"keeps": 1})], [PACKER, TESTING]])


@pytest.mark.parametrize("fact", ["processor", "package_digest", "required_versions"])
def test_another_processor_or_release_has_another_entry(path, monkeypatch, fact):
    is_warm(path)
    monkeypatch.setattr(keys, fact, lambda *_: "another")
    assert not is_warm(path)


def test_an_edit_to_a_plugin_changes_its_key(tmp_path, monkeypatch):
    monkeypatch.setattr(packages, "_IMPORTED_AT", float("inf"))
    monkeypatch.setitem(packages.sys.modules, "acme", SimpleNamespace(__path__=[str(tmp_path)]))
    found = []
    for text in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "kernels.py").write_text(text)
        found.append(packages.package_digest.__wrapped__("acme"))
    monkeypatch.setattr(packages, "_IMPORTED_AT", 0)
    assert found[0] == found[2] != found[1] and packages.package_digest.__wrapped__("acme") not in found


def test_an_edit_to_a_zipped_plugin_changes_its_key(tmp_path, monkeypatch):
    found = set()
    for number, text in enumerate(("a = 1", "a = 2")):
        with zipfile.ZipFile(tmp_path / f"{number}.zip", "w") as archive:
            archive.writestr(zipfile.ZipInfo("acme/__init__.py"), text)
        spec = zipimport.zipimporter(archive.filename).find_spec("acme")
        monkeypatch.setitem(packages.sys.modules, "acme", importlib.util.module_from_spec(spec))
        found.add(packages.package_digest.__wrapped__("acme"))
    assert len(found) == 2


@pytest.mark.parametrize("which", [0, -1])
@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda _: b"", lambda data: data[:99] + b"?!" + data[101:]])
def test_a_damaged_entry_is_a_miss_and_is_replaced(path, cache, which, damage):
    is_warm(path)
    file = files(cache)[which]
    file.write_bytes(damage(file.read_bytes()))
    assert not is_warm(path)
    assert is_warm(path)


def test_a_live_session_outlives_its_entry_and_its_model_file(path, cache):
    is_warm(path)
    with start(path) as session:
        model = path.read_bytes()
        path.write_bytes(b"")
        DiskCache("sessions").clear()
        assert_right(session)
        assert_right(session, x=np.ones((5, SIDE), np.float32))
    assert is_warm(model)


def test_the_least_recently_used_are_evicted_even_under_a_live_session(cache, monkeypatch):
    monkeypatch.setenv("ORT_HOST_SESSION_CACHE_SIZE", "1M")
    is_warm(layer())
    with start(layer()) as session:
        for seed in range(1, 6):
            is_warm(layer(seed), seed=seed)
            assert DiskCache("sessions").size() <= 1 << 20
        assert_right(session)
    assert is_warm(layer(5), seed=5) and not is_warm(layer())


@pytest.mark.parametrize("size", ["0", "100K"])
def test_a_cache_that_is_off_or_too_small_stays_empty(path, cache, monkeypatch, size):
    monkeypatch.setenv("ORT_HOST_SESSION_CACHE_SIZE", size)
    assert not is_warm(path) and not files(cache)


def test_a_size_that_is_none_is_refused(path, monkeypatch):
    monkeypatch.setenv("ORT_HOST_SESSION_CACHE_SIZE", "large")
    with pytest.raises(InvalidArgument, match="such as 500M"):
        start(path)


def test_a_nearly_full_disk_is_left_alone(path, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=weights().nbytes * 3 // 2))
    assert not is_warm(path) and not files(cache)


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_a_folder_that_others_can_write_is_not_used(path, cache):
    is_warm(path)
    cache.chmod(0o777)
    assert not is_warm(path)


def test_a_cache_that_cannot_be_made_costs_nothing_but_time(path, monkeypatch, caplog):
    monkeypatch.setenv("ORT_HOST_CACHE_DIR", str(path / "cache"))
    assert not is_warm(path) and not caplog.text


def test_many_writers_leave_one_good_entry(path, cache):
    sessions = [start(path) for _ in range(4)]
    for session in sessions:
        assert_right(session)
    closers = [threading.Thread(target=session.close) for session in sessions]
    for action in (threading.Thread.start, threading.Thread.join):
        for closer in closers:
            action(closer)
    assert is_warm(path) and len(files(cache)) == 2


def test_what_no_key_can_stand_for_is_not_saved(path, cache):
    with_tool, with_operator = ort_host.SessionOptions(), ort_host.SessionOptions()
    with_tool.add_tool(object())
    with_operator.add_custom_operator("Twice", lambda x: x + x, domain="test")
    is_warm(path, options=with_tool), is_warm(path, options=with_operator)
    is_warm(path, [Packer()]), is_warm(path, [(PACKER, {"handle": object()})])
    assert not files(cache)


def test_a_tiny_model_is_not_saved_by_a_process_that_has_onnx(cache):
    start(make_model([node("Neg", ["x"], ["y"])], X)).run(None, X)
    assert not files(cache)


def test_a_provider_that_fails_to_save_costs_one_warning(path, monkeypatch, caplog):
    monkeypatch.setattr(Packer, "save_compiled", lambda self: 1 / 0)
    assert not is_warm(path)
    assert len(caplog.records) == 1 and "'save_compiled' raised ZeroDivisionError" in caplog.text


def test_a_failed_compile_is_reported_by_every_session(path, caplog):
    for _ in range(2):
        assert not is_warm(path, [(TESTING, {"ops": "Abs", "fail": "compile"})])
    assert caplog.text.count("The next provider takes it") == 2


def test_a_warm_session_says_and_does_what_a_cold_one_does(tmp_path):
    def branch(operator):
        return helper.make_graph([node(operator, ["g"], ["b"])], "", [], [helper.make_empty_tensor_value_info("b")])

    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Gelu", ["a"], ["g"], domain="com.microsoft"),
        node("If", ["flag"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")),
        node("Add", ["brain", "brains"], ["z"]),
    ]
    brains = np.arange(600).astype(ml_dtypes.bfloat16)
    constants = {"w": weights(), "flag": np.array(True), "words": np.array(["a", "b"], object), "brains": brains}
    feeds = {**X, "brain": brains}
    model = make_model(nodes, {**feeds, "flag": constants["flag"]}, ["y", "z", "words"], constants)
    helper.set_model_props(model, {"author": "me"})
    options = ort_host.SessionOptions(enable_profiling=True, profile_file_prefix=tmp_path / "profile")

    def observe():
        with start(model, options=options) as session:
            results = [*session.run(None, feeds), *session.run(None, {**feeds, "flag": np.array(False)})]
            assert all(result.flags.writeable for result in results)
            spans = [event["name"] for event in json.loads(Path(session.end_profiling()).read_text())]
            signature = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
            assigned = session.get_provider_graph_assignment_info()
            return [result.tolist() for result in results], spans, signature, session.get_modelmeta(), assigned

    assert observe() == observe() and not CALLS["parse"]


def test_a_warm_session_pickles_and_changes_providers(path):
    onnx.save(layer(), path, save_as_external_data=True)
    state = pickle.dumps(start(path))
    is_warm(path)
    session = start(path)
    assert pickle.dumps(session) == state
    assert_right(pickle.loads(state))
    session.set_providers([NUMPY])
    assert_right(session)


def test_options_have_their_effects_whatever_is_saved(path, tmp_path):
    options = ort_host.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    is_warm(path), is_warm(path, [PACKER, CPU], options)
    with pytest.raises(Fail, match="only CPUExecutionProvider took"):
        start(path, options=options)
    start(path, options=ort_host.SessionOptions(optimized_model_filepath=tmp_path / "optimized.onnx"))
    assert (tmp_path / "optimized.onnx").exists()


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_checked_weights_are_mapped_shared_and_not_resident(path, cache):
    is_warm(path)
    with start(path):
        mapping = Path("/proc/self/smaps").read_text().split(str(files(cache)[-1]))
    assert "r--s" in mapping[0].splitlines()[-1] and mapping[1].split("Rss:")[1].split()[0] == "0"
