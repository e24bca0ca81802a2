"""How GroupQueryAttention stores its keys and values."""

from typing import TypeVar

import numpy as np

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.graph import Node
from ort_host.ir.types import Array, DType

_Count = TypeVar("_Count", int, Array)

_QUANTIZATIONS = ("PER_TENSOR", "PER_CHANNEL")


class CacheForm(Record):
    """`bits` is 0 for floats. Otherwise a cache holds `round(x / scale)`, and attention reads even new rows from it.

    A scale serves the whole cache, or one element of one head. Codes of 8 bits are int8. Those of 4 have 8 added, and
    lie two to a uint8, the first in the low bits.

    `window` is 0 for a cache that keeps every token, and else how many of the latest it keeps at least.
    """

    bits: int = 0
    window: int = 0

    @classmethod
    def of(cls, node: Node) -> "CacheForm":
        attributes = node.attributes
        kinds, bits = (attributes["k_quant_type"], attributes["v_quant_type"]), attributes["kv_cache_bit_width"]
        if kinds == ("NONE", "NONE"):
            bits = 0
        elif not all(kind in _QUANTIZATIONS for kind in kinds):
            raise InvalidArgument(f"k_quant_type and v_quant_type must both be NONE or of {_QUANTIZATIONS}: {kinds}")
        elif bits not in (4, 8) or sum(map(bool, node.inputs[12:14])) < 2:
            raise InvalidArgument("a quantized cache needs k_scale, v_scale and a kv_cache_bit_width of 4 or 8")
        if not attributes["sliding_window_cache"]:
            return cls(bits)
        if attributes["local_window_size"] < 1 or sum(map(bool, node.inputs[3:5])) < 2:
            raise InvalidArgument("sliding_window_cache needs past_key, past_value and a positive local_window_size")
        if attributes["qk_output"]:
            raise NotImplementedError("'qk_output' is not supported with sliding_window_cache")
        return cls(bits, attributes["local_window_size"])

    @property
    def code_type(self) -> DType:
        return np.dtype(np.int8 if self.bits == 8 else np.uint8)

    def evicted(self, tokens: _Count, capacity: int) -> _Count:
        """The position of a cache's first row after so many tokens. A full one drops all that the window lets it."""
        if capacity < self.window:
            raise InvalidArgument(f"a cache of {capacity} tokens cannot hold a window of {self.window}")
        if not self.window:
            return tokens * 0
        stride = capacity - self.window + 1
        dropped: _Count = (tokens > capacity) * -((capacity - tokens) // stride) * stride
        return dropped
