"""The kinds of step, by family."""

from ort_host_numba_jit.ir.steps.attention import Append, Attention, Cache, Decode, JoinParts
from ort_host_numba_jit.ir.steps.base import FusingStep, Origin, ReadingStep, Step
from ort_host_numba_jit.ir.steps.maps import (
    Border,
    Count,
    Gather,
    Lookup,
    Map,
    Stripes,
    TransposingMap,
    UserCall,
    WriteSizes,
)
from ort_host_numba_jit.ir.steps.orders import Accumulate, Suppress, TopK
from ort_host_numba_jit.ir.steps.places import AlignRegions, Blend, PoolBags, Scatter
from ort_host_numba_jit.ir.steps.products import (
    BlockProduct,
    Blocks,
    Dots,
    ExpertProduct,
    IntegerBlockProduct,
    Product,
    QuantizeBlocks,
    ShallowProduct,
    ThinBlockProduct,
)
from ort_host_numba_jit.ir.steps.recurrence import Cell, GruCell, IntegerRecurrence, LstmCell, Recurrence
from ort_host_numba_jit.ir.steps.reductions import Extremes, Normalize, Reduce, Softmax
from ort_host_numba_jit.ir.steps.repeats import Barrier, Repeat, Turn
from ort_host_numba_jit.ir.steps.selection import Distinct, Locate
from ort_host_numba_jit.ir.steps.signals import Fourier
from ort_host_numba_jit.ir.steps.similarities import Coupling, Decisions, Distances, Search
from ort_host_numba_jit.ir.steps.states import LinearAttention
from ort_host_numba_jit.ir.steps.tables import ByTable
from ort_host_numba_jit.ir.steps.trees import TreeField, TreeWalk
from ort_host_numba_jit.ir.steps.windows import ByPatches, CodeStencil, IntegerWinograd, Stencil, Winograd, patch_count

__all__ = [
    "Accumulate",
    "AlignRegions",
    "Append",
    "Attention",
    "Barrier",
    "Blend",
    "BlockProduct",
    "Blocks",
    "Border",
    "ByPatches",
    "ByTable",
    "Cache",
    "Cell",
    "CodeStencil",
    "Count",
    "Coupling",
    "Decisions",
    "Decode",
    "Distances",
    "Distinct",
    "Dots",
    "ExpertProduct",
    "Extremes",
    "Fourier",
    "FusingStep",
    "Gather",
    "GruCell",
    "IntegerBlockProduct",
    "IntegerRecurrence",
    "IntegerWinograd",
    "JoinParts",
    "LinearAttention",
    "Locate",
    "Lookup",
    "LstmCell",
    "Map",
    "Normalize",
    "Origin",
    "PoolBags",
    "Product",
    "QuantizeBlocks",
    "ReadingStep",
    "Recurrence",
    "Reduce",
    "Repeat",
    "Scatter",
    "Search",
    "ShallowProduct",
    "Softmax",
    "Stencil",
    "Step",
    "Stripes",
    "Suppress",
    "ThinBlockProduct",
    "TopK",
    "TransposingMap",
    "TreeField",
    "TreeWalk",
    "Turn",
    "UserCall",
    "Winograd",
    "WriteSizes",
    "patch_count",
]
