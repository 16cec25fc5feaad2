import errno
import os

import numpy as np
import pytest

from terrace.backends import cache
from terrace.errors import InputError

KEY = cache.key("a kernel")


@pytest.fixture
def store(tmp_path):
    return cache.Cache(tmp_path / "cache", 1 << 20)


def test_round_trip(store):
    assert store.get(KEY) is None
    store.put(KEY, b"ab", memoryview(np.array([[1]], "<i2")))
    assert store.get(KEY) == b"ab\1\0"


def test_view_is_aligned_and_outlives_its_entry(store):
    store.put(KEY, b"old")
    view = store.view(KEY)
    store.put(KEY, b"new")
    assert view == b"old"
    assert np.frombuffer(view, np.uint8).ctypes.data % 64 == 0


def test_keys_tell_parts_apart():
    assert cache.key("ab", "c") != cache.key("a", "bc")


def test_damage_to_any_byte_or_to_the_length_is_a_miss(store):
    store.put(KEY, b"some object code")
    (path,) = store.folder.iterdir()
    good = path.read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in range(len(good))]
    for damaged in [b"", good[:20], good[:-1], good + b"\0", *flipped]:
        path.write_bytes(damaged)
        assert store.get(KEY) is None
    store.put(KEY, b"again")
    assert store.get(KEY) == b"again"


def test_entry_under_another_name_or_format_is_a_miss(store, monkeypatch):
    store.put(KEY, b"code")
    (path,) = store.folder.iterdir()
    other = cache.key("another kernel")
    path.with_stem(other).write_bytes(path.read_bytes())
    assert store.get(other) is None
    monkeypatch.setattr(cache, "FORMAT", cache.FORMAT + 1)
    assert store.get(KEY) is None


def test_longest_unused_entries_go_first_and_other_files_stay(store):
    store.folder.mkdir()
    (store.folder / "notes.txt").write_text("mine")
    keys = [cache.key(str(number)) for number in range(30)]
    for age, key in enumerate(keys):
        store.put(key, bytes(100_000))
        os.utime(next(store.folder.glob(key + "*")), (age, age))
        assert store.get(keys[0])
    assert sum(path.stat().st_size for path in store.folder.iterdir()) <= store.limit
    assert store.get(keys[-1])
    assert store.get(keys[1]) is None
    assert (store.folder / "notes.txt").exists()


def test_oversized_entry_evicts_nothing(store):
    store.put(KEY, b"small")
    store.put(cache.key("large"), bytes(store.limit))
    assert store.get(KEY) == b"small"
    assert len(list(store.folder.iterdir())) == 1


def test_unusable_folder_only_misses(store):
    store.folder.write_text("a file is in the way")
    store.put(KEY, b"code")
    assert store.get(KEY) is None


def test_full_disk_leaves_nothing_behind(store, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    store.put(KEY, b"code")
    assert list(store.folder.iterdir()) == []


def test_environment_sets_folder_and_size(tmp_path, monkeypatch):
    monkeypatch.setenv("TERRACE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TERRACE_CACHE_MB", "3")
    assert (cache.default().folder.parent, cache.default().limit) == (tmp_path, 3 << 20)
    monkeypatch.setenv("TERRACE_CACHE_MB", "3G")
    with pytest.raises(InputError, match="whole number of megabytes"):
        cache.default()
