"""The options and providers of a session, where they depend on what the model says about itself."""

import copy
import os
from collections.abc import Sequence

from ort_host import onnx_io
from ort_host._process.imports import late_import
from ort_host.errors import InvalidArgument
from ort_host.onnx_io.sources import ModelSource
from ort_host.session.options import ExecutionMode, GraphOptimizationLevel, SessionOptions
from ort_host.session.saved.compiled_file import CompiledFile
from ort_host.session.selection import ProviderChoice

_FROM_MODEL = {
    "intra_op_num_threads": int,
    "inter_op_num_threads": int,
    "execution_mode": ExecutionMode,
    "graph_optimization_level": GraphOptimizationLevel,
    "enable_profiling": bool,
}


def chosen_providers(options: SessionOptions, source: ModelSource) -> Sequence[ProviderChoice]:
    """Those that were added to the options, or else those of their policy."""
    if options._providers or options._policy is None:
        return options._providers
    policies = late_import("ort_host.session.hardware.policies")
    if callable(options._policy):
        return list(policies.ask_delegate(options._policy, _header(source)))
    return list(policies.follow_policy(options._policy))


def with_options_of_model(options: SessionOptions, source: ModelSource) -> SessionOptions:
    """A copy, with the settings of the model's metadata entry `ort_config`."""
    options = copy.copy(options)
    try:
        given = late_import("json").loads(_header(source).get("ort_config", "{}")).get("session_options", {})
        for name in _FROM_MODEL.keys() & given.keys():
            if type(given[name]) is not int or given[name] < 0:
                raise ValueError(f"{name} is {given[name]!r}")
            setattr(options, name, _FROM_MODEL[name](given[name]))
    except (ValueError, AttributeError) as error:
        raise InvalidArgument(f"the model's metadata entry 'ort_config' is wrong: {error}") from error
    return options


def _header(source: ModelSource) -> dict[str, str]:
    if isinstance(source, str | os.PathLike | bytes):
        compiled = CompiledFile.sniff(source if isinstance(source, bytes) else os.fspath(source))
        source = compiled.model()[0] if compiled else source
    return onnx_io.read_header(source)
