"""The compiler's table of contents: from a partition and one call of it, to an executable for all calls like it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ort_host.sdk import Array, GraphViewer, dump, is_interruption
from ort_host_numba_jit.frontend.claims import Survey
from ort_host_numba_jit.frontend.lowering import Lowered, has_free_ones, lower
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.frontend.weights import Weights
from ort_host_numba_jit.ir.printing import format_steps, format_symbols
from ort_host_numba_jit.ir.size_programs import size_program
from ort_host_numba_jit.ir.sizes import Dim, Symbols
from ort_host_numba_jit.ir.steps import Barrier, Repeat, Step
from ort_host_numba_jit.ir.target import Target
from ort_host_numba_jit.kernels.kernel import Launch, launch
from ort_host_numba_jit.kernels.repeat import RepeatedLaunches, flattened
from ort_host_numba_jit.linking import link_executable, pool_modules
from ort_host_numba_jit.llvm import codegen
from ort_host_numba_jit.llvm.objects import Compilation
from ort_host_numba_jit.passes.fusion import fuse
from ort_host_numba_jit.passes.placement import place_parts
from ort_host_numba_jit.passes.scratch import ScratchPlan, plan_scratch
from ort_host_numba_jit.passes.tiling import tile
from ort_host_numba_jit.runtime.executable import Executable
from ort_host_numba_jit.runtime.sizes import SizeProgram, describe
from ort_host_numba_jit.runtime.store import Store


class _Scheduled(NamedTuple):
    lowered: Lowered
    launches: Sequence[Launch | RepeatedLaunches]
    scratch: ScratchPlan


class Compiler:
    """For one partition. It adds what the symbols of its executables stand for to a store."""

    def __init__(self, graph: GraphViewer, target: Target | None, store: Store) -> None:
        self._graph = graph
        self._target = target or codegen.host_target()
        self._weights = Weights(graph, store)
        self._functions = store.functions
        self._survey = Survey(graph)
        self._symbols = Symbols()

    def compile(self, inputs: Sequence[Array], threads: int) -> Executable:
        with Compilation(self._target, threads) as compilation:
            compilation.request(pool_modules(self._target))
            scheduled = self._schedule_general(inputs, threads, compilation)
            scheduled = scheduled or self._schedule(self._lower(inputs, threads, is_general=False), compilation)
            self._functions.update(scheduled.lowered.functions)
            _dump_kernels(self._graph.name, flattened(scheduled.launches), self._target)
            return link_executable(*scheduled, self._weights, compilation)

    def last_guards(self) -> SizeProgram:
        """After `compile` has failed: what holds for the calls on which it would fail alike."""
        return size_program(self._symbols, [])

    def _lower(self, inputs: Sequence[Array], threads: int, *, is_general: bool) -> Lowered:
        name, tracer, self._symbols = self._graph.name, Tracer(self._target, self._weights), Symbols()
        lowered = lower(self._graph, inputs, threads, self._survey, tracer, self._symbols, is_general=is_general)
        dump("lowered", name, lambda: format_steps(lowered.steps))
        fused = place_parts(fuse([*map(_with_fused_body, lowered.steps)]))
        dump("fused", name, lambda: format_steps(fused))
        return replace(lowered, steps=fused)

    def _schedule(self, lowered: Lowered, compilation: Compilation) -> _Scheduled:
        """Each kernel starts to compile as soon as it is known."""
        name, launches = self._graph.name, []
        for step in _tile(lowered.steps, self._target, lowered.threads):
            launches.append(_launch(step, self._target))
            compilation.request(module for each in flattened(launches[-1:]) for module in each.modules)
        steps = [each.step for each in launches]
        dump("tiled", name, lambda: format_steps(steps))
        scratch = plan_scratch(steps)
        dump("scratch", name, lambda: str(scratch))
        dump("sizes", name, lambda: format_symbols(lowered.symbols))
        return _Scheduled(lowered, launches, scratch)

    def _schedule_general(self, inputs: Sequence[Array], threads: int, compilation: Compilation) -> _Scheduled | None:
        """What serves this call although it was lowered for larger sizes, so that those need no other variant."""
        if not has_free_ones(self._graph, inputs, self._survey):
            return None
        numbers = describe(inputs, threads, self._survey.deciding.numbers(inputs))
        try:
            lowered = self._lower(inputs, threads, is_general=True)
            if self.last_guards()(numbers) is None:
                return None
            scheduled = self._schedule(lowered, compilation)
        except Exception as error:  # The larger sizes need not make a valid call.
            if is_interruption(error):
                raise
            return None
        return None if self.last_guards()(numbers) is None else scheduled


def _with_fused_body(step: Step) -> Step:
    if not isinstance(step, Repeat):
        return step
    *body, _ = fuse([*step.body, Barrier(step.carry)])
    return replace(step, body=tuple(body))


def _tile(steps: Sequence[Step], target: Target, threads: Dim) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Repeat):
            body, carry = (tuple(_tile(part, target, threads)) for part in (step.body, step.carry))
            yield replace(step, body=body, carry=carry)
        else:
            yield from tile(step, target, threads)


def _launch(step: Step, target: Target) -> Launch | RepeatedLaunches:
    if isinstance(step, Repeat):
        return RepeatedLaunches(step, [launch(inner, target) for inner in step.steps])
    return launch(step, target)


def _dump_kernels(name: str, launches: Sequence[Launch], target: Target) -> None:
    for module, kind in {found.key: (found, type(each.step)) for each in launches for found in each.modules}.values():
        subject = f"{name}, {kind.__name__}"
        dump("llvm", subject, module.write)
        dump("assembly", subject, lambda: codegen.assembly(module.write(), target))  # noqa: B023
