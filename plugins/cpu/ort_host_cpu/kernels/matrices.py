"""Products of matrices."""

import math
from functools import partial

import numpy as np

from ort_host.sdk import Array, Compute, Fail, InvalidArgument, OpKernelInfo
from ort_host_cpu.precision import widen
from ort_host_cpu.registry import kernels
from ort_host_cpu.weights import with_prepared_weights


@kernels.factory("MatMul", since=1)
def prepared_matmul(info: OpKernelInfo) -> Compute:
    return with_prepared_weights(info, matmul, 1)


def matmul(a: Array, b: Array) -> Array:
    if a.dtype.char in "fd":
        return _blas_product(a, b)
    if a.dtype.kind in "iu":
        return integer_product(a, b).astype(a.dtype, copy=False)
    return _blas_product(widen(a), widen(b)).astype(a.dtype)


def integer_product(a: Array, b: Array) -> Array:
    """The product modulo 2**64, as int64. It goes through BLAS if no partial sum can leave a float's exact range."""
    bound = _magnitude(a) * _magnitude(b) * math.prod(a.shape[-1:])
    carrier = np.float32 if bound <= 2**24 else np.float64 if bound <= 2**53 else np.int64
    return _blas_product(a.astype(carrier), b.astype(carrier)).astype(np.int64, copy=False)


def _magnitude(x: Array) -> int:
    return max(int(x.max(initial=0)), -int(x.min(initial=0)))


def _blas_product(a: Array, b: Array) -> Array:
    product: Array
    try:
        if a.ndim > 2 and b.ndim == 2 and a.size:
            product = (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
        else:
            product = a @ b
    except ValueError:
        raise Fail(f"cannot multiply tensors of shapes {list(a.shape)} and {list(b.shape)}") from None
    return product


@kernels.factory("Gemm", since=1)
def prepared_gemm(info: OpKernelInfo, *, alpha: float, beta: float, transA: int, transB: int) -> Compute:
    return with_prepared_weights(info, partial(gemm, alpha=alpha, beta=beta, transA=transA, transB=transB), 1)


def gemm(a: Array, b: Array, c: Array | None = None, *, alpha: float, beta: float, transA: int, transB: int) -> Array:
    if b.ndim != 2:
        raise InvalidArgument(f"B must be a matrix, but has shape {list(b.shape)}")
    left = a.mT if transA and a.ndim > 1 else a
    y = np.asarray(matmul(widen(left), widen(b.T if transB else b)))
    if alpha != 1:
        y = _scaled(y, alpha)
    if c is not None and beta != 0:
        addend = widen(c) if beta == 1 else _scaled(widen(c), beta)
        y = np.asarray(y, np.promote_types(y.dtype, addend.dtype))
        try:
            y += addend
        except ValueError:
            raise Fail(f"C of shape {list(c.shape)} does not broadcast to the product's {list(y.shape)}") from None
    return y.astype(a.dtype, copy=False)


def _scaled(x: Array, factor: float) -> Array:
    """Integers stay exact under a whole factor."""
    if x.dtype.kind in "iu" and float(factor).is_integer():
        return np.asarray(x * np.array(int(factor)).astype(x.dtype))
    return x * factor


@kernels.op("Einsum", since=12)
def einsum(*operands: Array, equation: str) -> Array:
    equation = equation.replace(" ", "")
    terms, arrow, output = equation.partition("->")
    sums_ellipsis = arrow and "..." in terms and "..." not in output
    try:
        y = np.einsum(f"{terms}->...{output}" if sums_ellipsis else equation, *map(widen, operands), optimize=True)
    except (ValueError, IndexError, KeyError) as error:
        shapes = [list(operand.shape) for operand in operands]
        raise InvalidArgument(f"the equation '{equation}' does not fit the shapes {shapes}: {error}") from None
    if sums_ellipsis:
        y = y.sum(axis=tuple(range(y.ndim - len(output))))
    return np.asarray(y).astype(operands[0].dtype, copy=False)


@kernels.op("Det", since=11)
def determinant(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise InvalidArgument(f"the input must hold square matrices, but has shape {list(x.shape)}")
    return np.asarray(np.linalg.det(widen(x))).astype(x.dtype, copy=False)
