"""What a pickled session consists of: a model's bytes or its path, and how to load it."""

import os
from collections.abc import Sequence

from ort_host.errors import Fail
from ort_host.session.model.loaded import LoadedModel
from ort_host.session.options import SessionOptions
from ort_host.session.selection import Request
from ort_host.session.stored.states import VERSION, State, check_version
from ort_host.session.stored.version_1 import register_stored_classes

register_stored_classes()


class Recipe:
    """The state of version 1, whose pickles name this class."""

    source: os.PathLike[str] | bytes
    digests: Sequence[bytes]
    options: SessionOptions
    requests: Sequence[Request]


def session_state(model: LoadedModel, requests: Sequence[Request]) -> State:
    for provider, _ in requests:
        if not isinstance(provider, str):
            raise TypeError(f"cannot pickle a session that was given an instance of {provider.type}. Name it.")
    origin = model.origin
    state = _state(origin.source(), origin.data_folder, origin.digests(), model.options, requests)
    origin.source()  # The digests stand for the session's files only if those are still unchanged.
    return state


def upgraded(state: State | Recipe) -> State:
    if isinstance(state, Recipe):
        return _state(state.source, None, [digest.hex() for digest in state.digests], state.options, state.requests)
    check_version(state)
    return state


def options_of(state: State) -> SessionOptions:
    options = SessionOptions()
    options.__setstate__(state["options"])
    return options._snapshot()  # The session then shares these initializers, and does not hold them twice.


def check_files(state: State, model: LoadedModel) -> None:
    if model.origin.digests() != state["sha256"]:
        raise Fail(f"{model.origin.path or 'the model'} or its external data is not what the pickled session had")


def _state(
    source: str | os.PathLike[str] | bytes,
    data_folder: str | None,
    digests: list[str],
    options: SessionOptions,
    requests: Sequence[Request],
) -> State:
    return {
        "version": VERSION,
        "model": source if isinstance(source, bytes) else None,
        "path": None if isinstance(source, bytes) else os.fspath(source),
        "data_folder": data_folder,
        "sha256": digests,
        "options": options.__getstate__(),
        "providers": [(name, dict(given)) for name, given in requests],
    }
