"""Settings for a session and for a run."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt

from ort_host.errors import InvalidArgument
from ort_host.sdk import CPU_PROVIDER, KernelRegistry, OperatorSchema, ValueType


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """Read once, when a session is created. A thread count of 0 means as many as this process may use."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    _config: dict[str, str] = field(default_factory=dict, init=False)
    _tools: list[object] = field(default_factory=list, init=False)
    _registries: list[KernelRegistry] = field(default_factory=list, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._config, key)

    def add_tool(self, tool: object) -> None:
        """Uses an object with hooks as a tool plugin, without packaging it."""
        self._tools.append(tool)

    def add_kernel_registry(self, registry: KernelRegistry) -> None:
        """Adds custom operators, or kernels that take the place of a provider's own."""
        self._registries.append(registry)

    def add_custom_operator(
        self,
        op_type: str,
        function: Callable[..., Any],
        *,
        domain: str,
        output_types: Sequence[npt.DTypeLike | ValueType] | None = None,
    ) -> None:
        """Runs every version of an operator by a function, which is called as a kernel of the cpu provider is.

        It takes the inputs by position and any attributes as keyword-only arguments, and returns an array or a tuple
        of them. `output_types` lets providers that need known types take the nodes that follow.
        """
        if not callable(function):
            raise InvalidArgument(f"the operator {op_type} needs a function, not {type(function).__name__}")
        types = [given if isinstance(given, ValueType) else ValueType(np.dtype(given)) for given in output_types or ()]
        domain = "" if domain == "ai.onnx" else domain
        registry = KernelRegistry(CPU_PROVIDER)
        # It may keep state or draw random numbers, so it is never folded or merged.
        registry.define(OperatorSchema(op_type, domain, infer=lambda node, inputs: types, deterministic=False))
        registry.op(op_type, since=1, until=sys.maxsize, domain=domain)(function)
        self.add_kernel_registry(registry)


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    terminate: bool = False
    config: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.config[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self.config, key)


def _entry(config: dict[str, str], key: str) -> str:
    if key not in config:
        raise InvalidArgument(f"there is no config entry '{key}'")
    return config[key]
