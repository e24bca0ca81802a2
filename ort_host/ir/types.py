"""The types of the values that flow through a graph."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from ort_host._process.caching import cached_property
from ort_host._process.imports import late_import
from ort_host._process.records import Record
from ort_host.errors import InvalidGraph

if TYPE_CHECKING:
    import numpy.typing as npt

Array: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Dimension: TypeAlias = int | str | None

MAX_RANK = 64  # NumPy's.

# `onnx.TensorProto`'s element types, by their codes. Text names a type of ml_dtypes, which few models need imported.
_ELEMENTS: dict[int, tuple[str, type | str]] = {
    1: ("float", np.float32),
    2: ("uint8", np.uint8),
    3: ("int8", np.int8),
    4: ("uint16", np.uint16),
    5: ("int16", np.int16),
    6: ("int32", np.int32),
    7: ("int64", np.int64),
    8: ("string", object),
    9: ("bool", np.bool_),
    10: ("float16", np.float16),
    11: ("double", np.float64),
    12: ("uint32", np.uint32),
    13: ("uint64", np.uint64),
    14: ("complex64", np.complex64),
    15: ("complex128", np.complex128),
    16: ("bfloat16", "bfloat16"),
    17: ("float8e4m3fn", "float8_e4m3fn"),
    18: ("float8e4m3fnuz", "float8_e4m3fnuz"),
    19: ("float8e5m2", "float8_e5m2"),
    20: ("float8e5m2fnuz", "float8_e5m2fnuz"),
    21: ("uint4", "uint4"),
    22: ("int4", "int4"),
    23: ("float4e2m1", "float4_e2m1fn"),
    24: ("float8e8m0", "float8_e8m0fnu"),
    25: ("uint2", "uint2"),
    26: ("int2", "int2"),
    27: ("float6e2m3", "float6_e2m3fn"),
    28: ("float6e3m2", "float6_e3m2fn"),
}
_CODES: dict[DType | str, int] = {
    scalar if isinstance(scalar, str) else np.dtype(scalar): code for code, (_, scalar) in _ELEMENTS.items()
}


class _HalfFloats:
    def __contains__(self, dtype: DType | None) -> bool:
        return dtype is not None and dtype.type.__name__ in ("float16", "bfloat16")


HALF_FLOATS = _HalfFloats()


def as_dtype(spelling: npt.DTypeLike) -> DType:
    """`np.dtype`, which knows such names as "bfloat16" only once ml_dtypes is imported."""
    if isinstance(spelling, str) and spelling in _CODES:
        late_import("ml_dtypes")
    return np.dtype(spelling)


def numpy_dtype(element_type: int) -> DType:
    """The NumPy dtype for an `onnx.TensorProto` element type. Strings have the object dtype."""
    if element_type not in _ELEMENTS:
        raise InvalidGraph(f"{element_type} is not an ONNX element type")
    return as_dtype(_ELEMENTS[element_type][1])


def element_type(dtype: npt.DTypeLike) -> int:
    """The `onnx.TensorProto` element type for a NumPy dtype."""
    return _CODES[_key(as_dtype(dtype))]


def element_name(dtype: DType | None) -> str:
    """What ONNX calls a dtype: `float` for float32."""
    if dtype is None:
        return "?"
    return _ELEMENTS[element_type(dtype)][0] if _key(dtype) in _CODES else str(dtype)


def _key(dtype: DType) -> DType | str:
    return dtype.type.__name__ if dtype.type.__module__ == "ml_dtypes" else dtype


class ValueType(Record):
    """A value's type, as far as it is known. `ValueType()` knows nothing.

    A tensor has a `dtype` and a `shape`. A sequence or an optional has an `element`; a map has keys of `dtype` and
    values of `element`. A shape is a hint: no result and no memory access may depend on it.
    """

    dtype: DType | None = None
    shape: tuple[Dimension, ...] | None = None
    kind: Literal["tensor", "seq", "map", "optional"] = "tensor"
    element: ValueType | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", as_dtype(self.dtype))

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        if self.kind == "tensor":
            return f"tensor({element_name(self.dtype)})"
        if self.kind == "map":
            return f"map({element_name(self.dtype)},{self.element})"
        return f"{self.kind}({self.element})"

    @property
    def is_known(self) -> bool:
        """Whether everything but the shapes is known."""
        return self.dtype is not None if self.element is None else self.element.is_known


UNKNOWN = ValueType()


def without_shape(value_type: ValueType) -> ValueType:
    return replace(value_type, shape=None, element=value_type.element and without_shape(value_type.element))
