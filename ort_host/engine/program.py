"""A model made ready to run: rewritten, partitioned, compiled and planned."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ort_host.engine.assignments import Assignment, list_assignments
from ort_host.engine.partitioner import partition
from ort_host.engine.planner import Located, Planner
from ort_host.engine.providers import ProviderHooks
from ort_host.engine.runtime import Runtime
from ort_host.graph.inference import infer_types
from ort_host.graph.rewrites import optimize
from ort_host.sdk import CPU, Graph, Run
from ort_host.sdk._context import CURRENT_RUN


def rewrite(graph: Graph, runtime: Runtime, level: int) -> None:
    """Types the graph, and applies the tool plugins' rewrites and then the host's."""
    infer_types(graph)
    if runtime.execution_providers.tools_implement("rewrite_graph"):
        for part in graph.walk():
            runtime.execution_providers.call_tools("rewrite_graph", graph=part, context=runtime)
            part.sort()
        infer_types(graph)
    with np.errstate(all="ignore"):
        optimize(graph, level, runtime.evaluate)


class Program:
    """Takes over a rewritten graph, and leaves it partitioned and without its constants."""

    def __init__(self, graph: Graph, runtime: Runtime) -> None:
        providers = runtime.execution_providers.hooks
        inputs: dict[Located, int] = {}
        with np.errstate(all="ignore"):
            placement = partition(graph, providers, runtime)
            self.plan = Planner(graph, placement, runtime, inputs).plan(None)
        self.inputs: Sequence[Located] = list(inputs)
        self.assignments: Sequence[Assignment] = list_assignments(graph, placement)
        self.transfers = runtime.transfers
        self._devices = [provider for provider in providers if provider.device != CPU]
        self._observers = [provider for provider in providers if _observes_runs(provider)]
        graph.constants.clear()

    @np.errstate(all="ignore")
    def run(self, feeds: Mapping[str, Any], run: Run, deliver: Callable[[Sequence[Any]], Any]) -> Any:
        """Feeds may be on any device. `deliver` gets the outputs, each where it was computed, within the run."""
        token = CURRENT_RUN.set(run)
        started = []
        try:
            for provider in self._observers:
                provider.call("on_run_start", run=run)
                started.append(provider)
            move = self.transfers.to_device
            return deliver(self.plan(*[move(feeds[name], device) for name, device in self.inputs]))
        finally:
            CURRENT_RUN.reset(token)
            if started or self._devices:
                self._finish(started, run)

    def _finish(self, started: Sequence[ProviderHooks], run: Run) -> None:
        # Uploads may still be reading the caller's arrays, so no run returns before its devices are idle.
        calls = [(provider, "on_run_end", {"run": run}) for provider in started]
        calls += [(provider, "sync", {}) for provider in self._devices]
        failures = []
        for provider, hook, arguments in calls:
            try:
                provider.call(hook, **arguments)
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]


def _observes_runs(provider: ProviderHooks) -> bool:
    return any(provider.caller(hook).get_hookimpls() for hook in ("on_run_start", "on_run_end"))
