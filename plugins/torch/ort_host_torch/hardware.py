"""Guesses whether PyTorch will find a GPU, without importing it or starting a driver."""

import os
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec

# For each field of torch.version that a GPU build sets: PyTorch's device type, and files of which its driver makes one.
_BUILDS = {
    "cuda": ("cuda", ("/dev/nvidiactl", "/dev/dxg", "$SYSTEMROOT/System32/nvcuda.dll")),
    "hip": ("cuda", ("/dev/kfd", "/dev/dxg", "$SYSTEMROOT/System32/amdhip64*")),
    "xpu": ("xpu", ("/dev/dri/renderD*", "/dev/dxg", "$SYSTEMROOT/System32/ze_loader.dll")),
}


@cache
def likely_gpu() -> str | None:
    """PyTorch's name for its type."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return "mps"
    version = os.path.join(os.path.dirname(spec.origin), "version.py")
    for field, (kind, files) in _BUILDS.items():
        is_hidden = kind == "cuda" and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not is_hidden and any(map(_exists, files)) and import_module("runpy").run_path(version).get(field):
            return kind
    return None


def _exists(file: str) -> bool:
    """A star stands for the rest of a name. Every session asks, and `glob` would take a millisecond."""
    path = file.replace("$SYSTEMROOT", os.environ.get("SYSTEMROOT", ""))
    if not path.endswith("*"):
        return os.path.exists(path)
    folder, start = os.path.split(path[:-1])
    with suppress(OSError):
        return any(name.startswith(start) for name in os.listdir(folder))
    return False
