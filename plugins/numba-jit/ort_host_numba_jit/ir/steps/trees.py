"""Tree ensembles."""

from enum import IntEnum

from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps.base import Step
from ort_host_numba_jit.ir.views import View


class TreeField(IntEnum):
    """A walk goes on to the `NEXT` node, or to its sibling if the key is greater. A leaf leads to itself."""

    KEY = 0
    THRESHOLD = 1
    NEXT = 2
    VOTES = 3


class TreeWalk(Step):
    """Combines the votes of all trees for each of `rows`. A unit is one of the `blocks` of the rows.

    A row is first turned into keys, which are unsigned integers in the order of the floats: one for each of `features`,
    or else for each column, with `missing_keys` in the place of NaN. `table` is [pairs of siblings, `TreeField`, 2],
    and a node is the flat position of its first field. `roots` is [groups, trees that are walked together].
    """

    out: View
    rows: View
    features: View | None
    missing_keys: View
    roots: View
    table: View
    depth: int
    first_targets: View | None
    votes: View
    aggregate: str
    blocks: Dim = 1

    @property
    def reads(self) -> list[View]:
        tables = [self.missing_keys, self.roots, self.table, self.votes]
        return [self.rows, *tables, *filter(None, [self.features, self.first_targets])]

    @property
    def writes(self) -> list[View]:
        return [self.out]

    @property
    def key_bytes_per_row(self) -> int:
        return int(self.missing_keys.size) * self.missing_keys.dtype.itemsize
