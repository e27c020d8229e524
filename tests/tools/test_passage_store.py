from reflectgym.tools.corpus.reader import Passage
from reflectgym.tools.corpus.store import PassageStore


def test_a_store_of_several_batches_reads_the_same_in_turn_and_by_row(tmp_path, monkeypatch):
    monkeypatch.setattr("reflectgym.tools.corpus.store.BATCH", 2)
    passages = [Passage(f"Zoë {number}", f"Half a pair \ud83d, {number}") for number in range(5)]
    PassageStore.write(tmp_path, passages)
    store = PassageStore(tmp_path)
    assert list(store) == [store[row] for row in range(5)] == passages
