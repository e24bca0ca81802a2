"""The operators of ai.onnx.ml that prepare features: they scale them, fill them in, or translate categories."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.ir.graph import Node
from ort_host.ir.types import Array, DType

_LISTS = {"strings": object, "int64s": np.int64, "floats": np.float32, "tensor": None}
_DEFAULTS = {"O": "default_string", "i": "default_int64", "f": "default_float"}


class FeatureScaling(Record, eq=False):
    """Scaler gives `(x - offsets) * scales` in float32. Each has one number, or one for each feature."""

    offsets: Array
    scales: Array

    @classmethod
    def of(cls, node: Node) -> FeatureScaling:
        offsets, scales = node.attributes.get("offset", [0]), node.attributes.get("scale", [1])
        return cls(np.array(offsets, np.float32).squeeze(), np.array(scales, np.float32).squeeze())

    def check(self, shape: Sequence[object]) -> None:
        """Refuses an input with other features."""
        for name, values in (("offset", self.offsets), ("scale", self.scales)):
            if values.shape not in ((), tuple(shape[-1:])):
                raise InvalidArgument(f"{name} has {values.size} entries, which do not fit an input of shape {shape}")


class Imputation(Record, eq=False):
    """Imputer puts `values` in the place of `replaced`, which may be NaN."""

    replaced: float
    values: Array

    @classmethod
    def of(cls, node: Node) -> Imputation:
        floats, integers = (node.attributes.get(f"imputed_value_{kind}") for kind in ("floats", "int64s"))
        if bool(floats) == bool(integers):
            raise InvalidArgument("give either imputed_value_floats or imputed_value_int64s")
        replaced = node.attributes["replaced_value_float" if floats else "replaced_value_int64"]
        return cls(replaced, np.array(floats or integers))

    def values_for(self, shape: Sequence[object], dtype: DType) -> Array:
        """Like onnxruntime, it uses the first value throughout unless there is one for each feature."""
        if dtype.kind != self.values.dtype.kind:
            raise InvalidArgument(f"the input is {dtype}, so the imputed values must be of that kind too")
        return np.asarray(self.values if tuple(shape[-1:]) == self.values.shape else self.values[0]).astype(dtype)


class Encoding(Record, eq=False):
    """Each of `keys` stands for one of `values`, whose last entry is for all else, unless that `is_refused`.

    Of equal keys the last one counts, and NaN equals NaN. The values of OneHotEncoder are the columns that get a 1.
    """

    keys: Array
    values: Array
    is_refused: bool = False

    @classmethod
    def of(cls, node: Node, *, from_strings: bool = False) -> Encoding:
        """Reads OneHotEncoder, LabelEncoder or CategoryMapper. The older ones work in either direction."""
        attributes = node.attributes
        if node.op_type == "OneHotEncoder":
            categories = _listed(node, "cats")
            return cls(categories, np.append(np.arange(len(categories)), -1), not attributes["zeros"])
        if node.op_type == "LabelEncoder" and node.version >= 2:
            return cls._with_default(node, _listed(node, "keys"), _listed(node, "values"))
        is_mapper = node.op_type == "CategoryMapper"
        strings = np.array(attributes.get("cats_strings" if is_mapper else "classes_strings", ()), object)
        integers = np.array(attributes.get("cats_int64s", ()) if is_mapper else range(len(strings)), np.int64)
        return cls._with_default(node, *((strings, integers) if from_strings else (integers, strings)))

    @classmethod
    def _with_default(cls, node: Node, keys: Array, values: Array) -> Encoding:
        if len(keys) != len(values):
            raise InvalidArgument(f"there are {len(keys)} keys, but {len(values)} values")
        default = np.array(node.attributes.get("default_tensor", node.attributes[_DEFAULTS[values.dtype.kind]]))
        if default.size != 1:
            raise InvalidArgument(f"default_tensor must hold one value, but holds {default.size}")
        return cls(keys, np.append(values, default.astype(values.dtype)))


def _listed(node: Node, prefix: str) -> Array:
    """The one attribute that is given of `prefix_strings`, `prefix_int64s` and so on."""
    given = [suffix for suffix in _LISTS if f"{prefix}_{suffix}" in node.attributes]
    filled = [suffix for suffix in given if len(node.attributes[f"{prefix}_{suffix}"])] or given
    if len(filled) != 1:
        raise InvalidArgument(f"exactly one of the attributes {prefix}_* must be given, but {len(filled)} are")
    return np.asarray(node.attributes[f"{prefix}_{filled[0]}"], _LISTS[filled[0]]).ravel()
