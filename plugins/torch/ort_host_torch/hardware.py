"""Guesses whether PyTorch will find a GPU, without importing it or starting a driver."""

import glob
import os
import platform
import runpy
import sys
from functools import cache
from importlib.util import find_spec

# For each field of torch.version that a GPU build sets: PyTorch's device type, and files of which its driver makes one.
_BUILDS = {
    "cuda": ("cuda", ("/dev/nvidiactl", "/dev/dxg", "$SYSTEMROOT/System32/nvcuda.dll")),
    "hip": ("cuda", ("/dev/kfd", "/dev/dxg", "$SYSTEMROOT/System32/amdhip64*.dll")),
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
        has_driver = any(glob.glob(os.path.expandvars(file)) for file in files)
        if has_driver and not is_hidden and runpy.run_path(version).get(field):
            return kind
    return None
