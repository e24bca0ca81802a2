"""Small unsigned codes, packed into a stream of bits with the least significant first."""

import numpy as np

from ort_host.sdk import Array, Compute, InvalidArgument, OpKernelInfo, Record, normalize_axis, numpy_dtype
from ort_host_cpu.operands import scalar
from ort_host_cpu.pacing import uncut
from ort_host_cpu.registry import kernels


class _Grouping(Record):
    """`size` codes are the digits of one number in base `radix`."""

    radix: int
    size: int

    @property
    def bits(self) -> int:
        return int(self.radix**self.size - 1).bit_length()

    @property
    def place_values(self) -> Array:
        return self.radix ** np.arange(self.size, dtype=np.int64)

    def groups(self, codes: int) -> int:
        return -(-codes // self.size)

    def words(self, codes: int, word_bytes: int) -> int:
        return -(-self.groups(codes) * self.bits // (8 * word_bytes))


def _grouping(info: OpKernelInfo) -> _Grouping:
    match [info.attributes.get(name) for name in ("bits", "radix", "group_size")]:
        case [int(bits), None, None] if 1 <= bits <= 8:
            return _Grouping(2**bits, 1)
        case [None, int(radix), int(size)] if 2 <= radix <= 256 and 0 < size < 63 and radix**size < 2**63:
            return _Grouping(radix, size)
    raise InvalidArgument("give either bits from 1 to 8, or a radix from 2 to 256 and a group_size that fits 63 bits")


@kernels.factory("Pack", since=29)
def pack(info: OpKernelInfo, *, axis: int, output_type: int) -> Compute:
    grouping, word = _grouping(info), numpy_dtype(output_type)

    @uncut
    def compute(x: Array) -> Array:
        codes = np.moveaxis(x, normalize_axis(axis, x.ndim), -1)
        *rows, count = codes.shape
        groups = grouping.groups(count)
        digits = _lengthened(codes, groups * grouping.size).reshape(*rows, groups, grouping.size)
        numbers = (digits @ grouping.place_values).astype("<i8")[..., None]
        bits = np.unpackbits(numbers.view(np.uint8), -1, grouping.bits, "little")
        stream = np.packbits(bits.reshape(*rows, groups * grouping.bits), -1, "little")
        whole_words = _lengthened(stream, grouping.words(count, word.itemsize) * word.itemsize)
        return np.moveaxis(whole_words.view(word.newbyteorder("<")).astype(word, copy=False), -1, axis)

    return compute


@kernels.factory("Unpack", since=29)
def unpack(info: OpKernelInfo, *, axis: int) -> Compute:
    grouping = _grouping(info)

    @uncut
    def compute(x: Array, wanted: Array) -> Array:
        words = np.ascontiguousarray(np.moveaxis(x, normalize_axis(axis, x.ndim), -1), x.dtype.newbyteorder("<"))
        count, (*rows, length) = scalar(wanted, "count"), words.shape
        if count < 0 or length != grouping.words(count, x.itemsize):
            raise InvalidArgument(f"{length} words of {x.dtype} are not what {count} codes take")
        groups = grouping.groups(count)
        bits = np.unpackbits(words.view(np.uint8), -1, groups * grouping.bits, "little")
        octets = np.packbits(bits.reshape(*rows, groups, grouping.bits), -1, "little")
        digits = _lengthened(octets, 8).view("<i8") // grouping.place_values % grouping.radix
        codes: Array = digits.astype(np.uint8).reshape(*rows, groups * grouping.size)
        return np.moveaxis(codes[..., :count], -1, axis)

    return compute


def _lengthened(x: Array, length: int) -> Array:
    padded = np.zeros((*x.shape[:-1], length), x.dtype)
    padded[..., : x.shape[-1]] = x
    return padded
