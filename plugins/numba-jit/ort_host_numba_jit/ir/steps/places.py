"""Steps that, like `Gather`, find their elements at places that are data."""

from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps.base import FusingStep, Step
from ort_host_numba_jit.ir.steps.maps import Lookup
from ort_host_numba_jit.ir.views import View


class Scatter(Step):
    """Each update in turn goes to the element of `out` at its own index, moved on by each lookup.

    It replaces that element, unless an operation combines the two. All views have one shape.
    """

    out: View
    updates: View
    lookups: tuple[Lookup, ...]
    operation: str | None

    @property
    def reads(self) -> list[View]:
        return [self.out, self.updates, *(lookup.indices for lookup in self.lookups)]

    @property
    def writes(self) -> list[View]:
        return [self.out]


class Blend(FusingStep):
    """Each element is a weighted sum of taps: those of `data` at its own index, moved on by a place times `stride`.

    `places` and `weights` have the taps as a further, first axis. The places are not checked. If the one bool in
    `drops_zeros` is true, a tap of weight 0 adds nothing even if it is NaN or infinite.
    """

    data: View
    places: View
    weights: View
    drops_zeros: View
    stride: Dim

    @property
    def operands(self) -> list[View]:
        return [self.data, self.places, self.weights, self.drops_zeros]


class AlignRegions(FusingStep):
    """Pools bilinear samples in each bin of each region. A sample outside the image is 0.

    The result is [regions, rows, columns, channels], and `images` [batch, height, width, channels] is not empty.
    `corners` is [regions, 4], with the left, top, width and height of each, and `owners` has their images.
    A bin has `samples` along each axis, or if that is 0 one for each pixel.
    """

    images: View
    corners: View
    owners: View
    samples: int
    takes_peak: bool

    @property
    def operands(self) -> list[View]:
        return [self.images, self.corners, self.owners]


class PoolBags(FusingStep):
    """Each row of the result combines those rows of `table` that a slice of `indices` names, each times its factor.

    `starts` and `ends` have the bounds of the slices, which lie within `indices`.
    """

    table: View
    indices: View
    starts: View
    ends: View
    factors: View | None
    operation: str

    @property
    def operands(self) -> list[View]:
        return [self.table, self.indices, self.starts, self.ends, *filter(None, [self.factors])]
