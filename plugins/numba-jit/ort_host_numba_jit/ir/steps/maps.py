"""Steps that compute or move each element by itself."""

from ort_host.sdk import Record
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.formulas import Formula
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps.base import FusingStep, Step
from ort_host_numba_jit.ir.types import compute_type
from ort_host_numba_jit.ir.views import View


class Map(FusingStep):
    """One loop over any number of element-wise operations, of which a copy is the shortest. Nothing is `Computed`."""


class TransposingMap(FusingStep):
    """A `Map` over square blocks of the last two axes. What runs down the columns is first transposed in the cache."""

    @staticmethod
    def transposes(view: View) -> bool:
        """Whether an operand runs down the columns, in elements of which a vector register holds a row."""
        down, across = view.strides[-2:]
        fills_lanes = compute_type(view.dtype).name in ("float32", "int32", "uint32", "int8", "uint8")
        return fills_lanes and is_fixed(down, 1) and not (is_fixed(across, 0) or is_fixed(across, 1))


class Count(FusingStep):
    """0, 1, 2 and so on."""


class WriteSizes(Step):
    """Stores the results of shape arithmetic, where they are needed as a tensor. A float32 is given as its bits."""

    out: View
    sizes: tuple[Dim, ...]

    @property
    def reads(self) -> list[View]:
        return []

    @property
    def writes(self) -> list[View]:
        return [self.out]


class Stripes(Record, eq=False):
    """`count` runs of `length` elements, `period` apart."""

    start: Dim
    count: Dim
    period: Dim
    length: Dim


class Border(Step):
    """Fills the edge of a padded buffer, whose interior another step writes.

    `out` is the start of that buffer, and `value` the same for every element.
    """

    out: View
    value: Formula
    stripes: tuple[Stripes, ...]

    @property
    def reads(self) -> list[View]:
        return self.value.views

    @property
    def writes(self) -> list[View]:
        return [self.out]


class Lookup(Record, eq=False):
    """Indices into an axis of `size` elements that lie `stride` apart. Negative ones are wrong unless it `wraps`."""

    indices: View
    size: Dim
    stride: Dim
    wraps: bool = True


class Gather(FusingStep):
    """Each element is the one of `data` at its own index, moved on by each lookup. All views have one shape."""

    data: View
    lookups: tuple[Lookup, ...]

    @property
    def operands(self) -> list[View]:
        return [self.data, *(lookup.indices for lookup in self.lookups)]


class UserCall(Step):
    """Calls the user's compiled function whose symbol is `function`. All views are contiguous."""

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    function: str

    @property
    def reads(self) -> list[View]:
        return list(self.inputs)

    @property
    def writes(self) -> list[View]:
        return list(self.outputs)
