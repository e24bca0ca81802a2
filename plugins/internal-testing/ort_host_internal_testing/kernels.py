"""Registry kernels for the simulated device: a plain one, one with an input and one with an output on the CPU."""

from functools import cache

import numpy as np

from ort_host.sdk import Array, Compute, DeviceTensor, KernelRegistry, OpKernelInfo, reshaped
from ort_host_internal_testing.device import Stream


@cache
def kernels_of(provider_type: str) -> KernelRegistry:
    kernels = KernelRegistry(provider_type, opsets={"": 29})
    kernels.factory("Add", since=7)(add)
    kernels.op("Reshape", since=5, cpu_inputs=[1])(reshape)
    kernels.op("Shape", since=1, cpu_outputs=[0])(shape)
    return kernels


def add(info: OpKernelInfo) -> Compute:
    stream: Stream = info.execution_handle
    return lambda a, b: stream.store(np.asarray(stream.load(a) + stream.load(b)))


def reshape(data: DeviceTensor, sizes: Array, *, allowzero: int = 0) -> DeviceTensor:
    return data.reshape(reshaped(data.shape, sizes.tolist(), bool(allowzero)))


def shape(data: DeviceTensor, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(data.shape[start:end], np.int64)
