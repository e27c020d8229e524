import hashlib
import multiprocessing
import os
import time

from reflectgym.io import cache
from reflectgym.io.cache import cache_root, cached, remembered_digest


def test_a_cache_is_written_once_and_again_when_damaged():
    writes = []

    def write(folder):
        writes.append(folder)
        (folder / "value").write_text("7")

    def get():
        return cached("numbers", "seven", write, lambda folder: int((folder / "value").read_text()))

    assert (get(), get(), len(writes)) == (7, 7, 1)
    (cache_root() / "numbers" / "seven" / "value").write_text("8")
    assert (get(), len(writes)) == (7, 2)


def test_a_file_is_hashed_once_and_again_when_only_its_bytes_change(tmp_path, monkeypatch):
    monkeypatch.setenv("REFLECTGYM_CACHE", str(tmp_path / "cache"))
    read, file_digest = [], cache.file_digest
    monkeypatch.setattr(cache, "file_digest", lambda path: read.append(path) or file_digest(path))
    (path := tmp_path / "data").write_bytes(b"one")
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 1000)
    assert remembered_digest(path) == hashlib.sha256(b"one").hexdigest()
    assert not (cache_root() / "digest").exists()  # it may be changed again within the clock's tick

    monkeypatch.setattr(cache, "SETTLED_SECONDS", -1000)
    read.clear()
    assert remembered_digest(path) == remembered_digest(path) == hashlib.sha256(b"one").hexdigest()
    assert read.count(path) == 1

    before = path.stat()
    path.write_bytes(b"two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert remembered_digest(path) == hashlib.sha256(b"two").hexdigest()


def build_slowly(together, writers):
    def write(folder):
        writers.put(1)
        time.sleep(0.2)
        (folder / "value").write_text("7")

    together.wait()
    assert cached("numbers", "shared", write, lambda folder: (folder / "value").read_text()) == "7"


def test_two_processes_that_want_the_same_cache_build_it_once():
    spawn = multiprocessing.get_context("spawn")
    together, writers = spawn.Barrier(2), spawn.SimpleQueue()
    processes = [spawn.Process(target=build_slowly, args=(together, writers)) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert writers.get() and writers.empty()
