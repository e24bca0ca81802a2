"""What a pickled session consists of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ort_host.errors import Fail
from ort_host.session.loaded import LoadedModel
from ort_host.session.options import SessionOptions
from ort_host.session.selection import Request


@dataclass(frozen=True)
class Recipe:
    """A model's bytes or its path, and how to load it. `digests` stand for the files that are not in the pickle."""

    source: Path | bytes
    digests: Sequence[bytes]
    options: SessionOptions
    requests: Sequence[Request]

    @classmethod
    def of(cls, model: LoadedModel, requests: Sequence[Request]) -> Recipe:
        for provider, _ in requests:
            if not isinstance(provider, str):
                raise TypeError(f"cannot pickle a session that was given an instance of {provider.type}. Name it.")
        return cls(model.origin.source(), model.origin.digests(), model.options, requests)

    def check(self, model: LoadedModel) -> None:
        if model.origin.digests() != self.digests:
            raise Fail(f"{model.origin.path or 'the model'} or its external data is not what the pickled session had")
