"""A provider that saves its work, and models for it."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from graphs import make_model, node
from ort_host.sdk import ExecutionProvider, NodeComputeInfo, SavedPartition, make_compute_capability

PACKER = "PackerExecutionProvider"
SIDE = 300
X = {"x": np.linspace(-1, 1, 2 * SIDE, dtype=np.float32).reshape(2, SIDE)}
CALLS = Counter()


class Product:
    """Has a variant for each number of rows, with a small array of its own."""

    def __init__(self, arrays, context):
        self.arrays, self.context = dict(arrays), context

    def __call__(self, x):
        name = f"zeros {len(x)}"
        if name not in self.arrays:
            CALLS["variant"] += 1
            self.arrays[name] = np.zeros((len(x), 1), np.float32)
            self.context.note_compiled()
        return [x @ self.arrays["packed"].T + self.arrays[name]]


class Packer(ExecutionProvider):
    type = PACKER
    listed = False

    def get_capability(self, graph):
        products = [found for found in graph.nodes if found.op_type == "MatMul" and graph.is_constant(found.inputs[1])]
        return [make_compute_capability([found]) for found in products if graph.constant(found.inputs[1]).ndim == 2]

    def compile(self, fused_nodes, context):
        CALLS["compile"] += 1
        return [NodeComputeInfo(Product({"packed": self._pack(fused.graph)}, context)) for fused in fused_nodes]

    def save_compiled(self, info):
        return SavedPartition(b"code", dict(info.compute.arrays))

    def load_compiled(self, saved, context):
        CALLS["load"] += 1
        assert saved.data == b"code"
        assert all(not array.flags.writeable and array.ctypes.data % 64 == 0 for array in saved.arrays.values())
        return None if self.options.get("forgets") else NodeComputeInfo(Product(saved.arrays, context))

    def _pack(self, graph):
        name = graph.nodes[0].inputs[1]
        packed = graph.constant(name).T.copy()
        if not self.options.get("keeps"):
            graph.release_constant(name, lambda: packed.T)
        return packed


def weights(seed=0):
    return np.random.default_rng(seed).standard_normal((SIDE, SIDE), np.float32) / 20


def layer(seed=0):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Abs", ["a"], ["y"])]
    return make_model(nodes, X, constants={"w": weights(seed)}, dynamic=True)


def assert_right(session, seed=0, x=X["x"]):
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.abs(x @ weights(seed)), atol=1e-5)


def install_packer(monkeypatch):
    from ort_host.engine.providers.discovery import InstalledProvider, installed_providers
    from ort_host.engine.providers.distributions import EntryPoint

    monkeypatch.setitem(installed_providers(), PACKER, InstalledProvider(EntryPoint(PACKER, "saving:Packer", "packer")))
    CALLS.clear()


def in_new_process(model, ending="", **environment):
    """Runs a model of `layer` on the default providers, and says which of the slow imports that took."""
    program = (
        "import os, sys, numpy as np; before = set(sys.modules); import ort_host\n"
        "session = ort_host.InferenceSession(sys.argv[1])\n"
        f"[y] = session.run(None, {{'x': np.ones((2, {SIDE}), np.float32)}})\n"
        "print(float(y.sum()), *sorted({'onnx', 'llvmlite'} & sys.modules.keys()), flush=True)\n"
    )
    command = [sys.executable, "-c", program + ending, str(Path(model))]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    total, *imported = done.stdout.split()
    np.testing.assert_allclose(float(total), 2 * np.abs(weights().sum(0)).sum(), rtol=1e-4)
    return imported
