"""Joins the kernels of a variant, and the table of their calls, into an executable."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import count

from ort_host_numba_jit.frontend.lowering import Lowered
from ort_host_numba_jit.frontend.weights import Weights
from ort_host_numba_jit.ir.size_programs import size_program
from ort_host_numba_jit.ir.sizes import Dim, Size, identity, maximum, minimum
from ort_host_numba_jit.ir.steps import Gather, Step, UserCall
from ort_host_numba_jit.ir.target import Target
from ort_host_numba_jit.ir.views import Buffer, View
from ort_host_numba_jit.kernels.arguments import Word
from ort_host_numba_jit.kernels.binder import Bind
from ort_host_numba_jit.kernels.entry import Again, Entry
from ort_host_numba_jit.kernels.kernel import Launch
from ort_host_numba_jit.kernels.pool import Driver, Worker
from ort_host_numba_jit.kernels.repeat import RepeatedLaunches, flattened
from ort_host_numba_jit.llvm.linker import link
from ort_host_numba_jit.llvm.objects import Compilation, Module, module_of
from ort_host_numba_jit.passes.scratch import ScratchPlan
from ort_host_numba_jit.passes.tiling import shares
from ort_host_numba_jit.runtime.abi import CALL_WORDS, Base
from ort_host_numba_jit.runtime.executable import CODE, CallSite, Executable

_CYCLES_PER_TASK = 6000
_TASKS_PER_THREAD = 64
POOL = Driver(), Worker(), Entry(), Bind(), Again()


def pool_modules(target: Target) -> list[Module]:
    return [module_of(each, target) for each in POOL]


def link_executable(
    lowered: Lowered,
    launches: Sequence[Launch | RepeatedLaunches],
    scratch: ScratchPlan,
    weights: Weights,
    compilation: Compilation,
) -> Executable:
    modules = {module.key: module for each in flattened(launches) for module in each.modules}
    objects = compilation.objects([*modules.values(), *pool_modules(compilation.target)])
    code, pool_code = link(objects[: len(modules)]), link(objects[len(modules) :])
    entries = dict(zip(modules, code.entries, strict=True))

    table = _Table(entries, scratch, weights, shares(lowered.threads, _TASKS_PER_THREAD))
    table.words.append(len(launches))
    table.add_calls(launches)

    totals = [
        scratch.total_bytes,
        _most([each.local_bytes for each in flattened(launches)]),
        _most([each.cycles for each in launches]),
        _most(table.tasks),
    ]
    symbolic = {place: word for place, word in enumerate(table.words) if isinstance(word, Size)}
    dimensions = [size for view in lowered.results for size in view.shape]
    distinct = {identity(size): size for size in (*dimensions, *symbolic.values())}
    positions = {key: position for position, key in enumerate(distinct, len(totals))}
    sizes = size_program(lowered.symbols, [*totals, *distinct.values()])
    words = [0 if isinstance(word, Size) else int(word) for word in table.words]
    sized_words = [(place, positions[identity(word)]) for place, word in symbolic.items()]
    shapes = [tuple(positions[identity(size)] for size in view.shape) for view in lowered.results]
    updates = _updated_inputs([each.step for each in launches])
    pairs = zip(lowered.outputs, lowered.results, strict=True)
    outputs = [output._replace(updates=updates.get(view.buffer)) for output, view in pairs]
    work = size_program(lowered.symbols, [figure for each in launches for figure in _work(each.step)])
    sites = [*map(_site, launches)]
    return Executable(
        code, pool_code, lowered.signature, sizes, words, sized_words, table.relocations, sites, outputs, shapes, work
    )


class _Table:
    """The table of calls, as `runtime.abi` and the `Driver` describe it."""

    def __init__(self, entries: Mapping[str, int], scratch: ScratchPlan, weights: Weights, most_tasks: Dim) -> None:
        self.words: list[Dim] = []
        self.relocations: list[tuple[int, str]] = []
        self.tasks: list[Dim] = []
        self._entries = entries
        self._scratch = scratch
        self._weights = weights
        self._most_tasks = most_tasks

    def add_calls(self, launches: Sequence[Launch | RepeatedLaunches]) -> None:
        first = len(self.words)
        self.words += [0] * (CALL_WORDS * len(launches))
        for header, each in zip(count(first, CALL_WORDS), launches):
            if isinstance(each, Launch):
                self._add_call(header, each)
            else:
                self.words[header : header + CALL_WORDS] = 0, len(each.launches), len(self.words)
                self.add_calls(each.launches)

    def _add_call(self, header: int, launch: Launch) -> None:
        start = len(self.words)
        tasks = minimum(launch.units, minimum(launch.cycles // _CYCLES_PER_TASK + 1, self._most_tasks))
        self.words[header : header + CALL_WORDS] = self._entries[launch.module.key], tasks, start
        self.relocations.append((header, CODE))
        self.tasks.append(tasks)
        for position, table in self._add_words([launch.units, tasks, *launch.words]):
            self.words[position] = len(self.words) - start
            self._add_words(table)

    def _add_words(self, words: Sequence[Word]) -> list[tuple[int, list[Word]]]:
        """Gives the tables among them, each with the word that must tell where it starts."""
        tables = []
        for word in words:
            if isinstance(word, View):
                self._add_view(word)
            elif isinstance(word, str):
                self._add_address(word, 0)
            elif isinstance(word, Module):
                self._add_address(CODE, self._entries[word.key])
            elif isinstance(word, list):
                tables.append((len(self.words), word))
                self.words.append(0)
            else:
                self.words.append(word)
        return tables

    def _add_view(self, view: View) -> None:
        buffer, offset = view.buffer, view.offset * view.buffer.dtype.itemsize
        if buffer.is_constant:
            self._weights.keep(buffer)
            self.words.append(Base.ZERO)
            self._add_address(buffer.name, offset)
        elif buffer.argument is None:
            self.words += Base.SCRATCH, self._scratch.offsets[buffer] + offset
        else:
            self.words += Base.ARGUMENTS + buffer.argument, offset

    def _add_address(self, symbol: str, offset: Dim) -> None:
        self.relocations.append((len(self.words), symbol))
        self.words.append(offset)


def _updated_inputs(steps: Sequence[Step]) -> dict[Buffer, int | None]:
    """For a buffer, the argument that its writer can update in place, because nothing else reads that."""
    reads = Counter(view.buffer for step in steps for view in step.reads)
    return {
        out.buffer: past.buffer.argument
        for step in steps
        for out, past in step.in_place
        if reads[past.buffer] == 1 and past.is_contiguous() and past.covers_buffer() and past.buffer.dtype == out.dtype
    }


def _work(step: Step) -> list[Dim]:
    """A view may repeat the elements of its buffer. A lookup reads no more than it gives."""
    moved: dict[bool, Dim] = {False: 0, True: 0}
    for view in {view.buffer: view for view in (*step.reads, *step.writes)}.values():
        count = step.result.out.size if isinstance(step, Gather) else view.size
        moved[view.buffer.is_constant] += minimum(count, view.buffer.size) * view.buffer.dtype.itemsize
    return [step.multiply_adds, moved[False], moved[True]]


def _most(sizes: Sequence[Dim]) -> Dim:
    return reduce(maximum, {identity(size): size for size in (0, *sizes)}.values())


def _site(launch: Launch | RepeatedLaunches) -> CallSite:
    step = launch.step
    subject = " or ".join(node.description for node in step.nodes)
    function = step.function if isinstance(step, UserCall) else ""
    return CallSite(type(step).__name__, [node.name for node in step.nodes], subject, launch.error, function)
