import errno
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ort_host._process.cache import FileCache, cache_directory
from ort_host._process.mappings import FileMapping
from ort_host._process.system import system
from ort_host.sdk import DiskCache
from systems import IS_WINDOWS, full_disk, let_others_write, make_pipe, needs_limits, needs_modes, symlink

FOLDER = "caché 缓存"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_HOST_CACHE_DIR", str(tmp_path / FOLDER))
    return DiskCache("acme")


@pytest.fixture
def entry(cache):
    cache.put("key", b"machine code")
    (path,) = cache.directory.iterdir()
    return path


def start(script):
    prelude = "import os\nfrom ort_host.sdk import DiskCache\ncache = DiskCache('acme')\n"
    return subprocess.Popen([sys.executable, "-B", "-c", prelude + script])


def test_the_environment_chooses_the_directory(cache, tmp_path, monkeypatch):
    assert cache.directory == Path(cache_directory(), "acme") == tmp_path / FOLDER / "acme"
    monkeypatch.delenv("ORT_HOST_CACHE_DIR")
    assert "ort-host" in Path(cache_directory()).parts


def test_any_key_gives_back_what_was_last_put(cache):
    keys = ["", "../up", "a/b\0", "\udc80", "long" * 1000]
    for key in keys:
        assert cache.get(key) is None
        cache.put(key, b"old")
        cache.put(key, ascii(key).encode())
    assert [DiskCache("acme").get(key) for key in keys] == [ascii(key).encode() for key in keys]
    assert DiskCache("other").get("") is None


def test_clear_removes_entries_and_nothing_else(cache, entry):
    (cache.directory / "notes.txt").write_text("mine")
    assert (cache.entry_count(), cache.size()) == (1, entry.stat().st_size)
    cache.clear()
    assert (cache.entry_count(), cache.size(), cache.get("key")) == (0, 0, None)
    assert (cache.directory / "notes.txt").exists()


def test_every_truncation_and_every_changed_byte_is_a_miss(cache, entry):
    content = entry.read_bytes()
    for position, byte in enumerate(content):
        for damaged in (content[:position], content[:position] + bytes([byte ^ 1]) + content[position + 1 :]):
            entry.write_bytes(damaged)
            assert cache.get("key") is None
    cache.put("key", b"again")
    assert cache.get("key") == b"again"


def test_an_entry_under_the_name_of_another_key_is_a_miss(cache, entry):
    cache.put("other", b"other code")
    (other,) = set(cache.directory.iterdir()) - {entry}
    other.replace(entry)
    assert cache.get("key") is None


@pytest.mark.parametrize("make", [os.mkdir, make_pipe, lambda path: symlink(path, path)])
def test_something_else_in_the_place_of_an_entry_is_a_miss(cache, entry, make):
    entry.unlink()
    make(entry)
    assert cache.get("key") is None
    cache.put("key", b"again")
    assert list(cache.directory.iterdir()) == [entry]


@needs_modes
def test_the_cache_is_private_whatever_the_umask(cache):
    previous = os.umask(0)
    try:
        cache.put("key", b"machine code")
    finally:
        os.umask(previous)
    paths = [Path(cache_directory()), cache.directory, *cache.directory.iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("permission", [stat.S_IWGRP, stat.S_IWOTH])
def test_what_others_can_write_to_is_not_trusted(cache, entry, permission):
    let_others_write(entry, permission)
    assert cache.get("key") is None
    cache.put("key", b"private again")
    assert cache.get("key") == b"private again"
    let_others_write(cache.directory, permission)
    cache.put("other", b"other code")
    assert (cache.get("key"), cache.entry_count()) == (None, 1)


def test_what_another_user_owns_is_not_trusted(cache, entry, monkeypatch):
    if IS_WINDOWS:  # What an administrator writes belongs to all administrators.
        monkeypatch.setattr(system, "_ABOVE_SUSPICION", set())
    monkeypatch.setattr(*((system, "_user") if IS_WINDOWS else (os, "geteuid")), lambda: "somebody else")
    assert cache.get("key") is None


def test_a_read_only_cache_still_gives_hits(cache, entry, monkeypatch):
    real_open = os.open

    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch:  # permissions would not stop root
        patch.setattr(os, "open", lambda path, flags, *mode: (refuse if flags & os.O_CREAT else real_open)(path, flags))
        for name in ("utime", "unlink", "mkdir"):
            patch.setattr(os, name, refuse)
        cache.put("key", b"newer")
        cache.clear()
        assert cache.get("key") == b"machine code"


def test_a_directory_that_cannot_exist_is_an_empty_cache(cache):
    Path(cache_directory()).write_text("a file")
    cache.put("key", b"machine code")
    cache.clear()
    assert (cache.get("key"), cache.entry_count(), cache.size()) == (None, 0, 0)


def test_a_mapped_file_can_be_replaced_and_removed_and_its_readers_keep_what_they_had(cache):
    files, mappings = FileCache("acme"), []
    for content in (b"first", b"second"):
        files.write(len(content), lambda file: file.write(content), lambda _: "key")  # noqa: B023
        with files.open("key") as file:
            mappings.append(FileMapping.of(file.fileno()))
    files.clear()
    assert [mapping[:] for mapping in mappings] == [b"first", b"second"]
    for mapping in mappings:
        mapping.close()
    files.clear()
    assert not list(files.directory.iterdir())


@needs_limits
def test_a_full_disk_keeps_the_old_entry_and_leaves_no_litter(cache, entry):
    with full_disk():
        cache.put("key", bytes(100_000))
    assert cache.get("key") == b"machine code"
    assert list(cache.directory.iterdir()) == [entry]


def test_a_writer_killed_midway_keeps_the_old_entry_and_is_cleaned_up_later(cache, entry):
    writer = start("os.replace = lambda *paths: os._exit(9)\ncache.put('key', b'newer')")
    assert writer.wait(60) == 9
    assert (cache.get("key"), cache.entry_count()) == (b"machine code", 1)
    (litter,) = set(cache.directory.iterdir()) - {entry}
    os.utime(litter, (0, 0))
    DiskCache("acme").put("key", b"newest")
    assert list(cache.directory.iterdir()) == [entry]


def test_many_processes_always_read_a_whole_entry(cache):
    script = """
for turn in range(200):
    cache.put('key', bytes([turn]) * 50_000)
    data = cache.get('key')
    assert data == data[:1] * 50_000
"""
    writers = [start(script) for _ in range(3)]
    assert [writer.wait(60) for writer in writers] == [0, 0, 0]
    assert len(list(cache.directory.iterdir())) == 1


def test_the_size_is_bounded_and_the_least_recently_used_go_first(cache):
    small = DiskCache("acme", max_bytes=20_000)
    small.put("favourite", b"kept")
    for number in range(60):
        small.put(str(number), bytes(1000))
        assert small.get("favourite") == b"kept"
        assert small.size() <= 20_000
        time.sleep(0.002)  # file times are coarse
    small.put("huge", bytes(30_000))
    assert [small.get(key) is not None for key in ("0", "30", "55", "59", "huge")] == [False, False, True, True, False]
