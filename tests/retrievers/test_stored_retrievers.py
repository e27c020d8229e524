"""A retriever of each format ranks as it did in the release that saved it. These are never made again."""

import json
from pathlib import Path

import pytest

from reflectgym.retrievers import RetrieverSettings, build_retriever
from reflectgym.retrievers.trained import FORMAT, load_encoder
from tests.retrievers.tiny import NEW_TOOLS, TOOLS


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_it_gives_the_same_scores_under_the_same_fingerprint(version, cache):
    folder = Path(__file__).parents[1] / "stored" / f"retriever-{version}"
    expected = json.loads((folder / "expected.json").read_text())
    retriever = build_retriever(RetrieverSettings("dense", str(folder)), TOOLS | NEW_TOOLS)
    for query, hits in expected["hits"].items():
        found = dict(retriever.search(query, len(hits)))
        assert list(found) == list(hits)
        assert found == pytest.approx(hits, abs=1e-4)
    assert load_encoder(str(folder)).fingerprint == expected["fingerprint"]
