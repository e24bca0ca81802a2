"""The kernels, one family of operators to a module. Importing a module registers its kernels."""

import importlib
import pkgutil

from ort_host_cpu.registry import kernels

__all__ = ["kernels"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
