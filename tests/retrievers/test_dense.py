import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from reflectgym import InputError
from reflectgym.retrievers import RetrieverSettings, build_retriever
from reflectgym.retrievers.dense import VectorIndex
from reflectgym.retrievers.encoder import Encoder
from tests.retrievers.tiny import NEW_TOOLS, TOOLS, save_tiny_encoder


@pytest.fixture
def encoded(monkeypatch):
    texts, encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder, "encode", lambda self, given, side: texts.extend(given) or encode(self, given, side)
    )
    return texts


def test_scores_are_the_librarys_cosines(tiny_encoder):
    model = SentenceTransformer(tiny_encoder)
    cosines = model.similarity(model.encode(["rain today"]), model.encode(list(TOOLS.values())))[0].tolist()
    hits = build_retriever(RetrieverSettings("dense", tiny_encoder), TOOLS).search("rain today", 99)
    assert dict(hits) == pytest.approx(dict(zip(TOOLS, cosines, strict=True)), abs=1e-5)


def test_only_what_is_new_is_encoded(tiny_encoder, cache, encoded):
    settings = RetrieverSettings("dense", tiny_encoder)
    build_retriever(settings, TOOLS, save=False)
    assert not cache.exists()
    build_retriever(settings, TOOLS)
    encoded.clear()
    retriever = build_retriever(settings, dict(reversed(TOOLS.items())))
    retriever.add(NEW_TOOLS)
    retriever.remove(["mail"])
    assert encoded == list(NEW_TOOLS.values())


def test_other_weights_in_the_same_folder_get_another_index(tmp_path, cache):
    def scores(seed):
        settings = RetrieverSettings("dense", save_tiny_encoder(tmp_path / "model", seed))
        return dict(build_retriever(settings, TOOLS).search("play song", 8))

    first, second = scores(0), scores(1)
    assert first != second
    assert second["music"] == pytest.approx(1, abs=1e-5)


def test_a_damaged_index_is_built_again(tiny_encoder, cache):
    settings = RetrieverSettings("dense", tiny_encoder)
    before = build_retriever(settings, TOOLS).search("rain", 3)
    next(cache.glob("dense/*/vectors.npy")).write_bytes(b"cut")
    assert build_retriever(settings, TOOLS).search("rain", 3) == before


def test_what_is_no_encoder_is_named(tmp_path):
    def build(path):
        return build_retriever(RetrieverSettings("dense", str(path)), TOOLS)

    with pytest.raises(InputError, match="is not a folder"):
        build(tmp_path / "missing")
    with pytest.raises(InputError, match="Can't load the encoder"):
        build(tmp_path)
    (tmp_path / "config.yaml").write_text("algo: {name: grpo}")
    with pytest.raises(InputError, match="holds no trained retriever"):
        build(tmp_path)


def test_the_approximate_index_follows_the_exact_one_through_changes(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(2100, 50)).astype("float32")
    ids = [str(n) for n in range(len(vectors))]
    VectorIndex.build(ids[:2000], vectors[:2000], "approximate").save(tmp_path)
    index = VectorIndex.load(tmp_path, ids[:2000], "approximate")
    assert not index.exact
    index = index.without(set(ids[:2000:3])).adding(ids[2000:], vectors[2000:])
    exact = VectorIndex.build(index.ids, vectors[[int(name) for name in index.ids]], "exact")
    shared = [len(set(index.search(query, 5)) & set(exact.search(query, 5))) / 5 for query in vectors[-200:]]
    assert np.mean(shared) > 0.85
    assert [index.search(query, 1)[0].id for query in vectors[-3:]] == ids[-3:]
