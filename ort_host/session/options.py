"""Settings for a session and for a run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np

from ort_host import errors
from ort_host._process.enums import Named
from ort_host._process.imports import late_import
from ort_host.errors import InvalidArgument
from ort_host.ir.schemas import domain_name, fixed_types
from ort_host.ir.types import as_dtype
from ort_host.sdk import CPU_PROVIDER, Array, KernelRegistry, OperatorSchema, ValueType
from ort_host.session.config import check_config_entry
from ort_host.session.model.snapshots import snapshot
from ort_host.session.stored.registries import registry_state, restore_registry
from ort_host.session.stored.states import VERSION, State, check_version
from ort_host.session.tensors.values import OrtValue, checked_shape

if TYPE_CHECKING:
    import numpy.typing as npt

    from ort_host.session.adapters.lora import LoraAdapter
    from ort_host.session.hardware.listing import OrtEpDevice
    from ort_host.session.hardware.policies import Delegate, OrtExecutionProviderDevicePolicy

# Version 1 of a pickle has the fields by name, in the form that Python gives any object with slots.
_Stored: TypeAlias = State | tuple[None, State]
_fixed_types = fixed_types  # Version 1 names the type rule of a custom operator so.

_WHOLE_NUMBERS = {
    "intra_op_num_threads": "an int",
    "log_severity_level": "an int",
    "graph_optimization_level": "a GraphOptimizationLevel",
}
# The key in a pickle for each private field. Keys never change, and a public field is its own key.
_KEYS = {
    "_config": "config",
    "_tools": "tools",
    "_registries": "registries",
    "_providers": "providers",
    "_named_sizes": "named_sizes",
    "_denoted_sizes": "denoted_sizes",
    "_initializers": "initializers",
    "_external_initializers": "external_initializers",
    "_data_files": "data_files",
    "_policy": "policy",
    "_is_load_canceled": "is_load_canceled",
    "_adapted": "adapted",
}


class GraphOptimizationLevel(Named):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(Named):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(Named):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, weakref_slot=True, kw_only=True, eq=False)
class SessionOptions:
    """Read once, when a session is created. A thread count of 0 or less means as many as this process may use."""

    __module__ = "ort_host"  # Pickles name the class by its public path.

    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str | os.PathLike[str] = "onnxruntime_profile_"
    optimized_model_filepath: str | os.PathLike[str] = ""
    use_per_session_threads: bool = True

    # These tune onnxruntime's own machinery, and have no effect.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_verbosity_level: int = 0
    logid: str = ""

    _config: dict[str, str] = field(default_factory=dict, init=False)
    _tools: list[object] = field(default_factory=list, init=False)
    _registries: list[KernelRegistry] = field(default_factory=list, init=False)
    _providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list, init=False)
    _named_sizes: dict[str, int] = field(default_factory=dict, init=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, init=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _external_initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _data_files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _policy: int | Delegate | None = field(default=None, init=False)
    _is_load_canceled: bool = field(default=False, init=False)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _WHOLE_NUMBERS and not isinstance(value, Integral):
            raise TypeError(f"{name} takes {_WHOLE_NUMBERS[name]}, not {value!r}")
        object.__setattr__(self, name, value)

    def add_session_config_entry(self, key: str, value: str) -> None:
        check_config_entry(key, value)
        self._config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._config, key)

    def add_provider(self, provider_name: str, provider_options: Mapping[str, Any]) -> None:
        """Appends to the list for sessions that are given no `providers`."""
        self._providers.append((provider_name, dict(provider_options)))

    def add_provider_for_devices(self, ep_devices: Sequence[OrtEpDevice], provider_options: Mapping[str, Any]) -> None:
        """Like `add_provider`, for some of `get_ep_devices()` that are all of one provider. It runs on the first."""
        self.add_provider(*late_import("ort_host.session.hardware.policies").request_for(ep_devices, provider_options))

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Chooses the providers of sessions that are given none, by the kind of their devices."""
        policies = late_import("ort_host.session.hardware.policies").OrtExecutionProviderDevicePolicy
        if policy not in list(policies):
            raise TypeError(f"a policy is an OrtExecutionProviderDevicePolicy, not {policy!r}")
        self._policy = int(policy)

    def set_provider_selection_policy_delegate(self, delegate: Delegate) -> None:
        """Leaves that to `delegate(ep_devices, model_metadata, runtime_metadata, max_selections)`."""
        if not callable(delegate):
            raise TypeError(f"a delegate is a function, not {delegate!r}")
        self._policy = delegate

    def has_providers(self) -> bool:
        return bool(self._providers) or self._policy is not None

    def set_load_cancellation_flag(self, value: bool) -> None:
        """From any thread, stops the creation of sessions with these options, at the end of its present stage."""
        self._is_load_canceled = bool(value)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the dimensions with this name, so that a feed of another size is refused."""
        self._named_sizes[name] = checked_shape([size])[0]

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fixes the inputs' dimensions with this denotation, such as `DATA_BATCH`."""
        self._denoted_sizes[denotation.upper()] = checked_shape([size])[0]

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces the initializer of this name, if the model has one, with what the value holds at session creation.

        Sessions that are given equal values share one copy.
        """
        self._initializers[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Replaces these initializers with copies of the values. Their external data need not exist."""
        _check_lengths(names, values)
        for name, value in zip(names, values, strict=True):
            self._external_initializers[name] = np.asarray(value).copy()

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Gives the contents of external data files, by the names that the model has for them."""
        _check_lengths(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._data_files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def register_custom_ops_library(self, library: str) -> NoReturn:
        raise errors.NotImplemented(
            f"ort-host cannot load the operator library {library}. Give its operators to add_custom_operator."
        )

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
        types = [given if isinstance(given, ValueType) else ValueType(as_dtype(given)) for given in output_types or ()]
        domain = domain_name(domain)
        registry = KernelRegistry(CPU_PROVIDER)
        # It may keep state or draw random numbers, so it is never folded or merged.
        registry.define(OperatorSchema(op_type, domain, infer=partial(fixed_types, types), deterministic=False))
        registry.op(op_type, since=1, until=sys.maxsize, domain=domain)(function)
        self.add_kernel_registry(registry)

    def _snapshot(self) -> Self:
        """Options that later changes to these, or to the arrays in them, do not reach."""
        twin = self.__copy__()
        twin._policy = None  # A session holds the providers that it chose, and a delegate may not pickle.
        twin._initializers = {name: snapshot(array) for name, array in self._initializers.items()}
        return twin

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        for setting in fields(self):
            value = getattr(self, setting.name)
            setattr(twin, setting.name, value.copy() if isinstance(value, list | dict) else value)
        return twin

    def __getstate__(self) -> State:
        return {**_state_of(self), "registries": [*map(registry_state, self._registries)]}

    def __setstate__(self, state: _Stored) -> None:
        _restore(self, state, SessionOptions())
        self._registries = [*map(restore_registry, self._registries)]


@dataclass(slots=True, weakref_slot=True, kw_only=True, eq=False)
class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    __module__ = "ort_host"

    terminate: bool = False
    config: dict[str, str] = field(default_factory=dict, init=False)
    _adapted: dict[str, Array] = field(default_factory=dict, init=False, repr=False)

    # These have no effect.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.config[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self.config, key)

    def add_active_adapter(self, adapter: LoraAdapter) -> None:
        """Runs with these options are also fed the adapter's parameters, which win over the feed's own."""
        if (parameters := getattr(adapter, "_parameters", None)) is None:
            raise InvalidArgument("add_active_adapter takes a LoraAdapter on which Load has been called")
        self._adapted = {**self._adapted, **parameters}

    def _feed_with_adapters(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**feed, **self._adapted} if self._adapted else feed

    def __getstate__(self) -> State:
        return _state_of(self)

    def __setstate__(self, state: _Stored) -> None:
        _restore(self, state, RunOptions())


def _state_of(options: SessionOptions | RunOptions) -> State:
    values = {_KEYS.get(setting.name, setting.name): getattr(options, setting.name) for setting in fields(options)}
    return {"version": VERSION, **{key: _plain(value) for key, value in values.items()}}


def _plain(value: object) -> object:
    if isinstance(value, IntEnum):
        return int(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _restore(options: SessionOptions | RunOptions, state: _Stored, defaults: SessionOptions | RunOptions) -> None:
    """A setting that is newer than the pickle takes its default."""
    if isinstance(state, tuple):
        state = {"version": 1, **{name.removeprefix("_"): value for name, value in state[1].items()}}
    check_version(state)
    for setting in fields(defaults):
        default = getattr(defaults, setting.name)
        value = state.get(_KEYS.get(setting.name, setting.name), default)
        if isinstance(default, IntEnum):
            value = next((member for member in type(default) if member == value), value)
        setattr(options, setting.name, value)


def _check_lengths(names: Sequence[str], *lists: Sequence[object]) -> None:
    if any(len(values) != len(names) for values in lists):
        raise InvalidArgument(f"each of the {len(names)} names needs one entry in every list")


def _entry(config: dict[str, str], key: str) -> str:
    if key not in config:
        raise InvalidArgument(f"there is no config entry '{key}'")
    return config[key]
