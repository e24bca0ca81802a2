"""`ort-host cache`."""

from pathlib import Path

import click

from ort_host._process.cache import DiskCache, cache_directory
from ort_host.cli.output.display import json_option, print_json, say, table
from ort_host.cli.output.text import byte_size
from ort_host.errors import Fail


@click.command("cache")
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@json_option
def command(action: str, as_json: bool) -> None:
    """Show or clear the cache of saved sessions and compiled kernels.

    Clearing removes the cache's own entries and no other file. ORT_HOST_CACHE_DIR moves the cache.
    ORT_HOST_SESSION_CACHE_SIZE, such as 20G, bounds the saved sessions, and 0 switches them off.
    """
    directory = Path(cache_directory())
    folders = sorted(directory.iterdir()) if directory.exists() else []
    caches = [DiskCache(folder.name) for folder in folders if not folder.is_symlink()]
    contents = {cache: (count, cache.size()) for cache in caches if (count := cache.entry_count())}
    if action == "clear":
        _clear(caches)
    if as_json:
        listed = {cache.directory.name: {"entries": count, "bytes": size} for cache, (count, size) in contents.items()}
        print_json({"directory": directory, "cleared" if action == "clear" else "caches": listed})
    elif not contents:
        say(f"The cache in {directory} is empty.")
    else:
        rows = [[cache.directory.name, f"{count:,}", byte_size(size)] for cache, (count, size) in contents.items()]
        title = f"Removed from {directory}" if action == "clear" else str(directory)
        table(title, ["Cache", ">Entries", ">Size"], rows)


def _clear(caches: list[DiskCache]) -> None:
    for cache in caches:
        cache.clear()
    if stuck := [str(cache.directory) for cache in caches if cache.entry_count()]:
        raise Fail(f"entries remain in {', '.join(stuck)}. It is read-only, or another process is writing to it.")
