"""A model that is ready to run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy.typing as npt

from ort_host.engine.assignments import Assignment
from ort_host.engine.discovery import installed_tools
from ort_host.engine.profiler import Trace
from ort_host.engine.program import Program, rewrite
from ort_host.engine.providers import ExecutionProviders
from ort_host.engine.runtime import DISABLE_FALLBACK, Runtime
from ort_host.errors import Fail, InvalidArgument
from ort_host.graph.loading import ModelMetadata, ModelSource, load
from ort_host.sdk import CPU_PROVIDER, AllocatorStats, MemoryInfo, Run, default_thread_count
from ort_host.sdk._memory import device_of
from ort_host.session.binding import IOBinding
from ort_host.session.logs import session_logger
from ort_host.session.options import RunOptions, SessionOptions
from ort_host.session.selection import (
    ProviderChoice,
    ProviderOptions,
    Request,
    create_providers,
    read_requests,
    type_of,
)
from ort_host.session.shared_allocators import shared_allocators
from ort_host.session.signature import NodeArg, Signature
from ort_host.session.values import OrtValue, empty_value, named_device, offer_devices

DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class InferenceSession:
    """Loads a model from a path, bytes or an `onnx.ModelProto`, and splits it among the providers.

    `providers` is in priority order, and the cpu provider is appended. Without it the installed defaults are used.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: str | Sequence[ProviderChoice] | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
    ) -> None:
        self._options = sess_options or SessionOptions()
        self._trace = Trace(self._options.profile_file_prefix) if self._options.enable_profiling else None
        requests = read_requests(providers, provider_options)
        self._runtime = _create_runtime(self._options, requests)
        try:
            self._load(path_or_bytes)
            if self._runtime.config.get(DISABLE_FALLBACK) == "1" and CPU_PROVIDER not in map(type_of, requests):
                _refuse_cpu_nodes(self._program.assignments)
        except BaseException:
            self._runtime.close()  # The traceback would keep this session, and so its providers' states.
            raise
        offer_devices(self._runtime.transfers)

    def __del__(self) -> None:
        # A weakref.finalize would keep the plugins alive, and through any that refers to it this session, for ever.
        if hasattr(self, "_runtime"):
            self._runtime.close()

    def _load(self, source: ModelSource) -> None:
        graph, self._metadata = load(source, self._runtime.schemas, self._runtime.config.get(DATA_FOLDER))
        rewrite(graph, self._runtime, self._options.graph_optimization_level)
        self._signature = Signature(graph, self._runtime.transfers.devices)
        self._program = Program(graph, self._runtime)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Computes the named outputs, or all of them. They share memory with nothing else."""
        names = self._signature.check_outputs(output_names)
        return self._program.run(self._signature.check_feeds(input_feed), names, Run(run_options, self._trace))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but each output stays on the device that computed it."""
        program, names = self._program, self._signature.check_outputs(output_names)
        feeds = self._signature.check_feeds(input_dict_ort_values)
        homes = [program.homes.get(name) or device_of(feeds[name]) for name in names]
        results = program.run(feeds, names, Run(run_options, self._trace), homes)
        return [OrtValue(result, program.transfers) for result in results]

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: npt.DTypeLike | int,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """An uninitialised tensor from this session's allocator for a device."""
        return empty_value(shape, element_type, named_device(device_type, device_id), self._runtime.transfers)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, Run(run_options, self._trace))

    def end_profiling(self) -> str:
        """Writes the trace and returns its file's name, or "" if the session is not being profiled."""
        trace, self._trace = self._trace, None
        return trace.write() if trace else ""

    def get_allocator_stats(self) -> dict[MemoryInfo, AllocatorStats]:
        """What each of the providers' allocators has handed out."""
        return {allocator.info: allocator.stats() for allocator in self._runtime.execution_providers.allocators}

    def get_inputs(self) -> list[NodeArg]:
        return self._signature.inputs(overridable=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return self._signature.inputs(overridable=True)

    def get_outputs(self) -> list[NodeArg]:
        return self._signature.outputs()

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        """The types of the session's providers, in priority order."""
        return list(self._runtime.providers)

    def get_provider_graph_assignment_info(self) -> list[Assignment]:
        """Which provider took which nodes, and why those before it declined."""
        return list(self._program.assignments)


def _create_runtime(options: SessionOptions, requests: Sequence[Request]) -> Runtime:
    if options.intra_op_num_threads < 0:
        raise InvalidArgument(f"intra_op_num_threads cannot be {options.intra_op_num_threads}")
    tools = {f"{type(tool).__name__} #{number}": tool for number, tool in enumerate(options._tools, 1)}
    providers = ExecutionProviders({**installed_tools(), **tools})
    logger = session_logger(options.log_severity_level)
    for provider in create_providers(requests, hint=options.log_severity_level <= 2):
        providers.add(provider, shared_allocators(options._config))
    threads = options.intra_op_num_threads or default_thread_count()
    return Runtime(providers, options._registries, threads, dict(options._config), logger)


def _refuse_cpu_nodes(assignments: Sequence[Assignment]) -> None:
    for assignment in assignments:
        if assignment.ep_name == CPU_PROVIDER:
            [node] = assignment.get_nodes()
            reasons = "".join(f"\n  {provider}: {reason}" for provider, reason in node.declined.items())
            raise Fail(
                f"{DISABLE_FALLBACK} is set, but only {CPU_PROVIDER} took '{node.name}' ({node.op_type}){reasons}"
            )
