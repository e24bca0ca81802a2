"""A partitioned model, planned and ready to run."""

from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from contextvars import Context, copy_context
from functools import partial
from itertools import compress, count
from operator import is_not
from time import perf_counter_ns
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ort_host._process.caching import cached_property
from ort_host._process.interruptions import raise_if_interrupted
from ort_host.engine.execute.destinations import Offers
from ort_host.engine.execute.executor import Plan
from ort_host.engine.execute.ownership import device_owners, own_outputs
from ort_host.engine.execute.planner import Located, Planner
from ort_host.engine.partition.assignments import Assignment, after_fallbacks
from ort_host.engine.partition.placement import Copy, Placement
from ort_host.engine.providers.manager import ProviderHooks
from ort_host.engine.runtime import Runtime
from ort_host.errors import Error, Fail, InvalidArgument
from ort_host.sdk import CPU, Allocator, Device, DeviceTensor, Graph, Run, Tensor
from ort_host.sdk._context import CURRENT_RUN
from ort_host.sdk._memory import device_of
from ort_host.sdk._transfers import COMPUTE_QUEUE, DOWNLOAD_QUEUE

SHRINK_ARENAS = "memory.enable_memory_arena_shrinkage"
DISABLE_SYNC = "disable_synchronize_execution_providers"
CLOSED = "the session is closed"
_NANOSECONDS_BETWEEN_NEWS = 200_000  # Telling takes a good part of a small run, and compiling takes longer than this.

Target: TypeAlias = Device | Tensor
"""Where an output goes: onto a device, or into a tensor."""

# What `np.errstate` sets. Setting it directly takes a third of the time, which counts in the run of a small model.
[(_ERROR_STATE, _IGNORE_ALL)] = Context().run(np.errstate(all="ignore")(copy_context)).items()


class Bound(NamedTuple):
    """A target for each output of a run. `offers` may be written early, and `owners` stands for their memory."""

    targets: Sequence[Target]
    offers: Offers | None = None
    owners: Set[int] = frozenset()


