"""What a search forbids or discourages."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ort_host.sdk import Array, Record
from ort_host_cpu.kernels.microsoft.tokens import repeating_tokens

FORBIDDEN = np.finfo(np.float32).min

_LATEST_FIRST_TIMESTAMP = 50


class Rules(Record):
    """The masks are 0 for a token that is forbidden: always, or as the first of one sequence."""

    attributes: Mapping[str, Any]
    prompt_length: int
    min_length: int
    repetition_penalty: float
    vocab_mask: Array | None
    prefix_mask: Array | None
    temperature: float = 1.0
    has_timestamps: bool = False

    def apply(self, scores: Array, sequences: Array) -> None:
        length = sequences.shape[1]
        if self.repetition_penalty != 1:
            seen = np.take_along_axis(scores, sequences, 1)
            penalised = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
            np.put_along_axis(scores, sequences, penalised, 1)
        if (size := self.attributes["no_repeat_ngram_size"]) > 0:
            scores[repeating_tokens(sequences, size)] = FORBIDDEN
        if self.vocab_mask is not None:
            scores[:, self.vocab_mask == 0] = FORBIDDEN
        if self.prefix_mask is not None and length == self.prompt_length:
            scores[self.prefix_mask.repeat(len(scores) // len(self.prefix_mask), 0) == 0] = FORBIDDEN
        if length < self.min_length:
            scores[:, self.attributes["eos_token_id"]] = FORBIDDEN
        if self.temperature > 0:
            scores /= self.temperature
        for row, sequence in zip(scores, sequences, strict=True) if self.has_timestamps else ():
            self._keep_timestamps_in_order(row, sequence)

    def _keep_timestamps_in_order(self, scores: Array, sequence: Array) -> None:
        """Whisper's timestamps are the last tokens of its vocabulary. They come in pairs after the first, and rise."""

        def forbid(*names: str) -> None:
            scores[[token for name in names if (token := self.attributes.get(f"{name}_token_id", -1)) >= 0]] = FORBIDDEN

        first = self.attributes["beginning_timestamp_token_id"]
        is_stamp = sequence >= first
        is_starting = not is_stamp[:-1].any()
        is_unpaired = is_stamp[-1] and not is_starting and not is_stamp[-2]
        forbid("no_timestamps", "start_of_lm")
        if is_starting:
            scores[first + _LATEST_FIRST_TIMESTAMP + 1 :] = FORBIDDEN
        else:
            forbid("decoder_start", "translate", "transcribe")
        if is_stamp[-1]:
            scores[slice(self.attributes["eos_token_id"]) if is_unpaired else slice(first, None)] = FORBIDDEN
        if is_stamp.any():
            scores[first : sequence[is_stamp][-1] + (not is_unpaired)] = FORBIDDEN
        if np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = FORBIDDEN
