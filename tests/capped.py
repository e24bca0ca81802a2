"""Runs Python in a process of its own, under caps on memory and processor time."""

import os
import resource
import subprocess
import sys
from pathlib import Path

PEAK_BYTES = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024"


def run_capped(code, *arguments, gibibytes=2, seconds=30):
    """What the code printed. It can import the helpers in this folder, and must end without an error."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (gibibytes << 30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-X", "faulthandler", "-c", code, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment, preexec_fn=cap, timeout=20 * seconds, check=False
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout[-500:]}\n{done.stderr[-3000:]}"
    return done.stdout
