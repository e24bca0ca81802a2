"""A model that is ready to run."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ort_host import engine
from ort_host._process.imports import late_import
from ort_host.engine.partition.assignments import Assignment
from ort_host.engine.prepared import CLOSED, Bound, PreparedModel
from ort_host.engine.runtime import Runtime
from ort_host.errors import Fail, InvalidArgument
from ort_host.ir.metadata import ModelMetadata
from ort_host.onnx_io.sources import ModelSource
from ort_host.sdk import CPU, AllocatorStats, Device, MemoryInfo, Run
from ort_host.sdk._memory import device_of
from ort_host.session import pickling
from ort_host.session.background import Callback
from ort_host.session.config import COMPILE
from ort_host.session.logs import LOGGER
from ort_host.session.model.loaded import LoadedModel
from ort_host.session.model.settings import chosen_providers, with_options_of_model
from ort_host.session.model.signature import NodeArg, NotAnOutput, Signature
from ort_host.session.options import RunOptions, SessionOptions
from ort_host.session.selection import ProviderChoice, ProviderOptions, Request, read_requests
from ort_host.session.stored.states import State
from ort_host.session.tensors.values import OrtValue, empty_value, named_device

if TYPE_CHECKING:
    import numpy.typing as npt

    from ort_host.session.hardware.kinds import OrtDevice
    from ort_host.session.hardware.listing import OrtEpDevice
    from ort_host.session.tensors.binding import IOBinding
    from ort_host.session.tensors.vectors import OrtValueVector


class InferenceSession:
    """Loads a model from a path, bytes or an `onnx.ModelProto`, and splits it among the providers.

    `providers` is in priority order, and the cpu provider is appended. Without it the installed defaults are used.
    If it has no other available name, `CPUExecutionProvider` stands for the fastest providers on this processor.
    `NumPyExecutionProvider` is the cpu provider alone.
    Of onnxruntime's further keywords, only `read_config_from_model` has an effect.
    """

    __module__ = "ort_host"  # Pickles name the class by its public path.

    _loaded: LoadedModel | None = None
    _trace: engine.Trace | None = None

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: str | Sequence[ProviderChoice] | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        **kwargs: object,
    ) -> None:
        options = sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise TypeError(f"sess_options is a SessionOptions, not {options!r}. Pass providers as providers=[...].")
        if kwargs.get("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL")) in (1, "1"):
            options = with_options_of_model(options, path_or_bytes)
        requests = read_requests(providers or chosen_providers(options, path_or_bytes), provider_options)
        if options._config.get(COMPILE) == "1":
            late_import("ort_host.session.compiler").save_compiled_model(path_or_bytes, options, requests)
        self._open(path_or_bytes, options, requests)

    def _open(
        self, source: ModelSource, options: SessionOptions, requests: Sequence[Request], data_folder: str | None = None
    ) -> None:
        trace = engine.Trace(options.profile_file_prefix) if options.enable_profiling else None
        self._loaded = LoadedModel(
            source, options._snapshot(), requests, trace, data_folder, is_canceled=lambda: options._is_load_canceled
        )
        self._sess_options, self._requests, self._trace = options, requests, trace
        self._profiling_start_time_ns = trace.start_time_ns if trace else 0
        if trace:
            _profiled.add(self)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Computes the named outputs, or all of them. They share memory with nothing else.

        A name may be that of any value in the main graph. The model is then loaded a second time, for such runs.
        """
        model = self._loaded or _closed()
        try:
            names = model.signature.check_outputs(output_names)
        except NotAnOutput as refusal:
            model, names = model.computing(refusal.names)
        if run_options is not None:
            input_feed = run_options._feed_with_adapters(input_feed)
        elif (shortcut := model.prepared.shortcut) and not self._trace and (results := shortcut.run(names, input_feed)):
            return results
        return model.prepared.run(model.signature.check_feeds(input_feed), names, Run(run_options, self._trace))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: object = None,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs in another thread, which then calls `callback(outputs, user_data, error)`. A wrong feed raises here."""
        model, names = self._open_model.computing(output_names)
        model.signature.check_feeds(input_feed)
        self._open_model.background.submit(partial(self.run, names, dict(input_feed), run_options), callback, user_data)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but each output stays on the device that computed it."""
        return self._run_to_devices(output_names, input_dict_ort_values, run_options)

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: OrtValueVector,
        fetch_names: Sequence[str],
        fetches: OrtValueVector,
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Fills `fetches`, each on its device."""
        if len(feed_names) != len(feeds) or len(fetch_names) != len(fetch_devices):
            raise InvalidArgument("there must be a feed for each of feed_names, and a device for each of fetch_names")
        given, devices = dict(zip(feed_names, feeds, strict=True)), [each._device for each in fetch_devices]
        fetches._values = self._run_to_devices(fetch_names, given, run_options, devices)

    def _run_to_devices(
        self,
        output_names: Sequence[str] | None,
        values: Mapping[str, OrtValue],
        run_options: RunOptions | None,
        devices: Sequence[Device] = (),
    ) -> list[OrtValue]:
        model, names = self._open_model.computing(output_names)
        prepared = model.prepared
        feeds = model.signature.check_feeds(run_options._feed_with_adapters(values) if run_options else values)
        devices = devices or [prepared.homes.get(name) or device_of(feeds[name]) for name in names]
        results = prepared.run(feeds, names, Run(run_options, self._trace), Bound(devices))
        return [OrtValue(result, prepared.transfers) for result in results]

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: npt.DTypeLike | int,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """An uninitialised tensor from this session's allocator for a device."""
        return empty_value(
            shape, element_type, named_device(device_type, device_id, vendor_id), self._runtime.transfers
        )

    def io_binding(self) -> IOBinding:
        binding: IOBinding = late_import("ort_host.session.tensors.binding").IOBinding(self)
        return binding

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, Run(run_options, self._trace), run_options._adapted if run_options else {})

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Each provider takes those that it knows."""
        if not options or not all(isinstance(text, str) for pair in options.items() for text in pair):
            raise InvalidArgument(f"dynamic options are one or more keys and values, all strings, not {options!r}")
        for provider in self._runtime.execution_providers:
            provider.set_dynamic_options(options)

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Frees what providers recorded for replay in the runs with this `gpu_graph_id`."""
        for provider in self._runtime.execution_providers:
            provider.release_captured_graph(graph_annotation_id)

    def end_profiling(self) -> str:
        """Writes the trace and returns its file's name, or "" if the session is not being profiled."""
        name = self._trace.write() if self._trace else ""
        self._trace = None
        return name

    def get_profiling_start_time_ns(self) -> int:
        """The `time.time_ns()` from which the trace counts."""
        return self._profiling_start_time_ns

    def get_allocator_stats(self) -> dict[MemoryInfo, AllocatorStats]:
        """What each of the providers' allocators has handed out."""
        return {allocator.info: allocator.stats() for allocator in self._runtime.execution_providers.allocators}

    def get_inputs(self) -> list[NodeArg]:
        return [*self._signature.inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return [*self._signature.overridable]

    def get_outputs(self) -> list[NodeArg]:
        return [*self._signature.outputs]

    def get_input_memory_infos(self) -> list[MemoryInfo]:
        """Where each input is read. A feed that is there already is not copied."""
        return self._memory_infos(self._input_devices())

    def get_output_memory_infos(self) -> list[MemoryInfo]:
        """Where each output is computed."""
        return self._memory_infos([self._prepared.homes.get(name, CPU) for name in self._signature.output_names])

    def get_input_epdevices(self) -> list[OrtEpDevice | None]:
        """For each input, the entry of `get_ep_devices()` on which it is read."""
        find = late_import("ort_host.session.hardware.memory").ep_device_on
        return [find(device, self._runtime.execution_providers) for device in self._input_devices()]

    def _input_devices(self) -> list[Device]:
        readers = dict(reversed(self._prepared.inputs))
        return [readers.get(value.name, CPU) for value in self.get_inputs()]

    def _memory_infos(self, devices: Sequence[Device]) -> list[MemoryInfo]:
        find = late_import("ort_host.session.hardware.memory").memory_info_on
        return [find(device, self._runtime.execution_providers) for device in devices]

    def get_modelmeta(self) -> ModelMetadata:
        return self._open_model.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The session's providers in priority order, by the names under which they were asked for."""
        return list(self._open_model.provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options that each provider was given, as text."""
        given = self._open_model.provider_options
        return {name: {key: str(value) for key, value in given[name].items()} for name in self.get_providers()}

    def set_providers(
        self,
        providers: str | Sequence[ProviderChoice] | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
    ) -> None:
        """Loads the model again, for other providers. If that fails, nothing changes."""
        model, requests = self._open_model, read_requests(providers, provider_options)
        origin = model.origin
        again = LoadedModel(origin.source(), model.options, requests, self._trace, origin.data_folder)
        origin.check_read_whole()
        self._loaded, self._requests = again, requests

    def get_provider_graph_assignment_info(self) -> list[Assignment]:
        """Which provider took which nodes, and why those before it declined."""
        return list(self._prepared.assignments)

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails is not tried again on other providers."""

    def disable_fallback(self) -> None:
        """Has no effect. `session.disable_cpu_ep_fallback` forbids handing nodes to the next provider."""

    def close(self) -> None:
        """Releases memory, threads and provider state, once the runs in progress have ended. Writes any profile."""
        model, self._loaded, self._requests = self._loaded, None, ()
        if model:
            model.close()
        self.end_profiling()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._leave_profile()

    def _leave_profile(self) -> None:
        try:
            self.end_profiling()
        except Fail as error:
            LOGGER.warning("%s", error)

    def __getstate__(self) -> State:
        return pickling.session_state(self._open_model, self._requests)

    def __setstate__(self, stored: State | pickling.Recipe) -> None:
        state = pickling.upgraded(stored)
        source = state["model"] if state["path"] is None else state["path"]
        self._open(source, pickling.options_of(state), state["providers"], state["data_folder"])
        pickling.check_files(state, self._open_model)

    @property
    def _open_model(self) -> LoadedModel:
        return self._loaded or _closed()

    @property
    def _signature(self) -> Signature:
        return self._open_model.signature

    @property
    def _prepared(self) -> PreparedModel:
        return self._open_model.prepared

    @property
    def _runtime(self) -> Runtime:
        return self._open_model.runtime

    # onnxruntime keeps these two private, but programs read them.
    @property
    def _model_path(self) -> str | None:
        return self._open_model.origin.path

    @property
    def _model_bytes(self) -> bytes | None:
        return self._open_model.origin.data


_profiled: weakref.WeakSet[InferenceSession] = weakref.WeakSet()


@atexit.register
def _leave_profiles() -> None:
    """Python does not promise to finalize a session that is still alive at exit."""
    for session in list(_profiled):
        session._leave_profile()


def _closed() -> NoReturn:
    raise Fail(CLOSED)
