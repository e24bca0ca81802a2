"""Chooses among a node's kernels at run time, where its input types were unknown when planning."""

from collections.abc import Sequence
from typing import Any

from ort_host import errors
from ort_host.sdk import Compute, OpKernelInfo, ValueType


def dispatch_on_types(infos: Sequence[OpKernelInfo], computes: Sequence[Compute]) -> Compute:
    node, kernels = infos[0].node, [info.kernel_def for info in infos]
    known = all(value_type.is_known for name, value_type in zip(node.inputs, infos[0].input_types, strict=True) if name)
    if known or not kernels[0].type_constraints:
        return computes[0]

    def dispatch(*inputs: Any) -> Any:
        types = [ValueType(getattr(value, "dtype", None)) for value in inputs[: len(node.inputs)]]
        for kernel, compute in zip(kernels, computes, strict=True):
            if kernel.accepts(node, types):
                return compute(*inputs)
        raise errors.NotImplemented(f"there is no kernel for the input types {', '.join(map(str, types))}")

    return dispatch