class PreparedModel:
    """Takes over a partitioned graph, and leaves it without its constants. `assignments` lists who took what."""

    on_news: Callable[[], None] | None = None
    """Called after each run for as long as the runtime has something new to save."""

    def __init__(
        self, graph: Graph, runtime: Runtime, placement: Placement, assignments: Callable[[], Sequence[Assignment]]
    ) -> None:
        providers = runtime.execution_providers
        inputs: dict[Located, int] = {}
        providers.assignments = {**placement.original_assignments(), **providers.assignments}
        planner = Planner(graph, placement, runtime, inputs)
        with np.errstate(all="ignore"):
            self._plan, self._results = planner.plan_model()
        self.writers = planner.writers()
        self._list_assignments = assignments
        runtime.finish_uploads()
        graph.constants.clear()
        self.inputs: Sequence[Located] = list(inputs)
        self.input_devices: dict[str, list[Device]] = {}
        for name, device in inputs:
            self.input_devices.setdefault(name, []).append(device)
        self.homes = dict(reversed(self._results))
        self.transfers = runtime.transfers
        self._graph, self._placement, self._runtime = graph, placement, runtime
        self._runs: set[Run] = set()
        self._is_closed = False
        self._next_news_ns = 0
        self._plan_by_name = self._plan.by_name([name for name, _ in self.inputs])
        self._result_names = [name for name, _ in self._results]
        self._has_devices = bool(self.transfers.devices)
        self._waited_for = [
            provider for provider in providers.hooks if provider.implements("sync", "record_queue_event")
        ]
        self._observers = [
            provider for provider in providers.hooks if provider.implements("on_run_start", "on_run_end")
        ]
        is_plain = not (self._has_devices or self._waited_for or self._observers)
        self.shortcut = planner.shortcut() if is_plain else None

    @property
    def assignments(self) -> Sequence[Assignment]:
        """Who runs each node now."""
        return list(after_fallbacks(self._first_assignments, self._runtime.fallbacks))

    @cached_property
    def _first_assignments(self) -> Sequence[Assignment]:
        return self._list_assignments()

    @property
    def copies(self) -> list[Copy]:
        """What moves between devices in a run whose feeds and outputs are in host memory."""
        uploads = [Copy(name, CPU, device) for name, device in self.inputs if device != CPU]
        downloads = [Copy(name, home, CPU) for name, home in self.homes.items() if (name, CPU) not in self._results]
        return [*uploads, *self._placement.copies, *downloads]

    def run(self, feeds: dict[str, Any], names: Sequence[str], run: Run, bound: Bound | None = None) -> list[Any]:
        """The named outputs, where they are `bound`. Else they are in host memory, and it takes over `feeds`."""
        token, error_state = CURRENT_RUN.set(run), _ERROR_STATE.set(_IGNORE_ALL)
        start = perf_counter_ns() if run.profiler else 0
        try:
            self._runs.add(run)
            if self._is_closed:
                raise Fail(CLOSED)
            if self._waited_for or self._observers or run.settings is not None:
                return self._run_with_hooks(feeds, names, run, bound)
            return self._compute(feeds, names, run, bound)
        except Exception as error:
            raise_if_interrupted(error)
            if isinstance(error, MemoryError):
                raise Fail(f"the run's outputs do not fit in memory: {error}") from error
            raise
        finally:
            CURRENT_RUN.reset(token)
            _ERROR_STATE.reset(error_state)
            self._runs.discard(run)
            if self._is_closed:
                self.close()
            elif self._runtime.has_news and self.on_news and (now := perf_counter_ns()) > self._next_news_ns:
                self._next_news_ns = now + _NANOSECONDS_BETWEEN_NEWS
                self.on_news()
            if run.profiler:
                run.profiler.record("model_run", "Session", start, perf_counter_ns(), {})

    def close(self) -> None:
        """Refuses further runs. The providers' states are released now, or by the last run in progress."""
        self._is_closed = True
        if not self._runs:
            self._runtime.close()

    def _run_with_hooks(self, feeds: dict[str, Any], names: Sequence[str], run: Run, bound: Bound | None) -> list[Any]:
        run.raise_if_terminated()
        arenas = self._arenas_to_shrink(run.config.get(SHRINK_ARENAS, ""))
        started = []
        try:
            for provider in self._observers:
                provider.call("on_run_start", run=run)
                started.append(provider)
            results = self._compute(feeds, names, run, bound)
        finally:
            failures = self._end(started, run)
            for arena in arenas:
                arena.shrink()
            for failure in failures:
                raise_if_interrupted(failure)
        if failures:
            raise failures[0]
        return results

    def _compute(self, feeds: dict[str, Any], names: Sequence[str], run: Run, bound: Bound | None) -> list[Any]:
        if self._has_devices or bound is not None:
            return self._compute_anywhere(feeds, names, run, bound or Bound([CPU] * len(names)))
        results = self._plan_by_name.run(feeds, run)
        if names != self._result_names:
            for position, name in enumerate(self._result_names):
                feeds[name] = results[position]
            results = [feeds[name] for name in names]
        return own_outputs(results, set(), self.transfers)

    def _compute_anywhere(self, feeds: dict[str, Any], names: Sequence[str], run: Run, bound: Bound) -> list[Any]:
        copies: defaultdict[str, dict[Device, Any]] = defaultdict(dict)
        if self._has_devices:
            copies.update({name: {device_of(value): value} for name, value in feeds.items()})
            arguments = [self._on(device, copies[name], COMPUTE_QUEUE) for name, device in self.inputs]
            owners = device_owners(feeds.values()) | self._runtime.uploaded
        else:
            arguments, owners = [*map(feeds.__getitem__, self.input_devices)], set()
        plan = self._plan
        if bound.offers:
            plan, takers = self._plan_with_destinations
            arguments += map(bound.offers.get, takers)
            owners |= bound.owners
        results = plan.run(arguments, run)

        values: list[Any] = list(bound.targets)
        places = self._result_places
        computed = map(dict(zip(reversed(self._result_names), reversed(results), strict=True)).get, names)
        missing = [*compress(zip(count(), names, values), map(is_not, computed, values))]
        for _, name, _ in missing:
            if name not in copies:
                found = [(device, results[place]) for device, place in places.get(name, ())]
                copies[name].update(found or [(CPU, feeds[name])])
        fetched = own_outputs(
            [self._fetch(copies[name], target) for _, name, target in missing], owners, self.transfers
        )
        # Only now, because a target may also be a feed of which some output is a view.
        for (position, name, target), value in zip(missing, fetched, strict=True):
            if isinstance(target, Device):
                values[position] = value
            else:
                self._write(name, value, target)
        return values

    @cached_property
    def _plan_with_destinations(self) -> tuple[Plan, list[int]]:
        return self._plan.with_destinations(len(self.inputs))

    @cached_property
    def _result_places(self) -> dict[str, list[tuple[Device, int]]]:
        """Where among the plan's results each output is, on each device. The first is where it is computed."""
        places: dict[str, list[tuple[Device, int]]] = {}
        for place, (name, device) in enumerate(self._results):
            places.setdefault(name, []).append((device, place))
        return places

    def _fetch(self, copies: dict[Device, Any], target: Target) -> Any:
        if isinstance(target, Device):
            return self._on(target, copies, _queue_to(target))
        return copies.get(device_of(target), next(iter(copies.values())))

    def _on(self, device: Device, copies: dict[Device, Any], queue_id: int) -> Any:
        """A value on a device. `copies` keeps it and any stop on its way, so that it is copied there once."""
        if device not in copies:
            source = self.transfers.last_stop(next(iter(copies)), device)
            copies[device] = self.transfers.to_device(self._on(source, copies, queue_id), device, queue_id)
        return copies[device]

    def _write(self, name: str, value: Any, target: Tensor) -> None:
        if not isinstance(value, np.ndarray | DeviceTensor):
            raise InvalidArgument(f"output '{name}' is no tensor, so it cannot be bound to one")
        try:
            self.transfers.copy_tensor(value, target, _queue_to(device_of(target)))
        except InvalidArgument as error:
            raise InvalidArgument(f"output '{name}' does not fit the tensor that is bound to it: {error}") from error

    def _end(self, started: Sequence[ProviderHooks], run: Run) -> list[Error]:
        """Calls every hook that is due, whichever of them fail."""
        calls: list[Callable[[], object]] = [partial(provider.call, "on_run_end", run=run) for provider in started]
        # Uploads may still be reading the caller's arrays, so a run waits for its work unless the caller will.
        if run.config.get(DISABLE_SYNC) != "1":
            calls += [provider.finish for provider in self._waited_for]
        failures = []
        for call in calls:
            try:
                call()
            except Error as error:
                failures.append(error)
        return failures

    def _arenas_to_shrink(self, entry: str) -> list[Allocator]:
        """The allocators of devices that are written as in `cpu:0;sim:1`."""
        arenas = []
        for name in filter(None, map(str.strip, entry.split(";"))):
            device = name if ":" in name else f"{name}:0"
            found = [each for each in self._runtime.execution_providers.allocators if str(each.info.device) == device]
            if not found:
                raise InvalidArgument(f"{SHRINK_ARENAS} names '{name}', where this session has no allocator")
            arenas += found
        return arenas


def _queue_to(device: Device) -> int:
    return DOWNLOAD_QUEUE if device == CPU else COMPUTE_QUEUE
