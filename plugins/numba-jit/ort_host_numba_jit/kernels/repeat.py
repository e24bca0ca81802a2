"""A `Repeat` has no kernel of its own. The pool's driver makes the calls of its steps, so threads share each."""

from collections.abc import Sequence

from ort_host.sdk import Record
from ort_host_numba_jit.ir.sizes import Dim, maximum, minimum
from ort_host_numba_jit.ir.steps import Repeat, Turn
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.kernel import Launch, emits
from ort_host_numba_jit.kernels.pool import LEAVE
from ort_host_numba_jit.llvm import Builder, Index

_CYCLES_PER_CALL = 50
_MOST_COUNTED = 1 << 30  # Two such numbers have a product that fits a word.


@emits(Turn)
class TurnKernel:
    def __init__(self, step: Turn, a: Arguments) -> None:
        self.counter, self.condition = (a.tensor(view.insert(0)).start for view in step.reads)
        self.trips = a.argument(step.trips)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        turn = self.counter[0] + 1
        with k.when((turn >= self.trips) | ~self.condition[0]):
            k.fail(LEAVE)
        self.counter[0] = turn


class RepeatedLaunches(Record, eq=False):
    step: Repeat
    launches: Sequence[Launch]

    @property
    def cycles(self) -> Dim:
        turn = sum(each.cycles + _CYCLES_PER_CALL for each in self.launches)
        return minimum(maximum(self.step.turn.trips, 0), _MOST_COUNTED) * minimum(turn, _MOST_COUNTED)

    @property
    def error(self) -> str:
        """A status does not tell which of the kernels it comes from."""
        return " or ".join(dict.fromkeys(each.error.replace("{}", "{0}") for each in self.launches if each.error))


def flattened(launches: Sequence[Launch | RepeatedLaunches]) -> list[Launch]:
    return [inner for each in launches for inner in ([each] if isinstance(each, Launch) else each.launches)]
