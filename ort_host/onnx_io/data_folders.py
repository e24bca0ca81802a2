"""Where a model's external data may lie. A model from a stranger must not get to read any other file."""

import os
from collections.abc import Sequence
from pathlib import Path

from ort_host.errors import InvalidGraph, NoSuchFile

_MAX_LINKS = 40
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


def folders_of(model: Path) -> list[Path]:
    """The model's folder as it was named, and then that of each link's target."""
    return [model.absolute().parent, *(step.parent for step in _link_chain(model)[1:])]


def locate(subject: str, location: str, folders: Sequence[Path]) -> Path:
    """The file in the first of `folders` that has it, with its links still in the path."""
    if Path(location).is_absolute():
        raise InvalidGraph(f"{subject}, outside the model's folder. Save the model with its data beside it.")
    candidates = [folder / os.path.normpath(location) for folder in folders]
    found = next(filter(Path.is_file, candidates), candidates[0])
    chain, roots = _link_chain(found), [folder.resolve() for folder in folders]
    if not (any(map(chain[-1].is_relative_to, roots)) or _is_cached_blob(chain, roots)):
        raise InvalidGraph(f"{subject}, which leads outside the model's folder. Put the file itself beside the model.")
    if not found.is_file():
        raise NoSuchFile(f"{subject}, which is missing. Download or copy that file into {folders[0]}")
    return found


def find_data_file(location: str, model: str | None, data_folder: str | None) -> Path:
    """The file that loading the model would read."""
    beside = folders_of(Path(model)) if model else [Path.cwd()]
    return locate("", location, [Path(data_folder)] if data_folder else beside)


def _link_chain(path: Path) -> list[Path]:
    """The path and each link's target in turn, all with their folders resolved."""
    chain = [path.parent.resolve() / path.name]
    while chain[-1].is_symlink() and len(chain) <= _MAX_LINKS:
        target = chain[-1].parent / chain[-1].readlink()
        chain.append(target.parent.resolve() / target.name)
    return [*chain[:-1], chain[-1].resolve()]


def _is_cached_blob(chain: Sequence[Path], roots: Sequence[Path]) -> bool:
    """Whether these are the links of a Hugging Face cache, within the model's own repository.

    `snapshots/REVISION/NAME` links to `blobs/HASH`, which may link on to the blobs that all repositories share.
    """
    file = chain[-1]
    for blob in chain[1:]:
        repository = blob.parent.parent
        shared = repository.parent / "blobs"
        if blob.parent.name == "blobs" and any(root.is_relative_to(repository / "snapshots") for root in roots):
            return blob == file or (file.parent.parent == shared and (shared / _SHARED_BLOBS_MARKER).is_file())
    return False
