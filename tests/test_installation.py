"""The distributions install outside the checkout, as wheels and from git, and run a real model there."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.workloads import WORKLOADS
from graphs import JIT, onnxruntime_session, relative_error

ROOT = Path(__file__).parent.parent
FOLDERS = {
    "ort-host": ".",
    "ort-host-cpu": "plugins/cpu",
    "ort-host-numba-jit": "plugins/numba-jit",
    "ort-host-internal-testing": "plugins/internal-testing",
}
PROGRAM = """
import json, sys, numpy, ort_host
session = ort_host.InferenceSession(sys.argv[1])
numpy.save("output.npy", session.run(None, dict(numpy.load("feeds.npz")))[0])
print(json.dumps([ort_host.__file__, [part.ep_name for part in session.get_provider_graph_assignment_info()]]))
"""


def call(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_minilm(folder, python):
    workload = WORKLOADS["minilm-1x16"]
    np.savez(folder / "feeds.npz", **workload.feeds())
    source, providers = json.loads(call(folder, python, "-I", "-c", PROGRAM, workload.model()))
    [expected] = onnxruntime_session(workload.model()).run(None, workload.feeds())
    assert Path(source).is_relative_to(folder)
    assert providers == [JIT]
    assert relative_error(np.load(folder / "output.npy"), expected) < 1e-5
    assert JIT in call(folder, python.with_name("ort-host"), "providers", "--json")


@pytest.mark.heavy
def test_wheels_and_git_urls_install_and_run_minilm(tmp_path):
    call(tmp_path, sys.executable, "-m", "venv", "venv")
    python = tmp_path / "venv" / "bin" / "python"
    install = [python, "-m", "pip", "install", "--constraint", ROOT / "requirements" / "constraints.txt"]

    for folder in FOLDERS.values():
        call(tmp_path, sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT / folder)
    call(tmp_path, *install, *tmp_path.glob("dist/*.whl"))
    check_minilm(tmp_path, python)

    call(tmp_path, python, "-m", "pip", "uninstall", "--yes", *FOLDERS)
    url = f"git+{ROOT.as_uri()}".replace("///", "//localhost/")  # Older pips refuse a URL without a host.
    call(tmp_path, *install, *(f"{name} @ {url}#subdirectory={folder}" for name, folder in FOLDERS.items()))
    check_minilm(tmp_path, python)
