"""Python imports this as it starts, if its folder is on `PYTHONPATH`. It switches the alias on."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _execute(spec: ModuleSpec | None) -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _FOLDER]

# A program may start the Python of another environment, which keeps whatever onnxruntime it has.
if find_spec("ort_host"):
    _execute(spec_from_file_location("_ort_host_alias", os.path.join(os.path.dirname(_FOLDER), "finder.py")))
    sys.modules["_ort_host_alias"].install()

# Python imports one sitecustomize only, so this one runs the one that it hides.
_execute(PathFinder.find_spec("sitecustomize"))
