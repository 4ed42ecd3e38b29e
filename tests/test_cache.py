"""The disk cache that runs and traces share."""

import hashlib
import os

import pytest

from cascade import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CASCADE_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_clearing_leaves_the_users_own_files_in_the_folder():
    store = cache.TraceCache()
    store.put(cache.key_of("a"), 1)
    (store.folder / f"{cache.key_of('an earlier release')}.parquet").touch()
    (mine := store.folder / "mine.parquet").touch()
    assert store.trim(0) == 2
    assert list(store.folder.iterdir()) == [mine]


def test_reading_an_entry_saves_it_from_being_removed_first():
    store, keys = cache.TraceCache(), [cache.key_of(number) for number in range(3)]
    for age, key in enumerate(keys):
        store.put(key, age)
        os.utime(store.folder / f"{key}.trace", (age, age))
    store.get(keys[0])
    assert store.trim(sum(store.sizes().values()) - 1) == 1
    assert [store.get(key) for key in keys] == [0, None, 2]


def test_a_checksum_is_remembered_once_the_file_has_settled_and_until_it_changes(saved, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(cache, "_CLOCK_TICK_S", 1e6)
    path = saved("a")
    assert cache.checksum_at(path) == hashlib.sha256(b"a").hexdigest()
    assert not cache.TraceCache().sizes()

    monkeypatch.setattr(cache, "_CLOCK_TICK_S", -1e6)
    cache.checksum_at(path)
    with monkeypatch.context() as unable:
        unable.delattr(hashlib, "file_digest")
        assert cache.checksum_at(path) == hashlib.sha256(b"a").hexdigest()
    assert cache.checksum_at(saved("bb")) == hashlib.sha256(b"bb").hexdigest()


def test_a_large_trace_loads_when_the_cache_cannot_be_written(root, read, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 0)
    (root / "traces").write_text("in the way")
    assert read("input_tokens,output_tokens\n5,1").input_tokens.tolist() == [5]
