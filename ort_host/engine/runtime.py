"""One session's providers at work: the engine's side of `SessionContext`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ort_host.engine.executor import Plan
from ort_host.engine.partitioner import partition
from ort_host.engine.planner import Planner
from ort_host.engine.providers import ExecutionProviders, ProviderHooks
from ort_host.errors import EPFail, Fail, InvalidArgument
from ort_host.graph.schemas import Schemas
from ort_host.graph.viewer import graph_of
from ort_host.sdk import CPU, CPU_PROVIDER, Array, DataTransferManager, Device, Graph, GraphViewer, KernelRegistry

DISABLE_FALLBACK = "session.disable_cpu_ep_fallback"


class Runtime:
    def __init__(
        self,
        providers: ExecutionProviders,
        custom_registries: Sequence[KernelRegistry],
        threads: int,
        config: Mapping[str, str],
        logger: logging.Logger,
    ) -> None:
        self.execution_providers = providers
        self.providers: Sequence[str] = [provider.type for provider in providers]
        self.threads = threads
        self.config = config
        self.logger = logger
        self.transfers = DataTransferManager(providers.hooks)
        custom = [*custom_registries, *_tool_registries(providers)]
        own = {hooks.type: registry for hooks in providers.hooks if (registry := hooks.kernel_registry()) is not None}
        self.registries = {name: [*custom, own[name]] if name in own else custom for name in self.providers}
        self.schemas = Schemas(schema for registry in (*custom, *own.values()) for schema in registry.schemas)
        self._device_constants: dict[tuple[str, Device], Any] = {}
        self._cleanup = ExitStack()

    def build(self, graph: GraphViewer, providers: Sequence[str]) -> Plan:
        whole = graph_of(graph)
        return self._build(whole.extract(whole.name, whole.nodes, whole.inputs, whole.outputs), providers)

    def fall_back(self, graph: GraphViewer, provider: str, reason: str) -> Plan:
        self.report_fallback(graph.name, self._hooks(provider), reason)
        return self.build(graph, self.providers[self.providers.index(provider) + 1 :])

    def report_fallback(self, partition_name: str, provider: ProviderHooks, reason: str) -> None:
        problem = f"{provider.origin} cannot run its partition {partition_name}: {reason}"
        if self.config.get(DISABLE_FALLBACK) == "1":
            raise Fail(f"{problem}. {DISABLE_FALLBACK} forbids handing it to another provider.")
        self.logger.warning("%s. The next provider takes it.", problem)

    def evaluate(self, graph: Graph) -> Sequence[Any]:
        """The outputs of a graph without inputs, from the cpu provider."""
        return self._build(graph, [CPU_PROVIDER])()

    def constant_on(self, device: Device, name: str, array: Array) -> Any:
        """A constant is copied to a device once for the whole session."""
        if device == CPU:
            return array
        if (name, device) not in self._device_constants:
            self._device_constants[name, device] = self.transfers.to_device(array, device)
        return self._device_constants[name, device]

    def on_close(self, release: Callable[[], None]) -> None:
        self._cleanup.callback(release)

    def close(self) -> None:
        self._device_constants.clear()
        self._cleanup.close()

    def _build(self, graph: Graph, providers: Sequence[str]) -> Plan:
        placement = partition(graph, [*map(self._hooks, providers)], self)
        return Planner(graph, placement, self, {}).plan(CPU)

    def _hooks(self, provider: str) -> ProviderHooks:
        if provider not in self.providers:
            raise InvalidArgument(f"{provider} is not among this session's providers")
        return self.execution_providers.hooks[self.providers.index(provider)]


def _tool_registries(providers: ExecutionProviders) -> list[KernelRegistry]:
    results = providers.call_tools("custom_kernels")
    for origin, result in results:
        if not isinstance(result, KernelRegistry):
            wrong = f"returned {type(result).__name__}, not a KernelRegistry"
            raise EPFail(f"the tool plugin {origin}: its hook 'custom_kernels' {wrong}")
    return [registry for _, registry in results]
