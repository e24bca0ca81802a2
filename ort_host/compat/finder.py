"""The import hook behind the alias.

It runs before a program's first line, so it imports nothing of ort-host's until onnxruntime is asked for: programs set
variables such as `OMP_NUM_THREADS` before they import NumPy.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

ALIAS = "onnxruntime"

_NATIVE = f"{ALIAS}.capi"
_SOURCES = {
    ALIAS: ("ort_host", "ort_host.compat.session"),
    _NATIVE: (),
    f"{_NATIVE}._pybind_state": ("ort_host", "ort_host.compat.session", "ort_host.errors"),
    f"{_NATIVE}.onnxruntime_pybind11_state": ("ort_host", "ort_host.compat.session", "ort_host.errors"),
    f"{_NATIVE}.onnxruntime_inference_collection": ("ort_host", "ort_host.compat.session"),
    f"{ALIAS}.backend": ("ort_host.backend",),
}


class AliasFinder:
    """Makes each module in `_SOURCES` from the public names of its sources.

    An installed onnxruntime keeps its tools that are written in Python, such as `onnxruntime.quantization`. Its native
    code is all in `capi`, which has no path here, and so is never loaded.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _SOURCES:
            return None
        spec = ModuleSpec(name, self, origin=__file__, is_package=name in (ALIAS, _NATIVE))  # type: ignore[arg-type]
        spec.has_location = True
        if name == ALIAS and (real := PathFinder.find_spec(ALIAS)):
            spec.submodule_search_locations = list(real.submodule_search_locations or ())
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> object:
            raise AttributeError(f"ort-host stands in for {module.__name__} here, and has no '{name}'")

        sources = [import_module(name) for name in _SOURCES[module.__name__]]
        names = {name: getattr(source, name) for source in sources for name in source.__all__}
        vars(module).update(names, __all__=list(names), __getattr__=missing)
        if module.__name__ == ALIAS:
            vars(module)["__version__"] = sources[0].__version__
            import_module(f"{_NATIVE}._pybind_state")
            import_module(f"{_NATIVE}.onnxruntime_pybind11_state")
            import_module(f"{_NATIVE}.onnxruntime_inference_collection")

    def find_distributions(self, context: object = None) -> list[object]:
        """Answers `importlib.metadata.version`, but stays out of lists of what is installed."""
        if getattr(context, "name", None) != ALIAS:
            return []
        return [import_module("ort_host.compat.distribution").AliasDistribution()]


def is_installed() -> bool:
    # By name, because the start-up hook runs a copy of this file.
    return any(type(finder).__name__ == AliasFinder.__name__ for finder in sys.meta_path)


def install() -> None:
    if not is_installed():
        sys.meta_path.insert(0, AliasFinder())
