import multiprocessing
import time

from reflectgym.cache import cache_root, cached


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
