"""What a caller's signal handler raises reaches the caller, and a fallback shows in the assignment info."""

import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ort_host
from graphs import CPU, NUMPY, make_model, node
from hosting import FEEDS, Claimer, assert_runs_as_on_cpu, chain, declined, layout, open_session
from ort_host import sdk
from ort_host._process import cache, threads
from ort_host.engine.providers import discovery
from ort_host.engine.providers.distributions import EntryPoint
from ort_host.session.model import origin


class Expired(ValueError):
    pass


def expire(*_):
    raise Expired


def expire_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Expired


def expire_without_arguments(number, frame):
    del number, frame
    raise Expired


@pytest.fixture(params=[expire, expire_once, expire_without_arguments, partial(expire, "wrapped")])
def interrupt(request):
    previous = signal.signal(signal.SIGTERM, request.param)
    yield lambda *_: signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, previous)


def test_only_the_callers_exceptions_are_interruptions():
    wrapper = sdk.Fail()
    wrapper.__cause__ = TimeoutError()
    assert all(map(sdk.is_interruption, [TimeoutError(), KeyboardInterrupt(), wrapper]))
    with pytest.raises(Expired) as raised:
        expire()
    assert not sdk.is_interruption(raised.value)


@pytest.mark.parametrize("hook", ["rewrite_graph", "get_capability", "compile", "on_run_start", "on_run_end"])
def test_an_interrupted_hook_is_neither_blamed_nor_passed_over(hook, interrupt):
    provider = type("Slow", (Claimer,), {hook: lambda self: interrupt()})(["n0"])
    with pytest.raises(Expired):
        open_session(chain("Neg"), provider).run(None, FEEDS)


@pytest.mark.parametrize("operand", ["x", "constant"])
def test_an_interrupted_kernel_stops_the_run_or_the_folding(operand, interrupt):
    kernels = sdk.KernelRegistry(CPU)
    kernels.op("Neg", since=13)(interrupt)
    options = ort_host.SessionOptions()
    options.add_kernel_registry(kernels)
    nodes = [node("Neg", [operand], ["a"]), node("Add", ["x", "a"], ["y"])]
    model = make_model(nodes, FEEDS, constants={"constant": np.float32(1)})
    with pytest.raises(Expired):
        session = ort_host.InferenceSession(model, options, [NUMPY])
        assert operand == "x"
        session.run(None, FEEDS)


def time_out(*_):
    raise TimeoutError


@pytest.mark.parametrize(("owner", "name"), [(origin, "file_digest"), (Path, "open"), (threads, "read_bytes")])
def test_an_interrupted_read_stops_the_creation_of_a_session(owner, name, interrupt, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    path.write_bytes(chain("Neg").SerializeToString())
    for stop, kind in ((interrupt, Expired), (time_out, TimeoutError)):
        with monkeypatch.context() as patch, pytest.raises(kind):
            patch.setattr(owner, name, lambda *_, stop=stop: stop())
            ort_host.InferenceSession(path, providers=[NUMPY])


@pytest.mark.parametrize("name", ["_open_private", "_write_private"])
def test_a_timeout_is_no_miss_of_the_cache(name, monkeypatch):
    monkeypatch.setattr(cache, name, time_out)
    with pytest.raises(TimeoutError):
        disk = sdk.DiskCache("interrupted")
        disk.put("key", b"data")
        disk.get("key")


def test_an_interrupted_import_does_not_mark_a_provider_as_broken(interrupt, monkeypatch):
    installed = discovery.InstalledProvider(EntryPoint("Claimer", "hosting:Claimer", "a-plugin"))
    with monkeypatch.context() as patch:
        patch.setattr(discovery, "_load", interrupt)
        with pytest.raises(Expired):
            _ = installed.fault
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            _ = installed.fault
    assert installed.provider_class is Claimer


class Quitter(Claimer):
    """Falls back at its first call."""

    def compile(self, fused_nodes, context):
        def compute(graph, *inputs):
            return context.fall_back(graph, self.type, f"{self.type} gave up")(*inputs)

        return [sdk.NodeComputeInfo(partial(compute, fused.graph)) for fused in fused_nodes]


class SecondQuitter(Quitter):
    type = "Second"


def test_after_a_fallback_the_assignment_info_names_who_runs_the_nodes():
    model = chain("Neg", "Abs", "Relu")
    session = open_session(model, Quitter(["n0", "n1"]), SecondQuitter(["n1"]))
    assert layout(session) == [("Claimer", ["n0", "n1"]), (CPU, ["n2"])]
    assert_runs_as_on_cpu(session, model)
    assert layout(session) == [(CPU, ["n0"]), (CPU, ["n1"]), (CPU, ["n2"])]
    assert declined(session, "n0") == {"Claimer": "Claimer gave up"}
    assert declined(session, "n1") == {"Claimer": "Claimer gave up", "Second": "Second gave up"}
    assert declined(session, "n2") == {}
