"""Hashes of features and of n-grams."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ort_host.sdk import Array, Compute, InvalidArgument, OpKernelInfo, Record
from ort_host_cpu.kernels.microsoft.packed_batches import captured_counts, sequence_spans
from ort_host_cpu.operands import scalar
from ort_host_cpu.pacing import stoppable
from ort_host_cpu.registry import MICROSOFT, kernels


@kernels.op("MurmurHash3", since=1, domain=MICROSOFT)
def murmur_hash(x: Array, *, seed: int, positive: int) -> Array:
    """Of the bytes of each number, or of each string in UTF-8."""
    if x.dtype.hasobject:
        keys = [text.encode() for text in x.flat]
        lengths, hashes = np.array([*map(len, keys)], np.intp), np.empty(x.size, np.uint32)
        order = np.argsort(lengths, kind="stable")
        for group in stoppable(np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1) if keys else ()):
            joined = np.frombuffer(b"".join(keys[place] for place in group), np.uint8)
            hashes[group] = _murmur(joined.reshape(len(group), lengths[group[0]]), seed)
    else:
        hashes = _murmur(np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8), seed)
    return hashes.reshape(x.shape).view(np.uint32 if positive else np.int32)


def _murmur(keys: Array, seed: int) -> Array:
    """The 32-bit variant, of each row of bytes."""
    count, length = keys.shape
    words = np.pad(keys, ((0, 0), (0, -length % 4))).view("<u4")
    state = np.full(count, seed % 2**32, np.uint32)
    for position, word in enumerate((_rotated(words * 0xCC9E2D51, 15) * 0x1B873593).T):
        state ^= word
        if position < length // 4:
            state = _rotated(state, 13) * 5 + 0xE6546B64
    state ^= length
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    return state


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> (32 - bits)


class _NGramHasher(Record):
    """For each order from 2 up, `heads` remainders of one mix of the latest tokens."""

    order: int
    heads: int
    filler: int
    reset: int | None
    multipliers: Array
    sizes: Array
    offsets: Array | None

    @classmethod
    def of(
        cls, info: OpKernelInfo, multipliers: Array, sizes: Array, offsets: Array | None, eos: Array | None
    ) -> "_NGramHasher":
        order, heads = (info.get_attribute(name, int) for name in ("max_ngram_size", "n_head_per_ngram"))
        if order < 2 or len(multipliers) < order or sizes.shape != ((order - 1) * heads,) or np.any(sizes < 1):
            raise InvalidArgument(f"{order}-grams need {order} multipliers and {(order - 1) * heads} positive sizes")
        end = None if eos is None else scalar(eos, "eos_token_id")
        filler = info.get_attribute("pad_id", int) if end is None else end
        return cls(order, heads, filler, end if info.attributes["reset_on_eos"] else None, multipliers, sizes, offsets)

    def with_past(self, new: Array, pasts: Array | None, sequence: int, filler: Any) -> Array:
        past = np.full(self.order - 1, filler, new.dtype) if pasts is None else pasts[sequence]
        if past.shape != (self.order - 1,):
            raise InvalidArgument(f"the past must hold {self.order - 1} ids of each sequence, not {list(past.shape)}")
        return np.concatenate([past, new])

    def hashes(self, ids: Array, segments: Array | None) -> Array:
        """Both start with the past."""
        if len(ids) < self.order:
            return np.empty((0, len(self.sizes)), ids.dtype)
        grams = sliding_window_view(ids, self.order)[:, ::-1].copy()
        is_cut = np.zeros_like(grams[:, 1:], bool) if self.reset is None else grams[:, 1:] == self.reset
        if segments is not None:
            is_cut |= np.diff(sliding_window_view(segments, self.order)[:, ::-1]) != 0
        grams[:, 1:][np.logical_or.accumulate(is_cut, axis=1)] = self.filler
        mixes = np.bitwise_xor.accumulate(grams * self.multipliers[: self.order], axis=1, dtype=ids.dtype)
        found: Array = mixes[:, 1:].repeat(self.heads, axis=1) % self.sizes
        return found if self.offsets is None else found + self.offsets

    def latest(self, histories: Sequence[Array], dtype: Any) -> Array:
        return np.array([history[1 - self.order :] for history in histories], dtype).reshape(-1, self.order - 1)


@kernels.factory("NGramHashMapping", since=1, domain=MICROSOFT)
def ngram_hash_mapping(info: OpKernelInfo) -> Compute:
    def compute(
        ids: Array,
        multipliers: Array,
        sizes: Array,
        past: Array | None = None,
        offsets: Array | None = None,
        eos: Array | None = None,
        segments: Array | None = None,
    ) -> tuple[Array, Array]:
        hasher = _NGramHasher.of(info, multipliers, sizes, offsets, eos)
        histories = [hasher.with_past(row, past, n, hasher.filler) for n, row in enumerate(ids)]
        y = np.empty((*ids.shape, len(sizes)), ids.dtype)
        for n, history in stoppable(enumerate(histories)):
            own = None if segments is None else hasher.with_past(segments[n], None, n, segments[n, :1].sum())
            y[n] = hasher.hashes(history, own)
        return y, hasher.latest(histories, ids.dtype)

    return compute


@kernels.factory("VarlenNGramHashMapping", since=1, domain=MICROSOFT)
def packed_ngram_hash_mapping(info: OpKernelInfo, *, pad_id: int, state_update_capacity: int) -> Compute:
    def compute(
        ids: Array,
        multipliers: Array,
        sizes: Array,
        bounds: Array,
        past: Array | None = None,
        offsets: Array | None = None,
        eos: Array | None = None,
        segments: Array | None = None,
        past_segments: Array | None = None,
        captures: Array | None = None,
    ) -> tuple[Array, ...]:
        hasher, spans = _NGramHasher.of(info, multipliers, sizes, offsets, eos), sequence_spans(bounds, len(ids))
        labels = np.zeros(len(ids), np.int32) if segments is None else segments
        histories = [hasher.with_past(ids[span], past, n, hasher.filler) for n, span in enumerate(spans)]
        parts = [
            hasher.with_past(labels[span], past_segments, n, labels[span][:1].sum()) for n, span in enumerate(spans)
        ]
        y = np.empty((len(ids), len(sizes)), ids.dtype)
        updates = np.full((len(spans), state_update_capacity, hasher.order - 1), pad_id, ids.dtype)
        for n, count in stoppable(enumerate(captured_counts(captures, spans, state_update_capacity))):
            y[spans[n]] = hasher.hashes(histories[n], None if segments is None else parts[n])
            updates[n, :count] = sliding_window_view(histories[n], hasher.order - 1)[1 : 1 + count]
        return y, hasher.latest(histories, ids.dtype), hasher.latest(parts, np.int32), updates

    return compute
