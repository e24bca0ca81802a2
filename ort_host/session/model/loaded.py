"""All that a session holds for its model, from loading to release."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial

from ort_host import engine, onnx_io
from ort_host._process.collector import collecting_rarely
from ort_host._process.imports import late_import
from ort_host._process.interruptions import unwrapping_interruptions
from ort_host.engine.partition.assignments import Assignment, list_assignments
from ort_host.engine.partition.placement import Placement
from ort_host.engine.prepared import PreparedModel
from ort_host.engine.providers.discovery import installed_tools
from ort_host.engine.providers.manager import ExecutionProviders
from ort_host.engine.runtime import DISABLE_FALLBACK, Runtime
from ort_host.errors import Fail, InvalidArgument, ModelLoadCanceled
from ort_host.ir.metadata import ModelMetadata
from ort_host.onnx_io.sources import ModelSource
from ort_host.sdk import CPU_PROVIDER, ExecutionProvider, Graph
from ort_host.session.background import Background
from ort_host.session.config import DATA_FOLDER
from ort_host.session.environment import thread_count
from ort_host.session.logs import session_logger
from ort_host.session.model.dimensions import fix_denoted_dimensions, fix_named_dimensions
from ort_host.session.model.origin import Origin
from ort_host.session.model.signature import NotAnOutput, Signature
from ort_host.session.options import SessionOptions
from ort_host.session.saved.keys import objection, setting_key
from ort_host.session.saved.saver import Saver
from ort_host.session.saved.snapshot import Placed, Snapshot
from ort_host.session.saved.warm_start import WarmStart
from ort_host.session.selection import Request, create_providers, names_cpu_provider
from ort_host.session.tensors.device_access import offer_devices
from ort_host.session.tensors.shared_allocators import shared_allocators

_TRIMMED_FROM_BYTES = 4 << 20
_MOST_EXPOSED = 2  # Each has its own copy of the weights that it needs.


class LoadedModel:
    """Dropping the last reference releases everything at once, without waiting for the garbage collector.

    With `for_file` it starts from the model itself and leaves the saving of its `snapshot` to the caller. With
    `outputs` it computes those values in place of the model's own.
    """

    snapshot: Snapshot | None = None
    _saver: Saver | None = None

    @unwrapping_interruptions()
    @collecting_rarely()
    def __init__(
        self,
        source: ModelSource,
        options: SessionOptions,
        requests: Sequence[Request],
        trace: engine.Trace | None,
        data_folder: str | None = None,
        *,
        for_file: bool = False,
        outputs: Sequence[str] = (),
        is_canceled: Callable[[], bool] = bool,
    ) -> None:
        self.options, self.requests = options, requests
        self._outputs, self._is_canceled = outputs, is_canceled
        self._exposed: list[LoadedModel] = []
        self.origin = Origin(source, data_folder or options._config.get(DATA_FOLDER))
        self._weight_bytes = 0
        chosen = create_providers(requests)
        self.runtime = create_runtime(options, [each.provider for each in chosen])
        self.provider_options = {each.name: each.given for each in chosen if each.name}
        self.setting = cache(partial(setting_key, options, [(each.provider, each.options) for each in chosen]))
        try:
            self._load(source, trace, for_file)
        except BaseException:
            self.runtime.close()  # The traceback would keep this object, and so its providers' states.
            raise
        self.background = Background(self.runtime.threads)
        offer_devices(self.runtime.transfers)

    def computing(self, names: Sequence[str] | None) -> tuple[LoadedModel, Sequence[str]]:
        """The model that has these values as outputs, and their names. No names mean every output."""
        try:
            return self, self.signature.check_outputs(names)
        except NotAnOutput as refusal:
            return self._exposing(refusal), refusal.names

    def _exposing(self, refusal: NotAnOutput) -> LoadedModel:
        """A second model, whose outputs are the values that this one refused. The latest ones are kept."""
        for model in self._exposed:
            if set(model.signature.output_names) == set(refusal.names):
                return model
        try:
            source, folder = self.origin.source(), self.origin.data_folder
        except Fail as error:
            raise InvalidArgument(f"{refusal} No inner value can be looked for, because {error}") from None
        try:
            model = LoadedModel(source, self.options, self.requests, None, folder, outputs=refusal.names)
        except InvalidArgument as error:
            raise error from None
        self.origin.check_read_whole()
        self._exposed = [model, *self._exposed][:_MOST_EXPOSED]
        return model

    def close(self) -> None:
        for model in self._exposed:
            model.close()
        self._finish_saving()
        self.prepared.close()

    def __del__(self) -> None:
        # A weakref.finalize would keep the plugins alive, and through any that refers to it this session, for ever.
        if hasattr(self, "runtime"):
            is_large = not sys.is_finalizing() and self._weight_bytes + self._peak_bytes() >= _TRIMMED_FROM_BYTES
            self._finish_saving()
            self.runtime.close()
            vars(self).clear()
            if is_large:
                _return_free_memory()

    def _finish_saving(self) -> None:
        if self._saver:
            self._saver.finish()

    def _load(self, source: ModelSource, trace: engine.Trace | None, for_file: bool) -> None:
        options, runtime = self.options, self.runtime
        self._check_canceled()
        is_special = for_file or self._outputs or options.optimized_model_filepath
        may_resume = not (is_special or objection(options, self.requests))
        with trace.span("model_loading") if trace else nullcontext():
            start = WarmStart(self.origin, options, runtime, self.setting if may_resume else None)
            if resumed := None if self._outputs else start.resume():
                placed, self.snapshot = resumed
            else:
                graph, metadata = self._read(source, start)
            self.origin.check_read_whole()
        self._check_canceled()
        with trace.span("session_initialization") if trace else nullcontext():
            if not resumed:
                placed = self._place(graph, metadata, is_saved=for_file or start.entry is not None)
            self._check_canceled()
            self._plan(placed)
        if start.entry and self.snapshot:
            runtime.has_news |= not resumed
            self._saver = Saver(partial(start.entry.save, self.snapshot, runtime))
            self.prepared.on_news = self._saver.after_run

    def _check_canceled(self) -> None:
        if self._is_canceled():
            raise ModelLoadCanceled("loading was canceled, by SessionOptions.set_load_cancellation_flag")

    def _read(self, source: ModelSource, start: WarmStart) -> tuple[Graph, ModelMetadata]:
        options, origin = self.options, self.origin
        initializers, data_files = options._initializers | options._external_initializers, options._data_files
        if start.compiled:
            source, data_files = start.compiled.model()
        watch = start.entry.watch if start.entry else origin.watch
        graph, metadata = onnx_io.load(
            source, self.runtime.schemas, origin.data_folder, initializers, data_files, watch
        )
        if unknown := options._external_initializers.keys() - graph.constants - graph.model.input_defaults.keys():
            raise InvalidArgument(f"the model has no initializer '{min(unknown)}' to replace")
        fix_denoted_dimensions(graph.model, options._denoted_sizes)
        fix_named_dimensions(graph.model, options._named_sizes)
        if self._outputs:
            late_import("ort_host.session.model.inner_values").expose(graph, self._outputs)
        return graph, metadata

    def _place(self, graph: Graph, metadata: ModelMetadata, *, is_saved: bool) -> Placed:
        options, runtime = self.options, self.runtime
        engine.rewrite(graph, runtime, options.graph_optimization_level)
        self._check_canceled()
        if options.optimized_model_filepath:
            onnx_io.save(graph, metadata, options.optimized_model_filepath, options._config)
            options.optimized_model_filepath = ""  # Loading the model again does not save it again.
        self._weight_bytes = sum(constant.nbytes for constant in graph.constants.values())
        placement = Placement(declined=runtime.declined, partitions={} if is_saved else None)
        engine.place(graph, runtime, placement)
        placed = Placed(graph, placement, metadata, partial(list_assignments, graph, placement))
        # What went wrong may go right next time, and if not, the user is to be told again.
        if is_saved and not runtime.has_warned:
            self.snapshot = Snapshot.of(placed)
        placement.partitions = None
        return placed

    def _plan(self, placed: Placed) -> None:
        self.metadata = placed.metadata
        self.signature = Signature(placed.graph, self.runtime.transfers.devices)
        self.prepared = PreparedModel(placed.graph, self.runtime, placed.placement, placed.assignments)
        if self.options._config.get(DISABLE_FALLBACK) == "1" and not names_cpu_provider(self.requests):
            _refuse_cpu_nodes(self.prepared.assignments)

    def _peak_bytes(self) -> int:
        return sum(allocator.stats().peak_bytes_in_use for allocator in self.runtime.execution_providers.allocators)


def create_runtime(options: SessionOptions, chosen: Sequence[ExecutionProvider]) -> Runtime:
    tools = {f"{type(tool).__name__} #{number}": tool for number, tool in enumerate(options._tools, 1)}
    providers = ExecutionProviders({**installed_tools(), **tools})
    logger = session_logger(options.log_severity_level)
    for provider in chosen:
        providers.add(provider, shared_allocators(options._config))
    threads = thread_count(options)
    return Runtime(providers, options._registries, threads, options._config, logger)


def _refuse_cpu_nodes(assignments: Sequence[Assignment]) -> None:
    for assignment in assignments:
        if assignment.ep_name == CPU_PROVIDER:
            [node] = assignment.get_nodes()
            reasons = "".join(f"\n  {provider}: {reason}" for provider, reason in node.declined.items())
            raise Fail(
                f"{DISABLE_FALLBACK} is set, but only {CPU_PROVIDER} took '{node.name}' ({node.op_type}){reasons}"
            )


def _return_free_memory() -> None:
    """glibc keeps whatever was freed below the top of its heap, until it is asked for it."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.pythonapi.malloc_trim(ctypes.c_size_t(0))
