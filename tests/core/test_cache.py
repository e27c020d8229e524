from reflectgym.cache import cache_root, cached


def test_a_cache_is_written_once_and_again_when_damaged():
    writes = []

    def write(folder):
        writes.append(folder)
        (folder / "value").write_text("7")

    def get():
        return cached("numbers", "seven", write, lambda folder: int((folder / "value").read_text()))

    assert (get(), get(), len(writes)) == (7, 7, 1)
    (cache_root() / "numbers" / "seven" / "value").write_text("seven")
    assert (get(), len(writes)) == (7, 2)
